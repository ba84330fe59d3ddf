"""Follows one job, a tick at a time. Each stage returns the watchdog's exit status, or None to go on watching."""

import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from hangdoctor.api.diagnosis import Diagnosis, diagnose
from hangdoctor.api.watched_job import Job
from hangdoctor.errors import HangdoctorError
from hangdoctor.model import EXIT_CODES, Capture, History, Silence
from hangdoctor.watch.actions.killer import Killer
from hangdoctor.watch.actions.response import Responder, say
from hangdoctor.watch.follower.checker import Checker, culprit_reads_a_terminal, has_new_ranks, if_still_hung, joined
from hangdoctor.watch.follower.reporter import Reporter
from hangdoctor.watch.jobs.heartbeats import ProgressSign
from hangdoctor.watch.jobs.kept_reader import READER
from hangdoctor.watch.jobs.local_job import LocalJob
from hangdoctor.watch.policy import decisions
from hangdoctor.watch.policy.settings import Settings
from hangdoctor.watch.spawning import KILLED_STATUS, Phase
from hangdoctor.watch.tracker import Tracker

# A longer sleep than was asked for means that the watchdog was suspended, and the job with it.
_OVERSLEPT_S = 3.0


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
        self.job, self._settings, self._responder, self._is_paused = job, settings, responder, is_paused
        self.killer = Killer(job, settings, on_phase)
        self.tracker = Tracker(job, settings, signs)
        self._checker = Checker(self.tracker)
        self._reporter = Reporter(self.tracker, responder, on_phase)
        self._last_error = ""
        self._reported_members = set[int]()

    def start_over(self, job: Job) -> None:
        """Follow the job that was started in place of the job that was ended."""
        if job.name != self.job.name:
            self._responder.show(self.job.name, None)
        self.job = self.killer.job = job
        self.tracker.start_over(job)
        self._checker.start_over()

    def follow(self, is_over: Callable[[], bool] = lambda: False) -> int | None:
        """Return the exit status, or None once the job has ended by itself."""
        while self.job.is_alive() and not is_over():
            if (status := self.tick()) is not None:
                return status
            if overslept(self._settings.tick_s):
                self.tracker.hold()
        return None

    def tick(self) -> int | None:
        try:
            status = self._tick()
        except Exception as error:  # whatever went wrong, the job still needs watching
            message = str(error) if isinstance(error, HangdoctorError) else repr(error)
            if message != self._last_error and self.job.is_alive():
                say(f"{self.job.name}: {message}")
            self._last_error, status = message, None
            self._checker.mark_checked()
        READER.close_if_idle()
        self.tracker.log_what_is_learned()
        self._responder.show(self.job.name, self.tracker.status())
        if status is None and not self.tracker.state.reported:
            return self._reporter.once_status
        return status

    def ended(self, has_failed: bool | None = None, exit_status: int | None = None) -> int:
        """Return the exit status for a job that has ended by itself."""
        verdict = self._reporter.report_death(has_failed, exit_status)
        if verdict is None:
            self._responder.show(self.job.name, self.tracker.status() if self.tracker.state.warned else None)
        elif self._settings.once:
            return EXIT_CODES[verdict.state]
        return self._reporter.once_status or 0

    def _hold_if_paused(self) -> bool:
        is_paused = self._is_paused() or self.job.is_suspended()
        if is_paused:
            self.tracker.hold()
        return is_paused

    def _tick(self) -> int | None:
        has_stepped = self.tracker.read_progress()
        if self._hold_if_paused():
            return None
        if not self.tracker.state.reported:
            self.killer.forget_other_work()
        if slowdown := self.tracker.take_slowdown():
            self._reporter.report_slowdown(self._checker.capture_slowed(slowdown))
            return None
        if silence := self.tracker.take_doubted_silence():
            return self._report_doubted(silence)
        return self._tick_declared() if self.tracker.declared else self._tick_undeclared(has_stepped)

    def _tick_declared(self) -> int | None:
        """Judge a job that declares its progress by its silence alone, even if a deadlock could be proven sooner."""
        state, since, now = self.tracker.state, self.tracker.since, time.monotonic()
        if now >= min(state.next_check(since), state.collective_check_at(since)):
            return self._check_all()
        self._checker.find_collective_timeout(now)
        return None

    def _tick_undeclared(self, has_stepped: bool) -> int | None:
        if isinstance(self.job, LocalJob) and not (self.tracker.state.reported or self._settings.declares_progress):
            blocked = self.job.capture_if_blocked(self._checker.options, has_stepped, self._settings.tick_s)
            if blocked and self.tracker.diagnose(blocked).verdict.proven:
                return self._check_deadlocked(blocked.snapshots[0].targets[0])
            # The step may be that of another program than the one that has stalled.
            if has_stepped and (pid := self.job.stalled_main_pid(self._settings.timeout_s)):
                return self._report_member(pid, needs_proof=False)
        now = time.monotonic()
        if not self._checker.is_due(now):
            return None
        if self._checker.needs_all_ranks(now, has_stepped) or not self._checker.one_rank_advances():
            return self._check_all()
        return None

    def _report_doubted(self, silence: Silence) -> int | None:
        """Report that declared progress is missing while the job goes on. A path may be wrong, or a log buffered."""
        history = replace(self.tracker.history("silence"), silence=silence)
        verdict = self._reporter.write(replace(self._checker.capture_all(), history=history))
        cause = (
            "while the job's step counter still changes"
            if silence.was_ever_seen
            else "on a heartbeat that was never seen"
        )
        return self._reporter.leave_running(verdict, f"does not act {cause}")

    def _check_deadlocked(self, pid: int) -> int | None:
        """Check the whole job. If it goes on without the deadlocked process, as a sweep does, report just that."""
        progress_at = self.tracker.state.progress_at
        status = self._check_all()
        goes_on = not self.tracker.state.reported and self.tracker.state.progress_at > progress_at
        return self._report_member(pid, needs_proof=True) if status is None and goes_on else status

    def _report_member(self, pid: int, needs_proof: bool) -> int | None:
        """Write a bundle if this process is hung, while the rest of the job goes on."""
        if pid in self._reported_members or not self.job.is_alive():
            return None
        history = History("member", member=pid)
        check = Diagnosis(replace(self._checker.capture_all(), history=history, timeout_s=self._settings.timeout_s))
        is_hung = decisions.is_a_deadlock(check.verdict) if needs_proof else check.verdict.state == "hung"
        if not is_hung:
            return None
        self._reported_members.add(pid)
        verdict = self._reporter.write(check.capture)
        return self._reporter.leave_running(verdict, "does not act while the rest of the job is still running")

    def _check_all(self) -> int | None:
        tracker, fresh = self.tracker, self._checker.capture_all()
        self._checker.mark_checked()
        if not self.job.is_alive() or self._hold_if_paused():
            return None
        if tracker.stall and has_new_ranks(tracker.stall, fresh):
            self._reporter.report_death()
            tracker.forget_steps()
            tracker.hold()
            tracker.mark_progress()
        if tracker.read_progress():
            tracker.learn(tracker.diagnose(fresh, of_all_ranks=True))
            return self._warn_if_ranks_wait(fresh)
        now = time.monotonic()
        check = tracker.diagnose(joined(tracker.stall, fresh), of_all_ranks=True)
        advances = check.verdict.state in decisions.ADVANCING
        if tracker.learn(check) and advances:
            tracker.note_verdict(check.verdict)
            return self._warn_if_ranks_wait(fresh)
        if silence := tracker.silence(now):
            check = Diagnosis(replace(check.capture, silence=silence))
        elif tracker.declared:
            tracker.stall = None if advances else check.capture
            return self._reporter.warn_if_due(check.capture, in_loop=False)
        return self._judge(tracker.with_history_if_due(check, now), fresh, now)

    def _warn_if_ranks_wait(self, fresh: Capture) -> int | None:
        """The job has stepped, but that may be the step of one rank, for which the others wait."""
        if not self.tracker.state.some_ranks_wait(time.monotonic()):
            return None
        return self._reporter.warn_if_due(fresh, in_loop=False)

    def _judge(self, check: Diagnosis, fresh: Capture, now: float) -> int | None:
        tracker, steps, before = self.tracker, self.tracker.steps, self.tracker.state
        in_loop = bool(tracker.declared) or (steps.is_in_loop and not check.idles_by_design(steps.source))
        at_a_terminal, outlook = culprit_reads_a_terminal(check), check.outlook
        timer_s = outlook.due_s if outlook and outlook.is_timer else None
        tracker.state, action = before.on_verdict(now, check.verdict, at_a_terminal, in_loop, timer_s)
        if tracker.state.progress_at == before.progress_at:
            tracker.stall = check.capture
        else:
            # The job has moved between two captures. If it is stalled in the fresh one, a new stall may begin there.
            tracker.stall = fresh if tracker.stall and diagnose(fresh).state in decisions.STALLED else None
            tracker.post_mortem.mark_healthy()
        tracker.note_verdict(check.verdict)
        if action == "recovered":
            tracker.say_recovered()
        elif action != "none":
            return self._act(action, check)
        if tracker.state.reported:
            return None if self._reporter.is_before_timeout() else self._reporter.once_status
        return self._reporter.warn_if_due(check.capture, in_loop)

    def _act(self, action: decisions.Action, check: Diagnosis) -> int | None:
        verdict = check.verdict
        if action != "kill":
            verdict = self._reporter.write(check.capture, before_a_kill=action == "report and kill")
            if action == "report" or verdict.bundle is None:
                return self._reporter.leave_running(verdict)
        if self._settings.once:
            self._reporter.once_status = EXIT_CODES[verdict.state]
        return self._kill_if_still_hung(check.capture)

    def _kill_if_still_hung(self, stall: Capture) -> int | None:
        """Check once more before the kill, since writing the bundle and running --exec take time."""
        once_status = self._reporter.once_status
        fresh = self._checker.capture_all() if self.job.is_alive() else None
        self._checker.mark_checked()
        has_moved = self.tracker.read_progress() or not self.tracker.state.reported or self._hold_if_paused()
        last = if_still_hung(stall, fresh) if fresh and not has_moved and self.job.is_alive() else None
        if fresh is None or last is None:
            if self.job.is_alive():
                say(f"{self.job.name} is left running, because the last check no longer shows the hang")
            return once_status
        other_work = self.killer.other_work(stall, fresh)
        if other_work != "none":
            return once_status if other_work == "advances" else None
        if self.killer.end(last):
            return KILLED_STATUS
        self.start_over(self.job)
        return once_status
