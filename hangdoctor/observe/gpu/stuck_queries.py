"""Earlier NVML queries that are still inside the driver. Each further query would be one more unkillable process."""

import re
import signal
import time
from collections.abc import Callable

from hangdoctor.model import Driver
from hangdoctor.observe.programs import NVML
from hangdoctor.observe.workers import unkillable_probes
from hangdoctor.system import procfs

_CALL = re.compile(r"(nvml\w+)(?: on GPU (\d+))?")
_POLL_S = 0.1


def stall_in(operation: str) -> Driver | None:
    """Return a driver that is stalled in this operation, or None if the operation is no NVML call."""
    if call := _CALL.fullmatch(operation):
        return Driver(stalled_call=call[1], stalled_gpu=int(call[2]) if call[2] else None)
    return None


def _outlives_its_kill(stat: procfs.Stat | None) -> bool:
    if stat is None or stat.name != NVML.name:
        return False
    return stat.state == "D" and procfs.is_pending(stat.pid, signal.SIGKILL)


def _namespace_depth(pid: int | str) -> int:
    return len(procfs.fields(f"/proc/{pid}/status").get("NSpid", "").split())


def _killed_queries() -> list[int]:
    """Return the PIDs of the stuck queries outside any inner container. In a paused container, all look stuck."""
    pids = (stat.pid for stat in procfs.Table().stats.values() if _outlives_its_kill(stat))
    return [pid for pid in pids if _namespace_depth(pid) == _namespace_depth("self")]


def _stall_of(pids: list[int]) -> Driver | None:
    """Return the stall of a query that is stuck at this instant: one of our own probes, or one of `pids`."""
    for operation in unkillable_probes().values():
        if stall := stall_in(operation):
            return stall
    for pid in pids:
        if _outlives_its_kill(procfs.stat(pid)):
            return Driver(stalled_call=f"an earlier query (pid {pid})")
    return None


def await_their_end(has_waited_enough: Callable[[], bool]) -> Driver | None:
    """Return None as soon as no killed query is left in the kernel, or else the stall of one that stays there.

    One check is not enough: a query that is merely closing a sound driver is in the same state for a moment.
    """
    pids = _killed_queries()
    while (stall := _stall_of(pids)) and not has_waited_enough():
        time.sleep(_POLL_S)
    return stall
