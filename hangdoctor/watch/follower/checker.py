"""Takes a watched job's captures: when one is due, of how much of the job, and how it compares with those before."""

import dataclasses
import time

from msgspec.structs import replace

from hangdoctor.api import diagnosis
from hangdoctor.api.diagnosis import Diagnosis
from hangdoctor.api.merging import merge_captures
from hangdoctor.model import Capture
from hangdoctor.model.history import Slowdown
from hangdoctor.observe.recorder import Options
from hangdoctor.watch.policy import decisions
from hangdoctor.watch.tracker import Tracker

_WINDOW_S, _SLOWED_WINDOW_S = 1.0, 3.0
_SLOW_CHECK_S = 5.0
_FIRST_CHECK_S = 2.0
# Once the training step is read, routine checks have little left to find. A step that stops brings checks of its own.
_TIMEOUTS_ONCE_SETTLED = 3


class Checker:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker, self._settings = tracker, tracker.settings
        self.options = Options(min(_WINDOW_S, self._settings.timeout_s / 4), workers=1)
        self.start_over()

    def start_over(self) -> None:
        self._routine_check_at = time.monotonic() + min(_FIRST_CHECK_S, self._settings.timeout_s / 8)
        self._settled_check_at = self._routine_check_at

    def mark_checked(self) -> None:
        tracker = self._tracker
        tracker.since = now = time.monotonic()
        self._routine_check_at = tracker.state.next_routine_check(now, tracker.steps.is_in_loop, bool(tracker.declared))
        self._settled_check_at = now + _TIMEOUTS_ONCE_SETTLED * self._settings.timeout_s

    def is_due(self, now: float) -> bool:
        """Return whether it is time for a check, or a counter has begun to rise that may be the job's step."""
        tracker, stepped_at = self._tracker, self._tracker.state.rhythm.last_at
        routine_at = self._settled_check_at if tracker.steps.is_settled else self._routine_check_at
        if now >= min(tracker.state.next_check(tracker.since), routine_at):
            return True
        is_steady = stepped_at is not None and now < stepped_at + 2 * _WINDOW_S
        if is_steady or tracker.stall:
            return False
        return tracker.steps.has_a_new_counter(tracker.job.likely_workers())

    def needs_all_ranks(self, now: float, has_stepped: bool) -> bool:
        state = self._tracker.state
        # The rank that advances may be the one for which the others' collective is about to time out.
        if state.races_a_collective() and not has_stepped:
            return True
        if state.calls_stopped_at is not None and now >= state.collective_check_at(now):
            return True
        return self._tracker.stall is not None or now >= state.step_overdue_at()

    def one_rank_advances(self) -> bool:
        tracker = self._tracker
        capture = tracker.job.capture_one_rank(self.options)
        check = tracker.diagnose(capture) if capture else None
        if check is None or check.verdict.state not in decisions.ADVANCING:
            return False
        tracker.read_progress()
        tracker.learn(check)
        tracker.mark_progress()
        tracker.note_verdict(check.verdict)
        self.mark_checked()
        return True

    def find_collective_timeout(self, now: float) -> None:
        """Take a routine check if one is due and that timeout is unknown. It does not put the next full check off."""
        tracker, job, since = self._tracker, self._tracker.job, self._tracker.since
        if now >= self._routine_check_at and tracker.state.collective_timeout_s is None:
            tracker.learn(tracker.diagnose(job.capture_one_rank(self.options) or job.capture(self.options)))
            self.mark_checked()
            tracker.since = since

    def capture_all(self) -> Capture:
        settings, state, now = self._settings, self._tracker.state, time.monotonic()
        options = self.options
        if not state.reported:
            is_due = now >= min(state.report_at(), state.last_chance_at())
            # A learned limit is so short that it may pass during this check.
            if is_due or now + _SLOW_CHECK_S > state.unusual_at():
                options = dataclasses.replace(options, ask_nccl=settings.ask_nccl and is_due, workers=None)
        capture = replace(self._tracker.job.capture(options), rules=settings.rules)
        ended = time.monotonic()
        self._tracker.state = state.on_check_of_all(ended, ended - now)
        return self._tracker.with_checkpoint_steps(capture)

    def capture_slowed(self, slowdown: Slowdown) -> Capture:
        """Return a capture as long as `attach` takes, since a share of time needs more than a check's one second."""
        capture = self._tracker.job.capture(dataclasses.replace(self.options, window_s=_SLOWED_WINDOW_S, workers=None))
        return replace(
            capture, slowdown=slowdown, rules=self._settings.rules, timeout_s=self._tracker.state.timeout_s()
        )


def joined(stall: Capture | None, fresh: Capture) -> Capture:
    """Return all that was seen of the stall. A proof needs no more than the last check."""
    return fresh if diagnosis.is_proven(fresh) else merge_captures(stall, fresh)


def has_new_ranks(earlier: Capture, later: Capture) -> bool:
    known = {process.pid for snapshot in earlier.snapshots for process in snapshot.processes}
    return not set(diagnosis.main_pids(later)) <= known


def culprit_reads_a_terminal(check: Diagnosis) -> bool:
    processes = (process for snapshot in check.capture.snapshots for process in snapshot.processes)
    files = (file for process in processes if process.pid == check.verdict.culprit.pid for file in process.files)
    return any(file.kind == "terminal" and file.readable and file.fd not in (1, 2) for file in files)


def if_still_hung(before: Capture, fresh: Capture) -> Diagnosis | None:
    """Return the last check before a kill, or None unless it shows that the job is as hung as it was before."""
    if set(diagnosis.main_pids(fresh)) != set(diagnosis.main_pids(before)):
        return None
    capture = replace(joined(before, fresh), history=before.history, timeout_s=before.timeout_s)
    last = Diagnosis(capture)
    if before.silence:
        # A job that has left the wait in which it was stuck may not have come to its next sign yet.
        was_stuck = diagnosis.diagnose(replace(before, silence=None)).state == "hung"
        if was_stuck and last.verdict.state != "hung":
            return None
        last = Diagnosis(replace(capture, silence=before.silence))
    return last if decisions.may_kill(last.verdict, culprit_reads_a_terminal(last)) else None
