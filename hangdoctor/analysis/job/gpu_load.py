"""What a GPU's readings say, and which process is on which GPU."""

from collections.abc import Iterable
from typing import Literal

from msgspec.structs import replace

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import Host, ProcessNode, ThreadNode
from hangdoctor.knowledge import thresholds
from hangdoctor.model import Gpu, GpuHolder

Load = Literal["waiting", "unclear", "working", "idle"]
"""`waiting` is busy at low power: a resident kernel does next to nothing. `unclear` is busy, and may wait or work."""


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def utilization(gpu: Gpu) -> float | None:
    return mean([sample.utilization for sample in gpu.samples])


def power_share(gpu: Gpu) -> float | None:
    watts = mean(sample.power_w for sample in gpu.samples)
    return watts / gpu.power_limit_w if watts is not None and gpu.power_limit_w else None


def _without_traffic(gpu: Gpu) -> Load:
    """Return the load of a busy GPU that reports no memory traffic. Some never report any, so power decides."""
    if (share := power_share(gpu)) is None:
        watts = mean(sample.power_w for sample in gpu.samples)
        return "waiting" if watts is not None and watts <= thresholds.GPU_WAITING_W else "unclear"
    if (gpu.power_limit_w or 0) < thresholds.GPU_SMALL_LIMIT_W:
        return "waiting" if share <= thresholds.GPU_SMALL_QUIET_POWER_SHARE else "unclear"
    if share <= thresholds.GPU_QUIET_POWER_SHARE:
        return "waiting"
    return "unclear" if share < thresholds.GPU_FULL_POWER_SHARE else "working"


def _by_power_alone(gpu: Gpu) -> Load | None:
    """Return the load of a busy GPU whose memory traffic was not read."""
    share = power_share(gpu)
    if share is None or (gpu.power_limit_w or 0) < thresholds.GPU_SMALL_LIMIT_W:
        return None
    return "waiting" if share <= thresholds.GPU_WAITING_POWER_SHARE else "working"


def _is_steady(gpu: Gpu) -> bool:
    """Return whether the readings are level, as a waiting kernel's are. Those of many light kernels seldom are."""
    watts = [sample.power_w for sample in gpu.samples if sample.power_w]
    if watts and max(watts) > thresholds.GPU_STEADY_POWER_RATIO * min(watts):
        return False
    if any((sample.memory_utilization or 0) > thresholds.GPU_WAITING_MEMORY_PERCENT for sample in gpu.samples):
        return False
    percents = (sample.utilization for sample in gpu.samples if sample.utilization is not None)
    return all(percent >= thresholds.GPU_BUSY_PERCENT for percent in percents)


def load(gpu: Gpu | None) -> Load | None:
    if gpu is None:
        return None
    overall = _mean_load(gpu)
    return "unclear" if overall == "working" and _has_just_begun_to_wait(gpu) else overall


def _has_just_begun_to_wait(gpu: Gpu) -> bool:
    """Return whether the GPU waits in all readings but the first ones, which describe the time before the capture."""
    first_s = min(sample.at_s or 0 for sample in gpu.samples)
    later = tuple(sample for sample in gpu.samples if (sample.at_s or 0) >= first_s + thresholds.GPU_READING_LAG_S)
    return len(later) > 1 and _mean_load(replace(gpu, samples=later)) == "waiting"


def _mean_load(gpu: Gpu) -> Load | None:
    if (busy := utilization(gpu)) is None:
        return None
    if busy <= thresholds.GPU_IDLE_PERCENT:
        return "idle"
    traffic = mean(sample.memory_utilization for sample in gpu.samples)
    has_traffic = (traffic or 0) > thresholds.GPU_WAITING_MEMORY_PERCENT
    if busy < thresholds.GPU_BUSY_PERCENT or has_traffic or _nvlink_moves(gpu):
        return "working"
    by_power = _by_power_alone(gpu) if traffic is None else _without_traffic(gpu)
    return "unclear" if by_power == "waiting" and not _is_steady(gpu) else by_power


