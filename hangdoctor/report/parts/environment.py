"""What a maintainer asks for next: versions, settings, the IOMMU and where compiled code is kept."""

import re
from collections.abc import Iterator

from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.knowledge.libraries import AnyOf
from hangdoctor.model import Capture, CompileCache, Evidence, Machine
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
    modes = " and ".join(dict.fromkeys(_IOMMU_MODES.get(each, each) for each in machine.iommu)) or "off"
    return f"{modes} ({' '.join(machine.iommu_options)})" if machine.iommu_options else modes


def _where(cache: CompileCache) -> str:
    remark = ", a network file system" if _NETWORK.fullmatch(cache.filesystem) else ""
    return f"{cache.path} ({cache.filesystem}{remark})"


def versions(capture: Capture) -> dict[str, str]:
    found: dict[str, list[str | None]] = {"hangdoctor": [__version__]}
    for each in capture.snapshots:
        rows = {"driver": each.driver.version, "CUDA (driver)": each.driver.cuda} if each.driver else {}
        rows |= {
            "kernel": each.machine.kernel,
            "processor": each.machine.processor,
            "libc": each.machine.libc,
            "py-spy": each.machine.py_spy,
            "git commit": each.commit,
            "IOMMU": _iommu(each.machine),
        }
        rows |= {f"{cache.name} cache": _where(cache) for cache in each.caches}
        for name, value in (rows | each.packages).items():
            found.setdefault("NCCL" if name.startswith("nvidia_nccl") else name, []).append(value)
        found.setdefault("GPU", []).extend(gpu.name for gpu in (each.driver.gpus if each.driver else ()))
        found.setdefault("Python", []).extend(process.python for process in each.processes if process.in_job)
        libraries = (name for process in each.processes for name in process.libraries)
        found.setdefault("NCCL", []).extend(
            name.partition(".so.")[2] for name in libraries if name.startswith("libnccl.so.2.")
        )
    return {name: listed(filter(None, values)) for name, values in found.items() if any(values)}


def commands(capture: Capture) -> list[str]:
    """Return the job's first few different command lines, which begin with the one that launched it."""
    processes = (process for snapshot in capture.snapshots for process in snapshot.processes if process.in_job)
    distinct = dict.fromkeys(process.command for process in processes if process.command)
    return [" ".join(command) for command in list(distinct)[:_MOST_COMMANDS]]


def settings(capture: Capture) -> dict[str, str]:
    found: dict[str, dict[str, None]] = {}
    for process in (process for each in capture.snapshots for process in each.processes):
        for name, value in (process.environment or {}).items():
            found.setdefault(name, {})[value] = None
    return {name: listed(values) for name, values in sorted(found.items()) if _SETTING.match(name)}


def suspect_settings(analysis: Analysis) -> Iterator[Evidence]:
    """Those that are known to cause this kind of hang."""
    cause, threads = analysis.conclusion.cause, analysis.chain.threads
    if cause in ("file_lock", "storage_stall") or (cause and any("compiling" in each.roles for each in threads)):
        caches = (cache for each in threads[-1:] for cache in each.proc.host.snapshot.caches)
        if shared := [f"{each.name} ({each.filesystem})" for each in caches if _NETWORK.fullmatch(each.filesystem)]:
            yield Evidence("note", f"compile caches on a network file system: {listed(shared)}")
    hosts = {proc.host for proc in analysis.job.members if proc.group and proc.uses_cuda}
    if cause == "transport" and any("DMA" in mode for host in hosts for mode in host.snapshot.machine.iommu or ()):
        yield Evidence("note", "the IOMMU translates addresses, which can stall transfers between GPUs; try iommu=pt")
