"""What the pasted output of a GPU tool says by itself: nvidia-smi, rocm-smi, amd-smi, or a GPU's debugger."""

from collections.abc import Iterator

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.findings.finding import GPU_SYMPTOMS, Finding, note
from hangdoctor.analysis.findings.hardware.gpu_owners import compute_holders
from hangdoctor.analysis.findings.logs.job_end import kernel_names
from hangdoctor.analysis.job import Host, Job
from hangdoctor.analysis.job.gpu_load import heavy_holders, is_bare_context, load, only_a_context, used_bytes
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.log_signs import COLLECTIVE_KERNEL
from hangdoctor.model import Cause, Culprit, Gpu, GpuHolder


def _largest_holder(gpu: Gpu) -> GpuHolder | None:
    return max(compute_holders(gpu), key=lambda holder: holder.used_bytes or 0, default=None)


def _holds_data(gpu: Gpu) -> bool:
    # A GB10 reports each process's memory, but no total.
    held_bytes = used_bytes(gpu) or sum(holder.used_bytes or 0 for holder in gpu.holders or ())
    # rocm-smi gives only a share, in which a context is up to 2%.
    return held_bytes > thresholds.GPU_CONTEXT_BYTES or any((sample.used_percent or 0) > 2 for sample in gpu.samples)


def _look_like_ranks(gpus: list[Gpu]) -> bool:
    """Return whether each GPU has one process, all of one program. Processes that span the GPUs are separate jobs."""
    if any(len(heavy_holders(gpu)) > 1 for gpu in gpus):
        return False
    holders = list(filter(None, map(_largest_holder, gpus)))
    programs = {(holder.name or "").rpartition("/")[2].rstrip("0123456789.") for holder in holders}
    return len({holder.reported_id for holder in holders}) == len(holders) and len(programs) <= 1


def _of_gone_holders(host: Host) -> Iterator[Finding]:
    if gone := [(gpu.index, holder.reported_id) for gpu in host.gpus for holder in gpu.holders or () if holder.gone]:
        indexes, pids = map(list, zip(*gone, strict=True))
        nameless = fact("finding.nameless", gpus=indexes, pids=pids)
        yield Finding(nameless, "zombie", blame=Culprit(pid=pids[0]), observed=False, now=fact("now.scan"))


def _of_waiting_gpus(waiting: list[Gpu], idle: list[Gpu]) -> Finding:
    """Return what GPUs that are busy at low power show. The `idle` GPUs hold data, and may be those that they await."""
    busy = fact("word.cold", gpus=[gpu.index for gpu in waiting], gpu=waiting[0])
    by_rank = sorted([*waiting, *idle], key=lambda gpu: gpu.index)
    if 0 < len(idle) <= len(waiting) and _look_like_ranks(by_rank):
        holder = _largest_holder(idle[0])
        blame = Culprit(rank=by_rank.index(idle[0]), pid=holder.reported_id if holder else None)
        awaited = fact("finding.awaited_gpu", busy=busy, index=idle[0].index, gpu=idle[0])
        return Finding(awaited, "unknown", "collective", blame, observed=False)
    if len(waiting) > 1 and _look_like_ranks(waiting):
        return Finding(fact("finding.gpus_wait", busy=busy), "unknown", "collective", observed=False)
    return Finding(fact("finding.cold_kernel", busy=busy), "gpu_kernel", "gpu", observed=False)


def _of_readings_alone(host: Host) -> Iterator[Finding]:
    read = [gpu for gpu in host.gpus if gpu.samples]
    if unclear := [gpu for gpu in read if load(gpu) not in ("working", "idle")]:
        yield note(fact("finding.gpus_unclear", index=unclear[0].index, gpu=unclear[0]))
    elif read:
        yield note(fact("finding.gpus_plain", index=read[0].index, gpu=read[0]))


def _of_loads(host: Host) -> Iterator[Finding]:
    # An empty GPU can read 100% while the driver starts up and scrubs its memory (an L40S, driver 595).
    waiting = [gpu for gpu in host.gpus if load(gpu) == "waiting" and (used_bytes(gpu) != 0 or gpu.holders)]
    idle = [gpu for gpu in host.gpus if load(gpu) == "idle" and _holds_data(gpu)]
    if waiting:
        yield _of_waiting_gpus(waiting, idle)
    holders = [(gpu, holder) for gpu in host.gpus for holder in compute_holders(gpu)]
    if holders and all(is_bare_context(gpu, holder) for gpu, holder in holders):
        gpu, holder = holders[0]
        yield Finding(only_a_context(gpu, holder), "gpu_context", blame=Culprit(pid=holder.reported_id), observed=False)
    elif idle and not waiting:
        yield Finding(fact("finding.idle_gpus", gpus=[gpu.index for gpu in idle], gpu=idle[0]), observed=False)
    elif not waiting and not host.procs:
        yield from _of_readings_alone(host)


def of_tables(job: Job) -> Iterator[Finding]:
    for host in job.hosts:
        if not host.snapshot.live:
            yield from _of_gone_holders(host)
            yield from _of_loads(host)


def of_kernels(job: Job) -> Iterator[Finding]:
    if not (names := kernel_names(job)):
        return
    others = fact("word.other_kernels", names=names[1:]) if names[1:] else None
    if not COLLECTIVE_KERNEL.search(names[0]):
        kernel = fact("finding.kernel", name=names[0], others=others)
        yield Finding(kernel, "gpu_kernel", "gpu", replaces=GPU_SYMPTOMS, settles=True)
        return
    kernel = fact("finding.collective_kernel", name=names[0], others=others)
    # The stacks or records of the other ranks may say for whom the collective waits.
    has_other_ranks = len(job.entries) > 1 or job.recorded_groups
    replaces: set[Cause] = {"gpu_kernel"} if has_other_ranks else {"gpu_kernel", "unknown"}
    yield Finding(kernel, "unknown", "collective", replaces=frozenset(replaces), settles=True)