def load_under(thread: ThreadNode) -> Load | None:
    """Return the GPU's load. An advancing thread does some work in each step, so low mean power counts as waiting."""
    gpu = thread.proc.gpu
    if gpu and thread.motion == "advancing" and (power_share(gpu) or 1) <= thresholds.GPU_WAITING_POWER_SHARE:
        return "waiting"
    return load(gpu)


def _nvlink_moves(gpu: Gpu) -> bool:
    readings = ((sample.at_s, sample.nvlink_bytes) for sample in gpu.samples)
    counts = [(at_s, count) for at_s, count in readings if at_s is not None and count is not None]
    if len(counts) < 2:
        return False
    (began, before), (ended, after) = counts[0], counts[-1]
    return after - before > thresholds.NVLINK_BYTES_PER_S * (ended - began)


def used_bytes(gpu: Gpu) -> int | None:
    return next((sample.used_bytes for sample in reversed(gpu.samples) if sample.used_bytes is not None), None)


def is_desktop(holder: GpuHolder) -> bool:
    """Return whether the holder is a desktop program. A simulator also draws and computes, but holds more memory."""
    return holder.kind == "graphics" or (holder.draws and (holder.used_bytes or 0) <= thresholds.GPU_CONTEXT_BYTES)


def is_bare_context(gpu: Gpu, holder: GpuHolder) -> bool:
    unused = holder.utilization == 0 or load(gpu) == "idle"
    fits = thresholds.GPU_LEAST_CONTEXT_BYTES <= (holder.used_bytes or 0) <= thresholds.GPU_CONTEXT_BYTES
    return unused and fits and not is_desktop(holder)


def only_a_context(gpu: Gpu, holder: GpuHolder) -> Fact:
    return fact("end.only_a_context", used=holder.used_bytes or 0, pid=holder.pid or holder.reported_id, gpu=gpu.index)


def holder_of(proc: ProcessNode) -> GpuHolder | None:
    if proc.gpu is None or proc.record.pid is None:
        return None
    return next((holder for holder in proc.gpu.holders or () if holder.pid == proc.record.pid), None)


def heavy_holders(gpu: Gpu) -> list[GpuHolder]:
    return [holder for holder in gpu.holders or () if (holder.used_bytes or 0) > thresholds.GPU_CONTEXT_BYTES]


def _strength_of_hold(gpu: Gpu, holder: GpuHolder) -> tuple[bool, int]:
    """Return whether the holder keeps the GPU busy, and how much memory it holds there."""
    is_busy = load(gpu) in ("waiting", "unclear", "working")
    return is_busy and bool(holder.utilization or heavy_holders(gpu) == [holder]), holder.used_bytes or 0


def held_gpus(host: Host) -> dict[ProcessNode, Gpu]:
    """Return the GPU on which each process has the strongest hold. Ranks often keep a context on GPU 0 as well."""
    holds = [(gpu, holder) for gpu in host.gpus for holder in gpu.holders or ()]
    if len({holder.pid for _, holder in holds}) < len(holds):
        holds.sort(key=lambda hold: _strength_of_hold(*hold))
    return {host.by_pid[holder.pid]: gpu for gpu, holder in holds if holder.pid in host.by_pid}


def gpu_by_environment(proc: ProcessNode, local_rank: int) -> Gpu | None:
    """Return the GPU of a process that the driver does not list under our PID, as in a container or on a lost GPU."""
    gpus = proc.host.gpus
    visible = proc.variables.get("CUDA_VISIBLE_DEVICES")
    names = [str(gpu.index) for gpu in gpus] if visible is None else [name.strip() for name in visible.split(",")]
    position = 0 if len(names) == 1 else local_rank
    name = names[position] if 0 <= position < len(names) else ""
    return next((gpu for gpu in gpus if name and (name == str(gpu.index) or (gpu.uuid or "").startswith(name))), None)
