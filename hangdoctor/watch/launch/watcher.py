"""What the watcher's own process does, under `hangdoctor run` and Watchdog."""

import contextlib
import itertools
import os
import time

import msgspec

from hangdoctor.errors import TargetError
from hangdoctor.system import procfs
from hangdoctor.watch import spawning
from hangdoctor.watch.actions.killer import reason_to_give_up
from hangdoctor.watch.actions.response import Responder, say
from hangdoctor.watch.follower import Follower
from hangdoctor.watch.jobs import heartbeats, leftovers
from hangdoctor.watch.jobs.local_job import LocalJob
from hangdoctor.watch.policy.settings import Settings
from hangdoctor.watch.spawning import (
    BEATS,
    ENDING,
    EXIT_STATUS,
    FAILED,
    JOB,
    OUTCOME,
    PAUSES,
    PHASE,
    TOLD_TO_END,
    WAITED_FOR,
    Phase,
)

# From an exception that leaves a Watchdog's block to the end of its process.
_LAST_WORDS_S = 15


class _Beats(heartbeats.ProgressSign):
    what = "beat() was not called"

    def __init__(self, cells: "memoryview[int]") -> None:
        self._cells = cells

    def count(self) -> int:
        return self._cells[BEATS]

    def step(self) -> int | None:
        return self._cells[BEATS] or None


class _Starter:
    """Whoever started this process: `hangdoctor run`, or the job itself."""

    def __init__(self, cells: "memoryview[int]", settings: Settings) -> None:
        self._cells, self._settings, self._pid = cells, settings, os.getppid()

    def is_gone(self) -> bool:
        return os.getppid() != self._pid

    def _wants_no_restart(self) -> bool:
        return self.is_gone() or bool(self._cells[TOLD_TO_END])

    def _has_seen_the_end(self) -> bool:
        return bool(self._cells[OUTCOME])

    def is_paused(self) -> bool:
        # Ctrl-Z stops `hangdoctor run` with its job. This process has a session of its own, and runs on.
        supervisor = procfs.stat(self._pid) if self._pid != self._cells[JOB] else None
        is_stopped = supervisor is not None and supervisor.state == "T"
        return is_stopped or self._cells[PAUSES] > 0 or self._has_seen_the_end()

    def tell_phase(self, phase: Phase) -> None:
        self._cells[PHASE] = phase

    def await_job(self) -> LocalJob | None:
        """Return the job once it has been started. None if it has not, or has ended already."""
        while not self._cells[JOB] or self._cells[PHASE] == Phase.RESTARTING:
            if self.is_gone():
                return None
            time.sleep(0.01)
        try:
            return LocalJob([self._cells[JOB]], self._settings.kill_grace_s, alone=True)
        except TargetError:
            return None

    def _reason_not_to_restart(self, follower: Follower, job: LocalJob, number: int) -> str | None:
        if number > self._settings.restarts:
            return f"it has reached the limit of --restarts {self._settings.restarts}"
        if reason := reason_to_give_up(follower.killer.hangs):
            return reason
        held = leftovers.await_release(job, say, self._wants_no_restart)
        return "hangdoctor got a signal to stop" if self._wants_no_restart() else held

    def follow_each_run(self, follower: Follower, job: LocalJob) -> bool:
        """Return whether the last run has ended by itself."""
        for number in itertools.count(1):
            status = follower.follow(self._has_seen_the_end)
            if status != spawning.KILLED_STATUS or not self._settings.restarts:
                return status is None
            if reason := self._reason_not_to_restart(follower, job, number):
                say(f"the job is not started again: {reason}")
                break
            say(f"starting the job again (restart {number} of {self._settings.restarts})")
            self.tell_phase(Phase.RESTARTING)
            if (started := self.await_job()) is None:
                break
            job = started
            follower.start_over(job)
        return False


def watch(shared: int) -> None:
    """Follow the job to its end. `shared` is the file of the cells and the settings."""
    cells, text = spawning.open_cells(shared)
    settings = msgspec.json.decode(text, type=Settings)
    starter = _Starter(cells, settings)
    if (job := starter.await_job()) is None:
        return
    signs = [*heartbeats.signs(settings, job.began), _Beats(cells)]
    with contextlib.closing(Responder(settings)) as responder:
        follower = Follower(job, settings, responder, signs, starter.tell_phase, starter.is_paused)
        cells[WAITED_FOR] = ENDING if settings.metrics else FAILED
        if starter.follow_each_run(follower, job):
            until = time.monotonic() + _LAST_WORDS_S
            while follower.job.is_alive() and time.monotonic() < until:
                time.sleep(0.05)
            # The job ends a moment before `run` can say how.
            while not (cells[OUTCOME] or starter.is_gone()) and time.monotonic() < until:
                time.sleep(0.01)
            if not follower.job.is_alive():
                follower.ended(cells[OUTCOME] == FAILED, cells[EXIT_STATUS] or None)
