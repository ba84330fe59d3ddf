"""Follows the threads of ranks that are making collectives, beside the samples: six samples are too few for a share."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from hangdoctor.knowledge.paths import is_library
from hangdoctor.model import Process, Stack, Thread
from hangdoctor.model.process import Spot
from hangdoctor.observe.probe import spots
from hangdoctor.observe.probe.messages import Reading
from hangdoctor.observe.probe.spots import Sighting, Target
from hangdoctor.observe.workers import Worker

_MOST_THREADS, _MOST_SPOTS = 3, 16
_LEAST_CALLS = 3
# Where the last call is older than this, the job has stalled, or its steps are too long for the window.
_RECENT_US = 30_000_000
_PART_S = 0.1
# A quiet host makes these rounds in half a second. Only on a busy one do they hold the capture up, and not for long.
_LEAST_ROUNDS, _MOST_EXTRA_S = 15, 0.5


def _ages_us(reading: Reading) -> list[int]:
    record = reading.records.flight_record if reading.records else None
    return [age for arrivals in record.arrivals for age in arrivals.ages_us if age is not None] if record else []


def has_called_within(readings: Iterable[Reading], seconds: float) -> bool:
    return any(age_us < seconds * 1e6 for reading in readings for age_us in _ages_us(reading))


def targets_among(readings: Iterable[Reading], watched_s: float = 0) -> list[Target]:
    """Return the main thread of each rank that is making collectives, and a few more that run the job's own code.

    A rank that has made none in the `watched_s` of earlier captures has stalled.
    """
    targets, recent_us = [], min(watched_s * 1e6 or math.inf, _RECENT_US)
    for reading in readings:
        ages_us, pid = _ages_us(reading), reading.process.pid or 0
        if len(ages_us) < _LEAST_CALLS or min(ages_us) > recent_us:
            continue
        own = (
            thread
            for thread in reading.threads
            if thread.tid == pid or any(not is_library(frame.file or "") for frame in thread.python or ())
        )
        main_first = sorted(own, key=lambda thread: thread.tid != pid)[:_MOST_THREADS]
        targets += [Target(pid, thread.tid, thread.ident) for thread in main_first if thread.ident]
    return targets


def _spot(frames: Stack, sightings: list[Sighting]) -> Spot:
    seconds = math.fsum(sighting.seconds for sighting in sightings)
    own_s = math.fsum(sighting.own_s for sighting in sightings)
    return Spot(frames, len(sightings), round(seconds, 3), round(own_s, 3))


class Profiler:
    """Reads in a child of its own. No hang's verdict rests on what it finds, so a read that fails is no gap."""

    def __init__(self, worker: Worker, targets: list[Target]) -> None:
        self._worker, self._targets = worker, targets
        self._sightings: dict[tuple[int | None, int | None], dict[Stack, list[Sighting]]] = {}
        self._rounds = 0
        self._is_stopped, self._has_enough = threading.Event(), threading.Event()
        self._following = worker.submit(self._follow)

    def _follow(self) -> None:
        while not self._is_stopped.is_set():
            outcome = self._worker.child.run(spots.watch_threads, self._targets, _PART_S)
            for sighting in (sighting for one_round in outcome.values for sighting in one_round):
                by_frames = self._sightings.setdefault(sighting.target[:2], defaultdict(list))
                by_frames[sighting.frames].append(sighting)
            self._rounds += len(outcome.values)
            if self._rounds >= _LEAST_ROUNDS or outcome.gap():
                self._has_enough.set()
            if outcome.gap():
                return

    def stop(self, ranks_advance: bool, until: float) -> None:
        """Stop once there are enough rounds, and by `until` on the monotonic clock."""
        self._has_enough.wait(min(_MOST_EXTRA_S, until - time.monotonic()) if ranks_advance else 0)
        self._is_stopped.set()
        self._worker.child.interrupt()
        self._following.result()

    def _with_spots(self, pid: int | None, thread: Thread) -> Thread:
        by_frames = self._sightings.get((pid, thread.tid), {})
        commonest = sorted(by_frames.items(), key=lambda item: -len(item[1]))
        kept = [_spot(frames, sightings) for frames, sightings in commonest[:_MOST_SPOTS]]
        if rest := [sighting for _, sightings in commonest[_MOST_SPOTS:] for sighting in sightings]:
            kept.append(_spot((), rest))
        return replace(thread, spots=tuple(kept))

    def with_spots(self, process: Process) -> Process:
        """Return the process with where its threads were. Call `stop` first."""
        return replace(process, threads=tuple(self._with_spots(process.pid, thread) for thread in process.threads))
