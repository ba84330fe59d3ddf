"""Follows one job: carries out the policy, one tick at a time."""

import time
from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec.structs import replace

from hangdoctor.api import diagnosis
from hangdoctor.errors import HangdoctorError
from hangdoctor.model import EXIT_CODES, Capture, Silence, Verdict
from hangdoctor.observe.recorder import Options
from hangdoctor.watch import policy
from hangdoctor.watch.heartbeats import ProgressSign
from hangdoctor.watch.merge_captures import merge_captures
from hangdoctor.watch.response import Responder, say
from hangdoctor.watch.settings import Settings
from hangdoctor.watch.spawning import KILLED_STATUS

_WINDOW_S = 1.0
# A longer sleep than was asked for means that the watchdog was suspended, and the job with it.
_OVERSLEPT_S = 3.0


class Job(Protocol):
    name: str

    def is_alive(self) -> bool: ...
    def is_suspended(self) -> bool: ...
    def capture(self, options: Options) -> Capture: ...
    def capture_one_rank(self, options: Options) -> Capture | None: ...
    def capture_if_blocked(self, options: Options) -> Capture | None: ...
    def kill(self, say: Callable[[str], None]) -> None:
        """Says what it is about to end, and then does."""


def tick_s(settings: Settings) -> float:
    return min(1.0, max(0.05, settings.timeout_s / 8))


def overslept(seconds: float) -> bool:
    before = time.monotonic()
    time.sleep(seconds)
    return time.monotonic() - before > seconds + _OVERSLEPT_S


def _culprit_reads_a_terminal(capture: Capture, verdict: Verdict) -> bool:
    processes = (
        each for snapshot in capture.snapshots for each in snapshot.processes if each.pid == verdict.culprit.pid
    )
    return any(
        file.kind == "terminal" and file.readable and file.fd not in (1, 2) for each in processes for file in each.files
    )


def _pids(capture: Capture) -> set[tuple[str | None, int | None]]:
    return {(snapshot.host, each.pid) for snapshot in capture.snapshots for each in snapshot.processes}


