"""Samples the GPUs beside the processes, in a worker of its own."""

import re
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from hangdoctor.model import Driver, Gap, Gpu
from hangdoctor.observe.programs import NVML
from hangdoctor.observe.workers import Worker, unkillable_probes
from hangdoctor.system import procfs
from hangdoctor.system.child import Outcome

_CALL = re.compile(r"(nvml\w+)(?: on GPU (\d+))?")
_POLL_S = 0.1
# NVML's own utilisation window is between a sixth of a second and one second.
_PERIOD_S = 0.5
_MOST_SAMPLES = 60
# One lock serves all of the driver's clients (open-gpu-kernel-modules 595.45.04, rmapi.c), so a single call can wait
# behind another process and then return.
_STALLS_TO_BELIEVE = 2


def _read(began: float, is_first: bool) -> Iterator[Any]:
    from hangdoctor.observe.gpu import nvml  # pynvml is loaded in the worker alone

    return nvml.read_driver(began) if is_first else nvml.read_samples(began)


def _stall_in(operation: str) -> Driver | None:
    """Return a driver that is stalled in this operation, or None if the operation is no NVML call."""
    if call := _CALL.fullmatch(operation):
        return Driver(stalled_call=call[1], stalled_gpu=int(call[2]) if call[2] else None)
    return None


def _outlives_its_kill(stat: procfs.Stat) -> bool:
    return stat.name == NVML.name and stat.state == "D" and procfs.is_pending(stat.pid, signal.SIGKILL)


def _namespace_depth(pid: int | str) -> int:
    return len(procfs.fields(f"/proc/{pid}/status").get("NSpid", "").split())


def _stall_of(pids: list[int]) -> Driver | None:
    """Return the stall of a query that is stuck at this instant: one of our own probes, or one of `pids`."""
    for operation in unkillable_probes().values():
        if stall := _stall_in(operation):
            return stall
    for pid in pids:
        if (stat := procfs.stat(pid)) and _outlives_its_kill(stat):
            return Driver(stalled_call=f"an earlier query (pid {pid})")
    return None


class GpuWatcher:
    """Reports only the stalls that it sees itself. Nothing is remembered from one capture to the next."""

    def __init__(self, limit_s: float, deadline: float) -> None:
        self._began = time.monotonic()
        self._limit_s, self._deadline = limit_s, deadline
        self._stopped = threading.Event()
        self._driver = Driver()
        self._stall: Driver | None = None
        self._stalls_in_a_row = 0
        self._gpus: dict[int, Gpu] = {}
        self._gaps: list[Gap] = []
        self._worker = Worker(NVML, limit_s, deadline)
        self._work = self._worker.submit(self._watch)

    def _watch(self) -> None:
        while self._stalls_in_a_row < _STALLS_TO_BELIEVE:
            if stall := self._await_earlier_queries():
                self._stall = stall
                return
            if not self._sample().stalled or self._stall is None:
                return

    def _await_earlier_queries(self) -> Driver | None:
        """Return the stall of a killed query that is still inside the driver. A new query would be unkillable too.

        A query that is merely closing a sound driver is in the same state for a moment. So it must stay stuck to the
        capture's end, and for as long as a new call may take.
        """
        until = time.monotonic() + self._limit_s
        killed = (stat.pid for stat in procfs.Table().stats.values() if _outlives_its_kill(stat))
        # Inner containers are left out. In a paused container, all queries look stuck.
        pids = [pid for pid in killed if _namespace_depth(pid) == _namespace_depth("self")]
        while stall := _stall_of(pids):
            if self._stopped.is_set() and time.monotonic() >= min(until, self._deadline):
                return stall
            time.sleep(_POLL_S)
        return None

    def _sample(self) -> Outcome[Any]:
        """Return the last outcome, after sampling the GPUs until the capture ends or a call fails."""
        outcome = self._worker.child.run(_read, self._began, True)
        earlier_samples = {index: gpu.samples for index, gpu in self._gpus.items()}
        for value in outcome.values:
            if isinstance(value, Driver):
                self._driver = value
            else:
                self._gpus[value.index] = replace(value, samples=earlier_samples.get(value.index, ()) + value.samples)
        period_s = _PERIOD_S
        while self._note_outcome(outcome) and self._gpus and not self._stopped.wait(period_s):
            outcome = self._worker.child.run(_read, self._began, False)
            for value in outcome.values:
                gpu = self._gpus[value.index]
                fault = gpu.fault or value.fault
                self._gpus[gpu.index] = replace(gpu, samples=gpu.samples + value.samples, fault=fault)
            period_s = max(_PERIOD_S, (time.monotonic() - self._began) / _MOST_SAMPLES * 4)
        return outcome

    def _note_outcome(self, outcome: Outcome[Any]) -> bool:
        """Keep the outcome's gap or stall, and return whether it had neither."""
        gap = outcome.gap()
        if gap is None:
            self._stall, self._stalls_in_a_row = None, 0
            return True
        if outcome.stalled:
            self._stall = _stall_in(outcome.operation)
            self._stalls_in_a_row += 1
        if gap not in self._gaps:
            self._gaps.append(gap)
        return False

    def stop(self) -> None:
        self._stopped.set()

    def result(self) -> tuple[Driver, list[Gap]]:
        self.stop()
        self._work.result()
        driver = replace(self._driver, gpus=tuple(self._gpus.values()))
        if stall := self._stall:
            driver = replace(driver, stalled_call=stall.stalled_call, stalled_gpu=stall.stalled_gpu)
        return driver, self._gaps

    def close(self) -> None:
        self._deadline = 0
        self.stop()
        self._worker.close()
