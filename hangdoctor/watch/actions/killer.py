"""`--kill`, after the last check: spares a job in which other work goes on, and ends no more than a restart needs."""

import signal
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace

from hangdoctor.api.diagnosis import Diagnosis
from hangdoctor.api.merging import merge_captures
from hangdoctor.api.watched_job import Job
from hangdoctor.model import Capture, Cause
from hangdoctor.phrases import duration, numbered
from hangdoctor.watch.actions.response import say
from hangdoctor.watch.jobs.local_job import LocalJob
from hangdoctor.watch.policy.settings import Settings
from hangdoctor.watch.spawning import Phase

_OF_HARDWARE = ("gpu_fault", "driver_stall")


class Hang(NamedTuple):
    cause: Cause | None
    fingerprint: str | None
    step: int | None


def reason_to_give_up(hangs: Sequence[Hang]) -> str | None:
    """Return why a restart would not help after the last of these hangs, or None if it may."""
    *earlier, last = hangs
    if last.cause in _OF_HARDWARE:
        return f"its cause, {last.cause}, is a fault of this host's hardware or driver"
    if last.step is not None and last in earlier:
        return f"the same hang ({last.fingerprint}) has happened again at step {last.step}"
    return None


def _grounds(capture: Capture) -> str:
    """Return what a kill rests on, where the owner has named a sign of progress."""
    history, silence = capture.history, capture.silence
    if silence:
        step = (
            "its step counter has stopped too" if history and history.step else "no step counter was found in the job"
        )
        return f": {silence.what} for {duration(silence.seconds)}, and {step}"
    if history and history.silence:
        return f": its threads show a hang, so it does not matter that {history.silence.what}"
    return ""


class Killer:
    def __init__(self, job: Job, settings: Settings, on_phase: Callable[[Phase], None]) -> None:
        self.job, self._settings, self._on_phase = job, settings, on_phase
        self.hangs: list[Hang] = []
        """The hangs for which something was ended."""
        self._since_other_work: Capture | None = None
        """The checks since the job's other work was last seen to advance."""
        self._last_said = ""

    def forget_other_work(self) -> None:
        self._since_other_work, self._last_said = None, ""

    def _other_pids(self, check: Diagnosis, advances: bool) -> list[int]:
        hosts = None if self.job.is_ended_on_every_host else check.involved_hosts
        at_risk = (work for work in check.other_work if hosts is None or work.host in hosts)
        return [work.pid for work in at_risk if work.advances == advances]

    def _say_once(self, text: str) -> None:
        if text != self._last_said:
            say(f"{self.job.name} is left running: {text}")
        self._last_said = text

    def other_work(self, stall: Capture, fresh: Capture) -> Literal["advances", "may advance", "none"]:
        """Return whether the kill would take in work that does not depend on the hang, and say so if it would."""
        earlier = self._since_other_work
        recent = Diagnosis(replace(merge_captures(earlier or stall, fresh), timeout_s=stall.timeout_s))
        if pids := self._other_pids(recent, advances=True):
            self._since_other_work = fresh
            self._say_once(
                f"--kill would also end {numbered('pid', pids)}, whose work continues without the hung process"
            )
            # A long stall's first samples may be from before that work had run dry.
            return "advances" if earlier or self._other_pids(Diagnosis(fresh), advances=True) else "may advance"
        self._since_other_work = recent.capture
        pids = self._other_pids(recent, advances=False) if recent.window_s < self._settings.timeout_s else []
        if pids and not self._last_said:
            self._say_once(
                f"--kill first watches {numbered('pid', pids)} for one timeout, in case work continues there"
            )
        return "may advance" if pids else "none"

    def _restarts_ranks(self, check: Diagnosis) -> bool:
        """Return whether torchrun has started its ranks again, after only they were ended."""
        if not isinstance(self.job, LocalJob) or not (ranks := check.elastic_ranks):
            return False
        if reason := reason_to_give_up(self.hangs):
            say(f"torchrun's own restarts are not used, since {reason}")
            return False
        left = min(rank.restarts_left for rank in ranks)
        say(f"ending only the ranks of {self.job.name}, since torchrun can restart them (restarts left: {left})")
        has_restarted = self.job.end_ranks({rank.pid: rank.launcher for rank in ranks}, say)
        say(f"torchrun {'has' if has_restarted else 'has not'} started its ranks again")
        return has_restarted

    def end(self, check: Diagnosis) -> bool:
        """Return whether the whole job was ended. Otherwise its launcher has restarted it."""
        self.hangs.append(Hang(check.verdict.cause, check.verdict.fingerprint, check.stalled_step))
        # A launcher that is told to end passes SIGTERM on to all that it started, a watchdog included.
        handler = signal.signal(signal.SIGTERM, lambda number, frame: None)
        try:
            self._on_phase(Phase.KILLING)
            if self._restarts_ranks(check):
                self._on_phase(Phase.WATCHING)
                return False
            say(f"ending {self.job.name}{_grounds(check.capture)}")
            self.job.kill(say, check.involved_hosts)
        finally:
            signal.signal(signal.SIGTERM, handler)
        return True
