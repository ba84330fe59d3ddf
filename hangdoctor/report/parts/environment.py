"""What a maintainer asks for next: versions, settings, the IOMMU, the GPUs' condition and the compile caches."""

import re
from collections.abc import Iterator

from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.knowledge.libraries import AnyOf
from hangdoctor.model import Capture, Evidence, Gpu, Machine, Snapshot
from hangdoctor.phrases import listed
from hangdoctor.version import __version__

_SETTING = re.compile(
    r"(NCCL|CUDA|TORCH|PYTORCH|GLOO|OMP|XLA|UCX|FI|HSA|HIP|ROCR|RCCL|AMD|MIOPEN|NVSHMEM|TRITON|TORCHINDUCTOR)_"
)
_MOST_COMMANDS = 4
_NETWORK = AnyOf(lambda library: library.network_filesystems)
_IOMMU_MODES = {"identity": "passthrough", "DMA": "translating", "DMA-FQ": "translating"}


def _iommu(machine: Machine) -> str | None:
    if machine.iommu is None:
        return " ".join(machine.iommu_options)
    modes = " and ".join(dict.fromkeys(_IOMMU_MODES.get(mode, mode) for mode in machine.iommu)) or "off"
    return f"{modes} ({' '.join(machine.iommu_options)})" if machine.iommu_options else modes


def _versions_on(snapshot: Snapshot) -> Iterator[tuple[str, str | None]]:
    """Yield each name and version on one host. A name may come several times."""
    driver, machine = snapshot.driver, snapshot.machine
    rows = {"driver": driver.version, "CUDA (driver)": driver.cuda} if driver else {}
    rows |= {
        "kernel": machine.kernel,
        "processor": machine.processor,
        "libc": machine.libc,
        "py-spy": machine.py_spy,
        "git commit": snapshot.commit,
        "IOMMU": _iommu(machine),
    }
    for cache in snapshot.caches:
        remark = ", a network file system" if _NETWORK.fullmatch(cache.filesystem) else ""
        rows[f"{cache.name} cache"] = f"{cache.path} ({cache.filesystem}{remark})"
    for name, version in (rows | snapshot.packages).items():
        yield "NCCL" if name.startswith("nvidia_nccl") else name, version
    # A name keeps its place in the table even if only a later host has a version for it.
    yield from (("GPU", None), ("Python", None), ("NCCL", None))
    yield from (("GPU", gpu.name) for gpu in (driver.gpus if driver else ()))
    yield from (("Python", process.python) for process in snapshot.processes if process.in_job)
    libraries = (name for process in snapshot.processes for name in process.libraries)
    yield from (("NCCL", name.partition(".so.")[2]) for name in libraries if name.startswith("libnccl.so.2."))


def _gpu_condition(capture: Capture) -> dict[str, str]:
    """Return the rows on heat, memory repairs and MIG, each of which is empty if there is nothing to say."""
    gpus: list[tuple[str, Gpu]] = []
    for snapshot in capture.snapshots:
        host = f" on {snapshot.host}" if snapshot.host and len(capture.snapshots) > 1 else ""
        if snapshot.driver:
            gpus += [(f"GPU {gpu.index}{host}", gpu) for gpu in snapshot.driver.gpus]
    heats = [(sample.temperature_c, name) for name, gpu in gpus for sample in gpu.samples if sample.temperature_c]
    instances = {holder.mig_uuid for _, gpu in gpus for holder in gpu.holders or () if holder.mig_uuid}
    return {
        "hottest GPU": "{} C ({})".format(*max(heats, key=lambda heat: heat[0])) if heats else "",
        "row remap pending": listed(name for name, gpu in gpus if gpu.remap_pending),
        "MIG instances in use": str(len(instances)) if instances else "",
    }


def versions(capture: Capture) -> dict[str, str]:
    by_name: dict[str, list[str | None]] = {"hangdoctor": [__version__]}
    for snapshot in capture.snapshots:
        for name, version in _versions_on(snapshot):
            by_name.setdefault(name, []).append(version)
    table = {name: listed(filter(None, values)) for name, values in by_name.items()} | _gpu_condition(capture)
    return {name: text for name, text in table.items() if text}


def commands(capture: Capture) -> list[str]:
    """Return the job's first few different command lines, which begin with the one that launched it."""
    processes = (process for snapshot in capture.snapshots for process in snapshot.processes if process.in_job)
    distinct = dict.fromkeys(process.command for process in processes if process.command)
    return [" ".join(command) for command in list(distinct)[:_MOST_COMMANDS]]


def settings(capture: Capture) -> dict[str, str]:
    environments = [process.environment or {} for snapshot in capture.snapshots for process in snapshot.processes]
    names = sorted(filter(_SETTING.match, set().union(*environments)))
    return {name: listed(variables[name] for variables in environments if name in variables) for name in names}


def suspect_settings(analysis: Analysis) -> Iterator[Evidence]:
    """Yield a note on each setting that is known to cause this kind of hang."""
    cause, threads = analysis.conclusion.cause, analysis.chain.threads
    is_in_a_compile = cause and any("compiling" in thread.roles for thread in threads)
    if threads and (cause in ("file_lock", "storage_stall") or is_in_a_compile):
        caches = threads[-1].proc.host.snapshot.caches
        if shared := [f"{cache.name} ({cache.filesystem})" for cache in caches if _NETWORK.fullmatch(cache.filesystem)]:
            yield Evidence("note", f"compile caches on a network file system: {listed(shared)}")
    hosts = {proc.host for proc in analysis.job.members if proc.group and proc.uses_cuda}
    if cause == "transport" and any("DMA" in mode for host in hosts for mode in host.snapshot.machine.iommu or ()):
        yield Evidence("note", "the IOMMU translates addresses, which can stall transfers between GPUs; try iommu=pt")
