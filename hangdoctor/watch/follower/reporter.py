"""Reports a watched job's stalls, and keeps the exit status that `--once` gives."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from hangdoctor.api.diagnosis import diagnose
from hangdoctor.model import EXIT_CODES, Capture, History, Verdict
from hangdoctor.watch.actions.response import Responder, say
from hangdoctor.watch.policy.deaths import Death
from hangdoctor.watch.spawning import Phase
from hangdoctor.watch.tracker import Tracker


class Reporter:
    def __init__(self, tracker: Tracker, responder: Responder, on_phase: Callable[[Phase], None]) -> None:
        self._tracker, self._responder, self._on_phase = tracker, responder, on_phase
        self.once_status: int | None = None
        """Under `--once`, the exit status after the first bundle. The watch may go on until `--kill` has acted."""

    def is_before_timeout(self) -> bool:
        return time.monotonic() < self._tracker.state.due_at()

    def _write_and(self, tell: Callable[[Verdict, str], None], capture: Capture, awaits_retry: bool = True) -> Verdict:
        tracker, job = self._tracker, self._tracker.job
        self._on_phase(Phase.REPORTING)
        try:
            verdict = self._responder.report(job.with_variables(capture) if job.is_alive() else capture)
            tracker.note_verdict(verdict)
            self._responder.show(job.name, tracker.status())
            tell(verdict, job.name)
            if awaits_retry:
                self._responder.await_retries()
        finally:
            self._on_phase(Phase.WATCHING)
        return verdict

    def write(self, capture: Capture, before_a_kill: bool = False) -> Verdict:
        """Write the bundle, tell the webhook and `--exec`, and return the verdict. No kill waits for a busy webhook."""
        tracker, job = self._tracker, self._tracker.job
        verdict = self._write_and(self._responder.tell, capture, awaits_retry=not before_a_kill)
        if verdict.bundle is None and job.is_alive():
            say(f"{job.name} is left running, because its bundle could not be saved; the next check tries again")
            tracker.state = tracker.state._replace(reported=None, warned=False, expires_at=None)
        return verdict

    def report_slowdown(self, capture: Capture) -> None:
        """Write the bundle and tell the webhook, unless the job has hung or ended meanwhile.

        `--exec` and `--once` are for stalls, and the command may well end the job.
        """
        if diagnose(capture).slowdown:
            self._write_and(self._responder.post, capture)

    def leave_running(self, verdict: Verdict, why_no_kill: str = "does not act on this verdict") -> int | None:
        """Return the exit status if the watch ends with this verdict, and say why `--kill` does not act on it."""
        tracker, settings = self._tracker, self._tracker.settings
        may_yet_kill = settings.kill and tracker.state.reported and self.is_before_timeout()
        if settings.kill and verdict.bundle:
            why = "waits for the full timeout" if may_yet_kill else why_no_kill
            say(f"{tracker.job.name} is left running: --kill {why}")
        if verdict.bundle and settings.once:
            self.once_status = EXIT_CODES[verdict.state]
        return None if may_yet_kill else self.once_status

    def warn_if_due(self, capture: Capture, in_loop: bool) -> int | None:
        """Write a bundle if the step is overdue while something else moves, or a collective is about to time out."""
        tracker, state, now = self._tracker, self._tracker.state, time.monotonic()
        is_overdue = in_loop and state.stalled_at is None and now >= state.step_overdue_at()
        if not is_overdue and now < state.last_chance_at():
            return None
        capture = replace(capture, history=tracker.history("step" if is_overdue else "collective"))
        tracker.state = state.on_warning(diagnose(capture))
        return self.leave_running(self.write(capture))

    def report_death(self, has_failed: bool | None = None, exit_status: int | None = None) -> Verdict | None:
        """Write a bundle if a hang has ended the job, or has ended ranks that their launcher then restarted."""
        tracker, state, stall = self._tracker, self._tracker.state, self._tracker.stall
        if state.reported or state.warned:
            return None
        stalled_s, was_stalled = round(time.monotonic() - (state.stalled_at or state.progress_at), 1), False
        if stall:
            verdict, in_loop = diagnose(replace(stall, timeout_s=0)), bool(tracker.declared) or tracker.steps.is_in_loop
            was_stalled = Death(verdict, stalled_s, has_failed, in_loop, state.errors_are_unread).deserves_a_bundle()
        history = History("ended", stalled_s if stall else None, exit_status=exit_status)
        capture = tracker.post_mortem.capture(stall, history, was_stalled)
        return self.write(capture) if capture else None
