"""Follows one job: carries out the policy, one tick at a time."""

import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from hangdoctor.api import diagnosis
from hangdoctor.api.diagnosis import Diagnosis
from hangdoctor.errors import HangdoctorError
from hangdoctor.knowledge.thresholds import LONG_STALL_S
from hangdoctor.model import EXIT_CODES, Capture, History, Silence, Verdict
from hangdoctor.observe.recorder import Options
from hangdoctor.watch.actions.killer import Killer
from hangdoctor.watch.actions.response import Responder, say
from hangdoctor.watch.jobs.heartbeats import ProgressSign
from hangdoctor.watch.jobs.watched_job import Job
from hangdoctor.watch.policy import checks, decisions
from hangdoctor.watch.policy.settings import Settings
from hangdoctor.watch.spawning import KILLED_STATUS, Phase
from hangdoctor.watch.tracker import Tracker

_WINDOW_S = 1.0
_SLOW_LOOK_S = 5.0
_FIRST_SURVEY_S = 2.0
# A longer sleep than was asked for means that the watchdog was suspended, and the job with it.
_OVERSLEPT_S = 3.0


def tick_s(settings: Settings) -> float:
    return min(1.0, max(0.05, settings.timeout_s / 8))


def overslept(seconds: float) -> bool:
    before = time.monotonic()
    time.sleep(seconds)
    return time.monotonic() - before > seconds + _OVERSLEPT_S


