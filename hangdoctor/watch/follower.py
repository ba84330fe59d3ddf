"""Follows one job: carries out the policy, one tick at a time."""

import time
from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec.structs import replace

from hangdoctor import analysis
from hangdoctor.errors import HangdoctorError
from hangdoctor.model import EXIT_CODES, Capture, Silence, Verdict
from hangdoctor.observe.recorder import Options
from hangdoctor.watch import policy
from hangdoctor.watch.heartbeats import Sign
from hangdoctor.watch.merge_captures import stitched
from hangdoctor.watch.response import Responder, say
from hangdoctor.watch.settings import Settings
from hangdoctor.watch.spawning import KILLED_STATUS

_WINDOW_S = 1.0
# A longer sleep than was asked for means that the watchdog was suspended, and the job with it.
_OVERSLEPT_S = 3.0


class Job(Protocol):
    name: str

    def is_alive(self) -> bool: ...
    def is_held(self) -> bool: ...
    def look(self, options: Options) -> Capture: ...
    def glance(self, options: Options) -> Capture | None: ...
    def suspicion(self, options: Options) -> Capture | None: ...
    def kill(self, say: Callable[[str], None]) -> None:
        """Says what it is about to end, and then does."""


def tick_s(settings: Settings) -> float:
    return min(1.0, max(0.05, settings.timeout_s / 8))


def overslept(seconds: float) -> bool:
    before = time.monotonic()
    time.sleep(seconds)
    return time.monotonic() - before > seconds + _OVERSLEPT_S


def _is_at_a_terminal(capture: Capture, verdict: Verdict) -> bool:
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
        signs: Sequence[Sign] = (),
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
        self._memory = policy.Memory(now, now)
        self._look_at = now + min(2.0, settings.timeout_s / 8)
        self._counts = [sign.count() for sign in signs]
        self._stall: Capture | None = None
        """All that was seen since the last progress."""
        self._complaint = ""

    def hold(self) -> None:
        self._memory, self._stall = policy.on_hold(self._memory, time.monotonic()), None

    def tick(self) -> int | None:
        """The exit status, once there is no more to do."""
        try:
            return self._tick()
        except Exception as error:  # whatever went wrong, the job still needs watching
            complaint = str(error) if isinstance(error, HangdoctorError) else repr(error)
            if complaint != self._complaint and self.job.is_alive():
                say(f"{self.job.name}: {complaint}")
            self._complaint, self._look_at = complaint, policy.next_look(self._settings, self._memory, time.monotonic())
            return None

    def _progressed(self) -> None:
        self._memory, action = policy.on_progress(self._memory, time.monotonic())
        self._stall = None
        if action == "recovered":
            say(f"{self.job.name} has recovered; watching on")

    def _is_excused(self) -> bool:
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
        if self.job.is_held():
            self.hold()
            return None
        if self._is_excused():
            return None
        declared, now = any(count is not None for count in self._counts), time.monotonic()
        # Not even a proof counts here: only the timeout can show that declared progress has stopped.
        if declared and now < policy.due_at(self._settings, self._memory):
            return None
        suspicion = None if declared or self._memory.reported else self.job.suspicion(self._options)
        if suspicion and analysis.is_proven(suspicion):
            return self._judge(declared)
        if now < self._look_at:
            return None
        glance = None if declared or self._stall else self.job.glance(self._options)
        if glance and analysis.diagnose(replace(glance, rules=self._settings.rules)).state in ("progressing", "slow"):
            self._progressed()
            self._look_at = policy.next_look(self._settings, self._memory, time.monotonic())
            return None
        return self._judge(declared)

    def _judge(self, declared: bool) -> int | None:
        settings, began = self._settings, time.monotonic()
        is_due = began >= policy.due_at(settings, self._memory) and not self._memory.reported
        options = Options(
            self._options.window_s,
            ask_nccl=settings.ask_nccl and is_due,
            workers=None if is_due else 1,
            salt=self._options.salt,
        )
        fresh = replace(self.job.look(options), rules=settings.rules)
        if self._is_excused():
            return None
        if self._stall and not set(analysis.main_pids(fresh)) <= {pid for _, pid in _pids(self._stall)}:
            # The ranks were restarted.
            self._progressed()
            if declared:
                return None
        if not self.job.is_alive() or self.job.is_held():
            return None
        now = time.monotonic()
        silent_s = now - self._memory.progress_at
        what = next((sign.what for sign, count in zip(self._signs, self._counts, strict=True) if count is not None), "")
        fresh = replace(fresh, silence=Silence(what, silent_s) if declared and silent_s >= settings.timeout_s else None)
        capture = fresh if analysis.is_proven(fresh) else stitched(self._stall, fresh)
        verdict = analysis.diagnose(capture)
        before = self._memory
        self._memory, action = policy.on_verdict(settings, before, now, verdict, _is_at_a_terminal(capture, verdict))
        if self._memory.progress_at == before.progress_at:
            self._stall = capture
        else:
            # Where it moved only between the looks, this look is the start of whatever comes next.
            self._stall = fresh if self._stall and analysis.diagnose(fresh).state in ("hung", "unknown") else None
        self._look_at = policy.next_look(settings, self._memory, time.monotonic())
        return self._act(action, capture)

    def _act(self, action: policy.Action, capture: Capture) -> int | None:
        if action == "recovered":
            say(f"{self.job.name} has recovered; watching on")
        if not action.startswith("report"):
            return None
        verdict = self._responder.report(capture)
        if verdict.bundle is None:
            say(f"{self.job.name} is left running, since its bundle is not on disk; trying again later")
            self._memory = self._memory._replace(reported=False)
            return None
        if action == "report and kill":
            # Writing the bundle and running --exec take time.
            if self._is_excused():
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
