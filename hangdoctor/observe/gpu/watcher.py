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
from hangdoctor.observe.workers import Worker
from hangdoctor.system import procfs
from hangdoctor.system.child import Outcome

# NVML's own utilisation window is between a sixth of a second and one second.
_PERIOD_S = 0.5
_MOST_SAMPLES = 60
# Each further attempt would leave one more process that cannot be killed.
_REST_AFTER_STALL_S = 3600

_last_stall: tuple[float, Driver] | None = None


def _first_reading(began: float) -> Iterator[Any]:
    from hangdoctor.observe.gpu import nvml  # pynvml is loaded in the worker alone

    return nvml.read_driver(began)


def _next_reading(began: float) -> Iterator[Any]:
    from hangdoctor.observe.gpu import nvml

    return nvml.read_samples(began)


def _earlier_stall() -> Driver | None:
    if _last_stall and time.monotonic() - _last_stall[0] < _REST_AFTER_STALL_S:
        return _last_stall[1]
    for stat in procfs.Table().stats.values():
        if stat.name == NVML.name and stat.state == "D" and procfs.is_pending(stat.pid, signal.SIGKILL):
            return Driver(stalled_call=f"an earlier query (pid {stat.pid})")
    return None


class GpuWatcher:
    def __init__(self, limit_s: float, deadline: float) -> None:
        self._began = time.monotonic()
        self._stopped = threading.Event()
        self._driver = Driver()
        self._gpus: dict[int, Gpu] = {}
        self._gaps: list[Gap] = []
        self._worker = Worker(NVML, limit_s, deadline)
        self._work = self._worker.submit(self._watch)

    def _watch(self) -> None:
        if stall := _earlier_stall():
            self._driver = stall
            return
        outcome = self._worker.child.run(_first_reading, self._began)
        for value in outcome.values:
            if isinstance(value, Driver):
                self._driver = value
            else:
                self._gpus[value.index] = value
        period_s = _PERIOD_S
        while self._went_well(outcome) and self._gpus and not self._stopped.wait(period_s):
            outcome = self._worker.child.run(_next_reading, self._began)
            for value in outcome.values:
                gpu = self._gpus[value.index]
                self._gpus[gpu.index] = replace(
                    gpu, samples=gpu.samples + value.samples, fault=gpu.fault or value.fault
                )
            period_s = max(_PERIOD_S, (time.monotonic() - self._began) / _MOST_SAMPLES * 4)

    def _went_well(self, outcome: Outcome[Any]) -> bool:
        global _last_stall
        if outcome.stalled and (call := re.fullmatch(r"(nvml\w+)(?: on GPU (\d+))?", outcome.step)):
            self._driver = replace(self._driver, stalled_call=call[1], stalled_gpu=int(call[2]) if call[2] else None)
            _last_stall = time.monotonic(), self._driver
        if gap := outcome.gap():
            self._gaps.append(gap)
        return gap is None

    def stop(self) -> None:
        self._stopped.set()

    def result(self) -> tuple[Driver, list[Gap]]:
        self.stop()
        self._work.result()
        return replace(self._driver, gpus=tuple(self._gpus.values())), self._gaps

    def close(self) -> None:
        self.stop()
        self._worker.close()
