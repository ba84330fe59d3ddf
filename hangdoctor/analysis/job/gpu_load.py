"""What a GPU's readings say, and which process is on which GPU."""

from collections.abc import Iterable
from typing import Literal

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import Host, ProcessNode, ThreadNode
from hangdoctor.knowledge import thresholds
from hangdoctor.model import Gpu, GpuHolder

Load = Literal["waiting", "unclear", "working", "idle"]
"""`waiting` is busy but cold: a kernel is resident and does next to nothing. `unclear` is busy, and may be either."""


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def utilization(gpu: Gpu) -> float | None:
    return mean(sample.utilization for sample in gpu.samples)


def power_share(gpu: Gpu) -> float | None:
    watts = mean(sample.power_w for sample in gpu.samples)
    return watts / gpu.power_limit_w if watts is not None and gpu.power_limit_w else None


def _without_traffic(gpu: Gpu) -> Load:
    """Of a busy GPU that reports no memory traffic. Some never report any, so its power has to agree."""
    if (share := power_share(gpu)) is None:
        watts = mean(sample.power_w for sample in gpu.samples)
        return "waiting" if watts is not None and watts <= thresholds.GPU_WAITING_W else "unclear"
    if (gpu.power_limit_w or 0) < thresholds.GPU_SMALL_LIMIT_W:
        return "waiting" if share <= thresholds.GPU_SMALL_QUIET_POWER_SHARE else "unclear"
    if share <= thresholds.GPU_QUIET_POWER_SHARE:
        return "waiting"
    return "unclear" if share < thresholds.GPU_FULL_POWER_SHARE else "working"


def _is_steady(gpu: Gpu) -> bool:
    """A kernel that only waits gives level readings. Light kernels that follow one another seldom do."""
    watts = [each.power_w for each in gpu.samples if each.power_w]
    return (not watts or max(watts) <= thresholds.GPU_STEADY_POWER_RATIO * min(watts)) and all(
        (each.memory_utilization or 0) <= thresholds.GPU_WAITING_MEMORY_PERCENT
        and (each.utilization is None or each.utilization >= thresholds.GPU_BUSY_PERCENT)
        for each in gpu.samples
    )


def load(gpu: Gpu | None) -> Load | None:
    if gpu is None or (busy := utilization(gpu)) is None:
        return None
    if busy <= thresholds.GPU_IDLE_PERCENT:
        return "idle"
    traffic = mean(sample.memory_utilization for sample in gpu.samples)
    if (
        busy < thresholds.GPU_BUSY_PERCENT
        or nvlink_moves(gpu)
        or (traffic or 0) > thresholds.GPU_WAITING_MEMORY_PERCENT
    ):
        return "working"
    if traffic is not None:
        found = _without_traffic(gpu)
    elif (share := power_share(gpu)) is None or (gpu.power_limit_w or 0) < thresholds.GPU_SMALL_LIMIT_W:
        return None
    else:
        found = "waiting" if share <= thresholds.GPU_WAITING_POWER_SHARE else "working"
    return "unclear" if found == "waiting" and not _is_steady(gpu) else found


def load_under(thread: ThreadNode) -> Load | None:
    """A thread that advances does some work in each step. The question is then whether its GPU is mostly cold."""
    gpu = thread.proc.gpu
    if gpu and thread.motion == "advancing" and (power_share(gpu) or 1) <= thresholds.GPU_WAITING_POWER_SHARE:
        return "waiting"
    return load(gpu)


def nvlink_moves(gpu: Gpu) -> bool:
    counted = [
        (each.at_s, each.nvlink_bytes)
        for each in gpu.samples
        if each.at_s is not None and each.nvlink_bytes is not None
    ]
    if len(counted) < 2:
        return False
    (began, before), (ended, after) = counted[0], counted[-1]
    return after - before > thresholds.NVLINK_BYTES_PER_S * (ended - began)


def used_bytes(gpu: Gpu) -> int | None:
    return next((sample.used_bytes for sample in reversed(gpu.samples) if sample.used_bytes is not None), None)


def is_desktop(holder: GpuHolder) -> bool:
    """A simulator also draws and computes, but holds more."""
    return holder.kind == "graphics" or (holder.draws and (holder.used_bytes or 0) <= thresholds.GPU_CONTEXT_BYTES)


def is_bare_context(gpu: Gpu, holder: GpuHolder) -> bool:
    unused = holder.utilization == 0 or load(gpu) == "idle"
    fits = thresholds.GPU_LEAST_CONTEXT_BYTES <= (holder.used_bytes or 0) <= thresholds.GPU_CONTEXT_BYTES
    return unused and fits and not is_desktop(holder)


def only_a_context(gpu: Gpu, holder: GpuHolder) -> Fact:
    return fact("end.only_a_context", used=holder.used_bytes or 0, pid=holder.pid or holder.reported_id, gpu=gpu.index)


def holder_of(proc: ProcessNode) -> GpuHolder | None:
    holders = proc.gpu.holders or () if proc.gpu else ()
    return next((holder for holder in holders if holder.pid is not None and holder.pid == proc.record.pid), None)


def heavy_holders(gpu: Gpu) -> list[GpuHolder]:
    return [each for each in gpu.holders or () if (each.used_bytes or 0) > thresholds.GPU_CONTEXT_BYTES]


def _keeps_busy(gpu: Gpu, holder: GpuHolder) -> bool:
    return load(gpu) in ("waiting", "unclear", "working") and bool(holder.utilization or heavy_holders(gpu) == [holder])


def held_gpus(host: Host) -> dict[ProcessNode, Gpu]:
    """Ranks often keep a context on GPU 0 as well, so a process's GPU is the one it keeps busy, or holds most of."""
    rows = sorted(
        ((gpu, holder) for gpu in host.gpus for holder in gpu.holders or ()),
        key=lambda row: (_keeps_busy(*row), row[1].used_bytes or 0),
    )
    return {proc: gpu for gpu, holder in rows if (proc := host.by_pid.get(holder.pid))}


def gpu_by_environment(proc: ProcessNode, local_rank: int) -> Gpu | None:
    """For a process that the driver does not list under a PID of ours: in a container, or on a lost GPU."""
    gpus = proc.host.gpus
    visible = proc.variables.get("CUDA_VISIBLE_DEVICES")
    names = [str(gpu.index) for gpu in gpus] if visible is None else [name.strip() for name in visible.split(",")]
    name = names[0] if len(names) == 1 else names[local_rank] if 0 <= local_rank < len(names) else ""
    return next((gpu for gpu in gpus if name and (name == str(gpu.index) or (gpu.uuid or "").startswith(name))), None)