class Follower:
    def __init__(
        self,
        job: Job,
        settings: Settings,
        responder: Responder,
        signs: Sequence[ProgressSign] = (),
        on_phase: Callable[[Phase], None] = lambda phase: None,
        is_paused: Callable[[], bool] = lambda: False,
    ) -> None:
        self.job, self._settings, self._responder = job, settings, responder
        self._on_phase, self._is_paused = on_phase, is_paused
        self.killer = Killer(job, settings, on_phase)
        self._options = Options(min(_WINDOW_S, settings.timeout_s / 4), workers=1)
        self._known = Tracker(job, settings, signs)
        self._survey_at = time.monotonic() + min(_FIRST_SURVEY_S, settings.timeout_s / 8)
        self._last_error = ""
        self._hung_members = set[int]()
        """The processes that were reported alone."""
        self._status_once: int | None = None
        """Under `--once`, while the stall that has its bundle may yet be killed."""

    def hold(self) -> None:
        """Restarts the timeout, after the job or the watchdog was paused."""
        self._known.hold()

    def start_over(self, job: Job) -> None:
        """Follows the job that was started in place of the one that was ended."""
        if job.name != self.job.name:
            self._responder.show(self.job.name, None)
        self.job = self.killer.job = job
        self._known.start_over(job)
        self._survey_at = time.monotonic() + min(_FIRST_SURVEY_S, self._settings.timeout_s / 8)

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
        self._survey_at = decisions.next_survey(self._settings, known.state, now, has_a_step, bool(known.declared))

    def _tick(self) -> int | None:
        settings, known = self._settings, self._known
        has_stepped = known.has_stepped()
        if self._is_held():
            return None
        if not known.state.reported:
            self.killer.forget_other_work()
        if silence := known.take_doubted_silence():
            return self._report_doubted(silence)
        if known.declared:
            return self._tick_declared()
        awaits_proof = not known.state.reported and not settings.declares_progress
        blocked = self.job.capture_if_blocked(self._options) if awaits_proof else None
        if blocked and known.study(blocked).verdict.proven:
            return self._look_at_blocked(blocked.snapshots[0].targets[0])
        # The step may be that of another program than the one that has stalled.
        if has_stepped and awaits_proof and (pid := self.job.still_main(settings.timeout_s)):
            return self._report_member(pid, needs_proof=False)
        now = time.monotonic()
        if now < min(decisions.next_look(settings, known.state, known.since), self._survey_at):
            is_steady = known.state.rhythm.last_at is not None and now < known.state.rhythm.last_at + 2 * _WINDOW_S
            if is_steady or known.stall or not known.steps.has_a_new_counter(self.job.likely_workers()):
                return None
        # The rank that advances may be the one for which the others' collective is about to time out.
        races = decisions.races_a_collective(settings, known.state) and not has_stepped
        needs_all = known.stall or races or now >= decisions.step_overdue_at(settings, known.state)
        return None if not needs_all and self._one_rank_advances() else self._look_at_all()

    def _tick_declared(self) -> int | None:
        """It is judged by its silence alone, even if a deadlock could be proven sooner."""
        settings, known, now = self._settings, self._known, time.monotonic()
        look_at = decisions.next_look(settings, known.state, known.since)
        if now >= min(look_at, decisions.look_for_collectives_at(settings, known.state, known.since)):
            return self._look_at_all()
        if now >= self._survey_at and known.state.collective_timeout_s is None:
            since = known.since
            known.learn(known.study(self.job.capture_one_rank(self._options) or self.job.capture(self._options)))
            self._looked()
            known.since = since
        return None

    def _report_doubted(self, silence: Silence) -> int | None:
        """Declared progress is missing, and yet the job goes on. Its path may be wrong, or its log buffered."""
        history = replace(self._known.history("silence"), silence=silence)
        verdict = self._report(replace(self._capture_all(), history=history))
        cause = "while the job's own step changes" if silence.was_ever_seen else "on a sign that was never seen"
        return self._after_report(verdict, f"does not act {cause}")

    def _look_at_blocked(self, pid: int) -> int | None:
        """One process seems deadlocked. If the job goes on without it, as a sweep does, it alone is reported."""
        progress_at = self._known.state.progress_at
        status = self._look_at_all()
        state = self._known.state
        goes_on = not state.reported and state.progress_at > progress_at
        return self._report_member(pid, needs_proof=True) if status is None and goes_on else status

    def _report_member(self, pid: int, needs_proof: bool) -> int | None:
        """Writes a bundle if this process is hung, while the rest of the job goes on."""
        if pid in self._hung_members or not self.job.is_alive():
            return None
        history = History("member", member=pid)
        look = Diagnosis(replace(self._capture_all(), history=history, timeout_s=self._settings.timeout_s))
        is_hung = decisions.is_a_deadlock(look.verdict) if needs_proof else look.verdict.state == "hung"
        if not is_hung:
            return None
        self._hung_members.add(pid)
        return self._after_report(self._report(look.capture), "does not act while the rest of the job goes on")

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
        due_at = min(decisions.report_at(settings, state), decisions.last_chance_at(state))
        is_due = time.monotonic() >= due_at and not state.reported
        # A learned limit is so short that it may pass during this look.
        is_urgent = is_due or (
            not state.reported and time.monotonic() + _SLOW_LOOK_S > decisions.unusual_at(settings, state)
        )
        options = Options(
            self._options.window_s,
            ask_nccl=settings.ask_nccl and is_due,
            workers=None if is_urgent else 1,
            salt=self._options.salt,
        )
        return self._known.with_checkpoint_steps(replace(self.job.capture(options), rules=settings.rules))

    def _look_at_all(self) -> int | None:
        known, fresh = self._known, self._capture_all()
        self._looked()
        if not self.job.is_alive() or self._is_held():
            return None
        if known.stall and checks.has_new_ranks(known.stall, fresh):
            self._report_death(has_failed=False)
            known.steps.restart()
            known.hold()
            known.progressed()
        if known.has_stepped():
            known.learn(known.study(fresh))
            return None
        now = time.monotonic()
        look = known.study(checks.joined(known.stall, fresh))
        is_healthy = look.verdict.state in ("progressing", "slow")
        if known.learn(look) and is_healthy:
            known.show(look.verdict)
            return None
        if silence := known.silence(now):
            look = Diagnosis(replace(look.capture, silence=silence))
        elif known.declared:
            known.stall = None if is_healthy else look.capture
            return self._warn(look, in_step=False)
        if look.verdict.state in ("hung", "unknown"):
            stalled, _ = decisions.on_verdict(self._settings, known.state, now, look.verdict)
            if now >= decisions.report_at(self._settings, stalled):
                look = Diagnosis(replace(look.capture, history=known.history("timeout")))
        return self._judge(look, fresh, now)

    def _judge(self, look: Diagnosis, fresh: Capture, now: float) -> int | None:
        settings, known, before = self._settings, self._known, self._known.state
        in_step = bool(known.declared) or (known.steps.is_there and not look.idles_by_design(known.steps.source))
        at_a_terminal = checks.culprit_reads_a_terminal(look)
        outlook = look.outlook
        timer_s = outlook.due_s if outlook and outlook.is_timer else None
        known.state, action = decisions.on_verdict(settings, before, now, look.verdict, at_a_terminal, in_step, timer_s)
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
        return time.monotonic() < decisions.due_at(self._settings, self._known.state)

    def _report(self, capture: Capture) -> Verdict:
        known = self._known
        self._on_phase(Phase.REPORTING)
        try:
            verdict = self._responder.report(capture)
            known.show(verdict)
            self._responder.show(self.job.name, known.status())
            self._responder.tell(verdict, self.job.name)
        finally:
            self._on_phase(Phase.WATCHING)
        if verdict.bundle is None and self.job.is_alive():
            say(f"{self.job.name} is left running, since its bundle is not on disk; trying again later")
            known.state = known.state._replace(reported=None, warned=False, expires_at=None)
        return verdict

    def _after_report(self, verdict: Verdict, why_no_kill: str = "does not act on this verdict") -> int | None:
        may_yet_kill = self._settings.kill and self._known.state.reported and self._is_early()
        if self._settings.kill and verdict.bundle:
            why = "waits for the full timeout" if may_yet_kill else why_no_kill
            say(f"{self.job.name} is left running: --kill {why}")
        if verdict.bundle and self._settings.once:
            self._status_once = EXIT_CODES[verdict.state]
        return None if may_yet_kill else self._status_once

    def _warn(self, look: Diagnosis, in_step: bool) -> int | None:
        """The bundles that no timeout of ours calls for."""
        known, state, now = self._known, self._known.state, time.monotonic()
        step_stands = in_step and state.stalled_at is None and now >= decisions.step_overdue_at(self._settings, state)
        if not (step_stands or now >= decisions.last_chance_at(state)):
            return None
        capture = replace(look.capture, history=known.history("step" if step_stands else "collective"))
        known.state = decisions.on_warning(state, diagnosis.diagnose(capture))
        return self._after_report(self._report(capture))

    def _act(self, action: decisions.Action, look: Diagnosis) -> int | None:
        verdict = look.verdict if action == "kill" else self._report(look.capture)
        if action == "report" or (action != "kill" and verdict.bundle is None):
            return self._after_report(verdict)
        if self._settings.once:
            self._status_once = EXIT_CODES[verdict.state]
        # Writing the bundle and running --exec take time.
        fresh = self._capture_all() if self.job.is_alive() else None
        self._looked()
        has_moved = self._known.has_stepped() or not self._known.state.reported or self._is_held()
        last = checks.if_still_hung(look.capture, fresh) if fresh and not has_moved and self.job.is_alive() else None
        if fresh is None or last is None:
            if self.job.is_alive():
                say(f"{self.job.name} is left running, since it has moved on")
            return self._status_once
        other_work = self.killer.other_work(look.capture, fresh)
        if other_work != "none":
            return self._status_once if other_work == "advances" else None
        if self.killer.end(last):
            return KILLED_STATUS
        self.start_over(self.job)
        return self._status_once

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
