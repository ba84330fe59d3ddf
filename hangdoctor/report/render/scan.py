"""The result of `hangdoctor scan`."""

import shlex

from hangdoctor.analysis.findings.hardware import gpu_faults, xids
from hangdoctor.analysis.gpu_holders import holders_and_notes, judge_holder
from hangdoctor.analysis.job import Host, Job, gpu_load
from hangdoctor.model import Gpu, GpuHolder, GpuReport, HolderReport, Scan
from hangdoctor.phrases import shortened
from hangdoctor.report.wording.sentences import say


def _holder(host: Host, gpu: Gpu, holder: GpuHolder) -> HolderReport:
    proc = host.by_pid.get(holder.pid)
    status, detail, command, keepers = judge_holder(host, gpu, holder)
    if command:
        command = command._replace(values=command.values | {"gpu": gpu})
    record = proc.record if proc else None
    return HolderReport(
        pid=holder.pid or (holder.reported_id if holder.gone else None),
        reported_id=holder.reported_id,
        status=status,
        user=record.user if record else None,
        command=shortened(shlex.join(record.command) or record.name or "", 200) if record else None,
        age_s=record.age_s if record else None,
        used_bytes=holder.used_bytes,
        held_by=tuple(keeper.record.pid for keeper in keepers if keeper.record.pid),
        detail=say(detail),
        next=say(command) or None,
    )


def _report(host: Host, gpu: Gpu) -> GpuReport:
    holders, notes = holders_and_notes(host, gpu)
    busy, watts = gpu_load.utilization(gpu), gpu_load.mean(sample.power_w for sample in gpu.samples)
    return GpuReport(
        index=gpu.index,
        uuid=gpu.uuid,
        name=gpu.name,
        utilization=None if busy is None else round(busy),
        power_w=None if watts is None else round(watts, 1),
        power_limit_w=gpu.power_limit_w,
        used_bytes=gpu_load.used_bytes(gpu),
        total_bytes=gpu.total_bytes,
        holders=tuple(_holder(host, gpu, holder) for holder in holders),
        notes=tuple(map(say, notes)),
    )


def scan_of(job: Job) -> Scan:
    host = job.hosts[0]
    driver = host.snapshot.driver
    notes = [f"no GPU: {driver.absent}"] if driver and driver.absent else []
    notes += [say(finding.fact) for finding in (*xids.of_xids(host), *gpu_faults.of_driver(host))]
    return Scan(
        host=host.snapshot.host,
        driver=driver.version if driver else None,
        gpus=tuple(_report(host, gpu) for gpu in host.gpus),
        notes=tuple(notes),
        gaps=tuple(gap for gap in job.gaps if gap.kind != "unsupported"),
    )
