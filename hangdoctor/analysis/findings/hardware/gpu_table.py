"""What a pasted nvidia-smi, rocm-smi or amd-smi says by itself."""

from collections.abc import Iterator

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.findings.finding import Finding
from hangdoctor.analysis.job import Host, Job
from hangdoctor.analysis.job.gpu_load import (
    heavy_holders,
    is_bare_context,
    is_desktop,
    load,
    only_a_context,
    used_bytes,
)
from hangdoctor.knowledge import thresholds
from hangdoctor.model import Culprit, Gpu, GpuHolder


def _computing(gpu: Gpu) -> list[GpuHolder]:
    return [holder for holder in gpu.holders or () if not is_desktop(holder)]


def _held_bytes(gpu: Gpu) -> int:
    """A GB10 reports each process's memory, but no total."""
    return used_bytes(gpu) or sum(holder.used_bytes or 0 for holder in gpu.holders or ())


def _holds_data(gpu: Gpu) -> bool:
    """rocm-smi gives only a share, in which a context is up to 2%."""
    return _held_bytes(gpu) > thresholds.GPU_CONTEXT_BYTES or any((each.used_percent or 0) > 2 for each in gpu.samples)


def _like_ranks(gpus: list[Gpu]) -> bool:
    """One process of one program on each. Processes that each span the GPUs are separate jobs."""
    mains = [max(_computing(gpu), key=lambda each: each.used_bytes or 0) for gpu in gpus if _computing(gpu)]
    shared = any(len(heavy_holders(gpu)) > 1 for gpu in gpus)
    return (
        not shared
        and len({each.reported_id for each in mains}) == len(mains)
        and len({(each.name or "").rpartition("/")[2].rstrip("0123456789.") for each in mains}) <= 1
    )


def _of_table(host: Host) -> Iterator[Finding]:
    if gone := [(gpu, holder) for gpu in host.gpus for holder in gpu.holders or () if holder.gone]:
        found = fact("finding.nameless", gpus=[gpu.index for gpu, _ in gone], pids=[h.reported_id for _, h in gone])
        blame = Culprit(pid=gone[0][1].reported_id)
        yield Finding(found, "zombie", "none", blame, observed=False, now=fact("now.scan"))
    # An empty GPU can read 100% while the driver starts up and scrubs its memory (an L40S, driver 595).
    waiting = [gpu for gpu in host.gpus if load(gpu) == "waiting" and (used_bytes(gpu) != 0 or gpu.holders)]
    holding = [gpu for gpu in host.gpus if load(gpu) == "idle" and _holds_data(gpu)]
    group = sorted([*waiting, *holding], key=lambda gpu: gpu.index)
    busy = fact("word.cold", gpus=[gpu.index for gpu in waiting], gpu=waiting[0]) if waiting else None
    if waiting and holding and len(holding) <= len(waiting) and _like_ranks(group):
        odd = holding[0]
        holder = max(_computing(odd), key=lambda each: each.used_bytes or 0, default=None)
        found = fact("finding.awaited_gpu", busy=busy, index=odd.index, gpu=odd)
        yield Finding(
            found,
            "unknown",
            "collective",
            Culprit(rank=group.index(odd), pid=holder.reported_id if holder else None),
            observed=False,
        )
    elif len(waiting) > 1 and _like_ranks(waiting):
        yield Finding(fact("finding.gpus_wait", busy=busy), "unknown", "collective", observed=False)
    elif waiting:
        yield Finding(fact("finding.cold_kernel", busy=busy), "gpu_kernel", "gpu", observed=False)
    holders = [(gpu, holder) for gpu in host.gpus for holder in _computing(gpu)]
    if holders and all(is_bare_context(gpu, holder) for gpu, holder in holders):
        gpu, holder = holders[0]
        found = only_a_context(gpu, holder)
        yield Finding(found, "gpu_context", "none", Culprit(pid=holder.reported_id), observed=False)
    elif holding and not waiting:
        yield Finding(
            fact("finding.idle_gpus", gpus=[gpu.index for gpu in holding], gpu=holding[0]),
            observed=False,
        )
    elif not waiting and not host.procs and (read := [gpu for gpu in host.gpus if gpu.samples]):
        unclear = [gpu for gpu in read if load(gpu) not in ("working", "idle")]
        shown = (unclear or read)[0]
        found = fact("finding.gpus_unclear" if unclear else "finding.gpus_plain", index=shown.index, gpu=shown)
        yield Finding(found, replaces=frozenset())


def find(job: Job) -> Iterator[Finding]:
    for host in job.hosts:
        if not host.snapshot.live:
            yield from _of_table(host)
