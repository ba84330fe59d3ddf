"""Follows one job: carries out the policy, one tick at a time."""

import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from hangdoctor.api import diagnosis
from hangdoctor.api.diagnosis import Diagnosis
from hangdoctor.api.merging import merge_captures
from hangdoctor.errors import HangdoctorError
from hangdoctor.knowledge.thresholds import LONG_STALL_S
from hangdoctor.model import EXIT_CODES, Capture, Verdict
from hangdoctor.observe.recorder import Options
from hangdoctor.watch import policy
from hangdoctor.watch.heartbeats import ProgressSign
from hangdoctor.watch.response import Responder, say
from hangdoctor.watch.settings import Settings
from hangdoctor.watch.spawning import KILLED_STATUS
from hangdoctor.watch.tracker import Tracker
from hangdoctor.watch.watched_job import Job

_WINDOW_S = 1.0
_SLOW_LOOK_S = 5.0
# A longer sleep than was asked for means that the watchdog was suspended, and the job with it.
_OVERSLEPT_S = 3.0


def tick_s(settings: Settings) -> float:
    return min(1.0, max(0.05, settings.timeout_s / 8))


def overslept(seconds: float) -> bool:
    before = time.monotonic()
    time.sleep(seconds)
    return time.monotonic() - before > seconds + _OVERSLEPT_S


def _culprit_reads_a_terminal(look: Diagnosis) -> bool:
    processes = (each for snapshot in look.capture.snapshots for each in snapshot.processes)
    files = (file for each in processes if each.pid == look.verdict.culprit.pid for file in each.files)
    return any(file.kind == "terminal" and file.readable and file.fd not in (1, 2) for file in files)