class Follower:
    def __init__(
        self,
        job: Job,
        settings: Settings,
        responder: Responder,
        signs: Sequence[ProgressSign] = (),
        before_kill: Callable[[], None] = lambda: None,
        is_paused: Callable[[], bool] = lambda: False,
    ) -> None:
        self.job, self._settings, self._responder, self._signs, self._before_kill = (
            job,
            settings,
            responder,
            signs,
            before_kill,
        )
        self._is_paused = is_paused
        self._options = Options(min(_WINDOW_S, settings.timeout_s / 4), workers=1)
        now = time.monotonic()
        self._state = policy.WatchState(now, now)
        self._look_at = now + min(2.0, settings.timeout_s / 8)
        self._counts = [sign.count() for sign in signs]
        self._stall_capture: Capture | None = None
        """All that was seen since the last progress."""
        self._last_error = ""

    def hold(self) -> None:
        """Restarts the timeout, after the job or the watchdog was paused."""
        self._state, self._stall_capture = policy.on_hold(self._state, time.monotonic()), None

    def tick(self) -> int | None:
        """The exit status, once there is no more to do."""
        try:
            return self._tick()
        except Exception as error:  # whatever went wrong, the job still needs watching
            message = str(error) if isinstance(error, HangdoctorError) else repr(error)
            if message != self._last_error and self.job.is_alive():
                say(f"{self.job.name}: {message}")
            self._last_error, self._look_at = message, policy.next_look(self._settings, self._state, time.monotonic())
            return None

    def _progressed(self) -> None:
        self._state, action = policy.on_progress(self._state, time.monotonic())
        self._stall_capture = None
        if action == "recovered":
            say(f"{self.job.name} has recovered; watching on")

    def _declared_progress_or_pause(self) -> bool:
        """Whether progress or a pause has been declared since this was last asked."""
        before, self._counts = self._counts, [sign.count() for sign in self._signs]
        if before != self._counts:
            self._progressed()
            return True
        if self._is_paused():
            self.hold()
            return True
        return False

    def _tick(self) -> int | None:
        if self.job.is_suspended():
            self.hold()
            return None
        if self._declared_progress_or_pause():
            return None
        declared, now = any(count is not None for count in self._counts), time.monotonic()
        # A job that declares its progress is judged by the timeout alone, even if a deadlock could be proven sooner.
        if declared and now < policy.due_at(self._settings, self._state):
            return None
        blocked = None if declared or self._state.reported else self.job.capture_if_blocked(self._options)
        if blocked and diagnosis.is_proven(blocked):
            return self._capture_and_judge(declared)
        if now < self._look_at:
            return None
        one_rank = None if declared or self._stall_capture else self.job.capture_one_rank(self._options)
        if one_rank and diagnosis.diagnose(replace(one_rank, rules=self._settings.rules)).state in (
            "progressing",
            "slow",
        ):
            self._progressed()
            self._look_at = policy.next_look(self._settings, self._state, time.monotonic())
            return None
        return self._capture_and_judge(declared)

    def _capture_and_judge(self, declared: bool) -> int | None:
        settings, began = self._settings, time.monotonic()
        is_due = began >= policy.due_at(settings, self._state) and not self._state.reported
        options = Options(
            self._options.window_s,
            ask_nccl=settings.ask_nccl and is_due,
            workers=None if is_due else 1,
            salt=self._options.salt,
        )
        fresh = replace(self.job.capture(options), rules=settings.rules)
        if self._declared_progress_or_pause():
            return None
        if self._stall_capture and not set(diagnosis.main_pids(fresh)) <= {
            pid for _, pid in _pids(self._stall_capture)
        }:
            # The ranks were restarted.
            self._progressed()
            if declared:
                return None
        if not self.job.is_alive() or self.job.is_suspended():
            return None
        now = time.monotonic()
        silent_s = now - self._state.progress_at
        what = next((sign.what for sign, count in zip(self._signs, self._counts, strict=True) if count is not None), "")
        fresh = replace(fresh, silence=Silence(what, silent_s) if declared and silent_s >= settings.timeout_s else None)
        capture = fresh if diagnosis.is_proven(fresh) else merge_captures(self._stall_capture, fresh)
        verdict = diagnosis.diagnose(capture)
        before = self._state
        self._state, action = policy.on_verdict(
            settings, before, now, verdict, _culprit_reads_a_terminal(capture, verdict)
        )
        if self._state.progress_at == before.progress_at:
            self._stall_capture = capture
        else:
            # It moved between two captures. If it stands still in this one, a new stall may begin here.
            self._stall_capture = (
                fresh if self._stall_capture and diagnosis.diagnose(fresh).state in ("hung", "unknown") else None
            )
        self._look_at = policy.next_look(settings, self._state, time.monotonic())
        return self._act(action, capture)

    def _act(self, action: policy.Action, capture: Capture) -> int | None:
        if action == "recovered":
            say(f"{self.job.name} has recovered; watching on")
        if not action.startswith("report"):
            return None
        verdict = self._responder.report(capture)
        if verdict.bundle is None:
            say(f"{self.job.name} is left running, since its bundle is not on disk; trying again later")
            self._state = self._state._replace(reported=False)
            return None
        if action == "report and kill":
            # Writing the bundle and running --exec take time.
            if self._declared_progress_or_pause():
                say(f"{self.job.name} is left running, since it has moved on")
                return EXIT_CODES[verdict.state] if self._settings.once else None
            say(f"ending {self.job.name}")
            self._before_kill()
            self.job.kill(say)
            return KILLED_STATUS
        if self._settings.kill:
            say(f"{self.job.name} is left running: --kill does not act on this verdict")
        return EXIT_CODES[verdict.state] if self._settings.once else None


def follow(follower: Follower, settings: Settings) -> int:
    while follower.job.is_alive():
        if (status := follower.tick()) is not None:
            return status
        if overslept(tick_s(settings)):
            follower.hold()
    return 0