def _has_new_ranks(earlier: Capture, later: Capture) -> bool:
    known = {each.pid for snapshot in earlier.snapshots for each in snapshot.processes}
    return not set(diagnosis.main_pids(later)) <= known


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
        self.job, self._settings, self._responder = job, settings, responder
        self._before_kill, self._is_paused = before_kill, is_paused
        self._options = Options(min(_WINDOW_S, settings.timeout_s / 4), workers=1)
        self._known = Tracker(job, settings, signs)
        self._survey_at = time.monotonic() + min(2.0, settings.timeout_s / 8)
        self._last_error = ""
        self._status_once: int | None = None
        """Under `--once`, while the stall that has its bundle may yet be killed."""

    def hold(self) -> None:
        """Restarts the timeout, after the job or the watchdog was paused."""
        self._known.hold()

    def tick(self) -> int | None:
        """The exit status, once there is no more to do."""
        try:
            result = self._tick()
        except Exception as error:  # whatever went wrong, the job still needs watching
            message = str(error) if isinstance(error, HangdoctorError) else repr(error)
            if message != self._last_error and self.job.is_alive():
                say(f"{self.job.name}: {message}")
            self._last_error, result = message, None
            self._looked()
        self._known.log_what_is_learned()
        self._responder.show(self.job.name, self._known.status())
        return self._status_once if result is None and not self._known.state.reported else result

    def ended(self, has_failed: bool = False) -> int:
        """The exit status, for a job that has ended by itself."""
        if (verdict := self._report_death(has_failed)) is None:
            self._responder.show(self.job.name, self._known.status() if self._known.state.warned else None)
        return EXIT_CODES[verdict.state] if verdict and self._settings.once else self._status_once or 0

    def _is_held(self) -> bool:
        if is_held := self._is_paused() or self.job.is_suspended():
            self.hold()
        return is_held

    def _looked(self) -> None:
        known = self._known
        known.since = now = time.monotonic()
        has_a_step = known.steps.is_there or bool(known.declared)
        self._survey_at = policy.next_survey(self._settings, known.state, now, has_a_step, bool(known.declared))

    def _tick(self) -> int | None:
        settings, known = self._settings, self._known
        has_stepped = known.has_stepped()
        if self._is_held():
            return None
        if known.declared:
            return self._tick_declared()
        blocked = None if known.state.reported else self.job.capture_if_blocked(self._options)
        if blocked and known.study(blocked).verdict.proven:
            return self._look_at_all()
        now = time.monotonic()
        if now < min(policy.next_look(settings, known.state, known.since), self._survey_at):
            is_steady = known.state.rhythm.last_at is not None and now < known.state.rhythm.last_at + 2 * _WINDOW_S
            if is_steady or known.stall or not known.steps.has_a_new_counter(self.job.likely_workers()):
                return None
        # The rank that advances may be the one for which the others' collective is about to time out.
        races = policy.races_a_collective(settings, known.state) and not has_stepped
        needs_all = known.stall or races or now >= policy.step_overdue_at(settings, known.state)
        return None if not needs_all and self._one_rank_advances() else self._look_at_all()

    def _tick_declared(self) -> int | None:
        """It is judged by its silence alone, even if a deadlock could be proven sooner."""
        settings, known, now = self._settings, self._known, time.monotonic()
        is_due = known.silence(now) and now >= policy.next_look(settings, known.state, known.since)
        if is_due or now >= policy.look_for_collectives_at(settings, known.state, known.since):
            return self._look_at_all()
        if now >= self._survey_at and known.state.collective_timeout_s is None:
            since = known.since
            known.study(self.job.capture_one_rank(self._options) or self.job.capture(self._options))
            self._looked()
            known.since = since
        return None

    def _one_rank_advances(self) -> bool:
        known, capture = self._known, self.job.capture_one_rank(self._options)
        look = known.study(capture) if capture else None
        if look is None or look.verdict.state not in ("progressing", "slow"):
            return False
        known.has_stepped()
        known.learn(look)
        known.progressed()
        known.show(look.verdict)
        self._looked()
        return True

    def _capture_all(self) -> Capture:
        settings, state = self._settings, self._known.state
        due_at = min(policy.report_at(settings, state), policy.last_chance_at(state))
        is_due = time.monotonic() >= due_at and not state.reported
        # A learned limit is so short that it may pass during this look.
        is_urgent = is_due or (
            not state.reported and time.monotonic() + _SLOW_LOOK_S > policy.unusual_at(settings, state)
        )
        options = Options(
            self._options.window_s,
            ask_nccl=settings.ask_nccl and is_due,
            workers=None if is_urgent else 1,
            salt=self._options.salt,
        )
        return replace(self.job.capture(options), rules=settings.rules)

    def _look_at_all(self) -> int | None:
        known, fresh = self._known, self._capture_all()
        self._looked()
        if not self.job.is_alive() or self._is_held():
            return None
        if known.stall and _has_new_ranks(known.stall, fresh):
            self._report_death(has_failed=False)
            known.steps.restart()
            known.hold()
            known.progressed()
        if known.has_stepped():
            known.learn(known.study(fresh))
            return None
        now = time.monotonic()
        fresh = replace(fresh, silence=known.silence(now))
        look = known.study(fresh if diagnosis.is_proven(fresh) else merge_captures(known.stall, fresh))
        if known.declared and not fresh.silence:
            known.stall = look.capture
            return self._warn(look, in_step=False)
        if known.learn(look) and look.verdict.state in ("progressing", "slow"):
            known.show(look.verdict)
            return None
        if look.verdict.state in ("hung", "unknown"):
            stalled, _ = policy.on_verdict(self._settings, known.state, now, look.verdict)
            if now >= policy.report_at(self._settings, stalled):
                look = Diagnosis(replace(look.capture, history=known.history("timeout")))
        return self._judge(look, fresh, now)

    def _judge(self, look: Diagnosis, fresh: Capture, now: float) -> int | None:
        settings, known, before = self._settings, self._known, self._known.state
        in_step = bool(known.declared) or (known.steps.is_there and not look.idles_by_design(known.steps.source))
        at_a_terminal = _culprit_reads_a_terminal(look)
        outlook = look.outlook
        timer_s = outlook.due_s if outlook and outlook.is_timer else None
        known.state, action = policy.on_verdict(settings, before, now, look.verdict, at_a_terminal, in_step, timer_s)
        if known.state.progress_at == before.progress_at:
            known.stall = look.capture
        else:
            # It moved between two captures. If it stands still in this one, a new stall may begin here.
            known.stall = fresh if known.stall and diagnosis.diagnose(fresh).state in ("hung", "unknown") else None
            known.post_mortem.mark_healthy()
        known.show(look.verdict)
        if action == "recovered":
            say(f"{self.job.name} has recovered; watching on")
        if action not in ("none", "recovered"):
            return self._act(action, look)
        if known.state.reported:
            return None if self._is_early() else self._status_once
        return self._warn(look, in_step)

    def _is_early(self) -> bool:
        return time.monotonic() < policy.due_at(self._settings, self._known.state)

    def _report(self, capture: Capture) -> Verdict:
        known, verdict = self._known, self._responder.report(capture)
        known.show(verdict)
        self._responder.show(self.job.name, known.status())
        self._responder.tell(verdict, self.job.name)
        if verdict.bundle is None and self.job.is_alive():
            say(f"{self.job.name} is left running, since its bundle is not on disk; trying again later")
            known.state = known.state._replace(reported=None, warned=False, expires_at=None)
        return verdict

    def _after_report(self, verdict: Verdict) -> int | None:
        may_yet_kill = self._settings.kill and self._known.state.reported and self._is_early()
        if self._settings.kill and verdict.bundle:
            why = "waits for the full timeout" if may_yet_kill else "does not act on this verdict"
            say(f"{self.job.name} is left running: --kill {why}")
        if verdict.bundle and self._settings.once:
            self._status_once = EXIT_CODES[verdict.state]
        return None if may_yet_kill else self._status_once

    def _warn(self, look: Diagnosis, in_step: bool) -> int | None:
        """The bundles that no timeout of ours calls for."""
        known, state, now = self._known, self._known.state, time.monotonic()
        step_stands = in_step and state.stalled_at is None and now >= policy.step_overdue_at(self._settings, state)
        if not (step_stands or now >= policy.last_chance_at(state)):
            return None
        capture = replace(look.capture, history=known.history("step" if step_stands else "collective"))
        known.state = policy.on_warning(state, diagnosis.diagnose(capture))
        return self._after_report(self._report(capture))

    def _act(self, action: policy.Action, look: Diagnosis) -> int | None:
        verdict = look.verdict if action == "kill" else self._report(look.capture)
        if action == "report" or (action != "kill" and verdict.bundle is None):
            return self._after_report(verdict)
        # Writing the bundle and running --exec take time.
        if self._known.has_stepped() or self._is_held():
            say(f"{self.job.name} is left running, since it has moved on")
            return EXIT_CODES[verdict.state] if self._settings.once else None
        say(f"ending {self.job.name}")
        self._before_kill()
        self.job.kill(say, look.involved_hosts)
        return KILLED_STATUS

    def _report_death(self, has_failed: bool) -> Verdict | None:
        """Of the job, or of ranks that their launcher has started anew."""
        state, stall = self._known.state, self._known.stall
        if state.reported or state.warned:
            return None
        stood_s = round(time.monotonic() - (state.stalled_at or state.progress_at), 1)
        is_old = has_failed and stood_s > LONG_STALL_S
        was_hung = is_old and stall and diagnosis.diagnose(replace(stall, timeout_s=0)).state == "hung"
        capture = self._known.post_mortem.capture(stall, stood_s, bool(was_hung))
        return self._report(capture) if capture else None


def follow(follower: Follower, settings: Settings, is_over: Callable[[], bool] = lambda: False) -> int | None:
    """The exit status, or None once the job has ended by itself."""
    while follower.job.is_alive() and not is_over():
        if (result := follower.tick()) is not None:
            return result
        if overslept(tick_s(settings)):
            follower.hold()
    return None
