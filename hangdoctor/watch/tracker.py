"""What is known of one watched job: its steps, its declared progress, and the checks at its present stall."""

import time
from collections.abc import Sequence

from msgspec.structs import replace

from hangdoctor.api.diagnosis import Diagnosis
from hangdoctor.api.watched_job import Job
from hangdoctor.model import Capture, Cause, History, Silence, Snapshot, State, Trigger, Verdict
from hangdoctor.model.history import Slowdown
from hangdoctor.watch.actions.response import say
from hangdoctor.watch.jobs.heartbeats import DeclaredProgress, ProgressSign
from hangdoctor.watch.jobs.paces import Paces
from hangdoctor.watch.jobs.post_mortem import PostMortem
from hangdoctor.watch.jobs.steps import Stepped, Steps, StepTrail
from hangdoctor.watch.policy import decisions
from hangdoctor.watch.policy.finished_calls import FinishedCalls
from hangdoctor.watch.policy.pace import Event
from hangdoctor.watch.policy.rhythm import Rhythm
from hangdoctor.watch.policy.settings import Settings

# A limit that has grown by this factor is logged again.
_NOTABLE_GROWTH = 2.0


class Tracker:
    def __init__(self, job: Job, settings: Settings, signs: Sequence[ProgressSign]) -> None:
        self.job, self.settings = job, settings
        now = time.monotonic()
        self.state = decisions.WatchState(settings, now, now)
        self.since = now
        """The end of the last check, or the last sign of progress."""
        self.stall: Capture | None = None
        """All that was seen since the last progress."""
        self.declared, self.steps = DeclaredProgress(signs), Steps()
        self._declared_at, self._has_doubted = now, False
        self._trail, self._calls = StepTrail(), FinishedCalls()
        self._paces, self._has_slowed = Paces(), False
        paths, owner = job.output_files()
        self.post_mortem = PostMortem([*paths, *filter(None, [settings.log])], owner)
        self._shown: tuple[State, Cause | None] = ("unknown", None)
        self._bundles, self._logged_limit_s, self._calls_since_warning = 0, 0.0, 0

    def say_recovered(self) -> None:
        say(f"{self.job.name} has recovered, and is still being watched")

    def hold(self) -> None:
        """Restart the timeout, after the job or the watchdog was paused."""
        self._declared_at = time.monotonic()
        self.state, self.stall = self.state.on_hold(self._declared_at), None
        self._paces.hold()

    def forget_steps(self) -> None:
        """Forget the counters and their paces, once the processes that had them are gone."""
        self.steps.restart()
        self._paces, self._has_slowed = Paces(), False

    def start_over(self, job: Job) -> None:
        """Forget the run that was ended. The new run gets the grace period too."""
        self.job = job
        self.since = self._declared_at = now = time.monotonic()
        self.state = decisions.WatchState(self.settings, now, now)
        self.stall, self._has_doubted, self._shown = None, False, ("unknown", None)
        self.declared.forget()
        self.forget_steps()
        self.post_mortem.mark_healthy()

    def mark_progress(self, now: float | None = None) -> None:
        self.since, self.stall = now or time.monotonic(), None
        self.state, action = self.state.on_progress(self.since)
        self.post_mortem.mark_healthy()
        if self._shown[0] != "slow" and not self.state.warned:
            self._shown = "progressing", None
        if action == "recovered":
            self.say_recovered()

    def _note_pace(self, event: Event | None) -> None:
        if event is None:
            return
        self._has_slowed = event == "fallen"
        if event == "recovered":
            say(f"{self.job.name} is back at its usual speed")
        elif event == "accepted":
            say(f"{self.job.name} has been slow for an hour; this now counts as its usual speed")
        if not self._has_slowed and self._shown[0] == "slow":
            self._shown = "progressing", None

    def take_slowdown(self) -> Slowdown | None:
        """Return, once, a pace that has fallen and stayed there."""
        has_slowed, self._has_slowed = self._has_slowed, False
        return self._paces.main.slowdown if has_slowed and self._paces.main else None

    def _may_be_the_timeout(self, stepped: Stepped) -> bool:
        """Return whether this is the first collective since a warning: gloo counts a timeout as one (torch 2.13)."""
        is_awaited = self.state.warned and self.state.expires_at is not None
        counts = is_awaited and stepped.source is not None and stepped.source.kind == "collectives"
        self._calls_since_warning = self._calls_since_warning + stepped.steps if counts else 0
        return self._calls_since_warning == 1

    def _note_step(self, stepped: Stepped | None) -> bool:
        """Add a reading to the rhythm, and return whether it is progress."""
        if stepped is None or self._may_be_the_timeout(stepped):
            self.state = self.state.on_no_step(time.monotonic())
            return False
        self._calls_since_warning = 0
        now = time.monotonic()
        self.state = self.state.on_step(now, stepped.steps, stepped.is_new)
        # Collectives may be a heartbeat's, and a server may stall in mid-answer. Both give only the rhythm.
        is_progress = stepped.source is None or stepped.source.kind == "counter"
        if is_progress:
            self.mark_progress(now)
        return is_progress

    def _note_own_step(self, stepped: Stepped | None) -> bool:
        """Return whether the job's own step is progress. Where progress is declared, a step only delays a kill."""
        if stepped and stepped.source:
            self._trail.add(stepped.source, self.steps.value, time.time())
            self._note_pace(self._paces.add_step(stepped.source, self.steps.value, time.monotonic()))
        if not self.declared:
            return self._note_step(stepped)
        if stepped:
            if self.state.reported:
                self.say_recovered()
            self.since, self.stall = time.monotonic(), None
            self.state = self.state.on_own_step(self.since)
        return self._note_step(None)

    def _count_calls_if_due(self) -> None:
        state, now = self.state, time.monotonic()
        is_due = state.collective_timeout_s is not None and now >= self._calls.counted_at + state.recount_s()
        if is_due or state.some_ranks_wait(now):
            have_stopped = self._calls.have_stopped(self.steps.count_collectives(), now, awaits_timeout=state.warned)
            self.state = state.on_count_of_calls(now, have_stopped)

    def read_progress(self) -> bool:
        """Read the step and the declared signs, and return whether they show progress since the last reading."""
        self._count_calls_if_due()
        was_declared = bool(self.declared)
        count = self.declared.new_steps()
        if count and not was_declared:
            # What was learned until now is the rhythm of the job's own step.
            self.state = self.state._replace(has_declared=True, rhythm=Rhythm())
        has_progressed = self._note_own_step(self.steps.read())
        if not count:
            return has_progressed
        self._declared_at, self._has_doubted = time.monotonic(), False
        self._note_pace(self._paces.add_declared(count, self._declared_at))
        return self._note_step(Stepped(None, count))

    def diagnose(self, capture: Capture, of_all_ranks: bool = False) -> Diagnosis:
        """Return the diagnosis of a capture, and note its files and its collectives' timeouts."""
        check = Diagnosis(replace(capture, rules=self.settings.rules, timeout_s=self.settings.timeout_s))
        self.post_mortem.note(self.job.outline or capture)
        self.post_mortem.note(check.capture)
        self.state = self.state._replace(errors_are_unread=self.post_mortem.errors_are_unread)
        timeout_s, left_s = check.collective_timeouts
        if of_all_ranks or left_s is not None:
            self.state = self.state.on_collectives(time.monotonic(), timeout_s, left_s)
        elif timeout_s:
            # A rank that was not read may still wait in a collective.
            self.state = self.state._replace(collective_timeout_s=timeout_s)
        return check

    def learn(self, check: Diagnosis) -> bool:
        """Return whether the check shows a step. What one rank counts while the others wait for it is no step."""
        is_held_up = self.state.ranks_are_held_up(time.monotonic())
        return self._note_own_step(self.steps.learn(check, adopts=not (is_held_up and self.steps.source)))

    def silence(self, now: float) -> Silence | None:
        """Return the silence that shows a hang: a sign that was seen has stopped, and so has the job's own step."""
        is_silent = self.declared and now >= self.state.report_at()
        return Silence(self.declared.what, now - self.state.progress_at) if is_silent else None

    def _unseen_sign(self) -> Silence | None:
        what = self.declared.awaited
        return Silence(what, time.monotonic() - self._declared_at, was_ever_seen=False) if what else None

    def take_doubted_silence(self) -> Silence | None:
        """Return, once, a silence that has outlasted the timeout while the job itself was seen to go on."""
        state, due_at = self.state, self._declared_at + self.state.timeout_s()
        silence: Silence | None
        if self.declared and state.own_step_at >= due_at:
            silence = Silence(self.declared.what, time.monotonic() - self._declared_at)
        elif state.progress_at >= max(due_at, state.began + self.settings.grace_s):
            silence = self._unseen_sign()
        else:
            return None
        was_taken, self._has_doubted = self._has_doubted, silence is not None
        return None if was_taken else silence

    def history(self, trigger: Trigger) -> History:
        rhythm, steps = self.state.rhythm, self.steps
        step = steps.source if steps.is_in_loop else None
        stepped_at = self.state.own_step_at if self.declared else rhythm.last_at
        since = stepped_at if step and stepped_at else self.state.progress_at
        longest_s = rhythm.longest_pause_s if self.state.learned_limit_s() else None
        work = None if self.declared else steps.work
        unchanged_s = round(time.monotonic() - since, 1)
        return History(trigger, unchanged_s, work, step, steps.value, longest_s, self._unseen_sign())

    def with_history_if_due(self, check: Diagnosis, now: float) -> Diagnosis:
        """Return the check, diagnosed anew with the job's history if its stall is old enough for a bundle."""
        if check.verdict.state in decisions.STALLED:
            stalled, _ = self.state.on_verdict(now, check.verdict)
            if now >= stalled.report_at():
                return Diagnosis(replace(check.capture, history=self.history("timeout")))
        return check

    def with_checkpoint_steps(self, capture: Capture) -> Capture:
        """Return the capture, with the step that the job was at when each of its checkpoints was written."""

        def dated(snapshot: Snapshot) -> Snapshot:
            if snapshot.checkpoint is None:
                return snapshot
            step = self._trail.step_at(self.steps.source, time.time() - snapshot.checkpoint.age_s)
            return replace(snapshot, checkpoint=replace(snapshot.checkpoint, step=step))

        return replace(capture, snapshots=tuple(map(dated, capture.snapshots)))

    def note_verdict(self, verdict: Verdict) -> None:
        """Update what the metrics show. A stall that may still be a pause changes nothing."""
        self._bundles += bool(verdict.bundle)
        is_healthy = verdict.state not in decisions.STALLED and not self.state.warned
        if verdict.bundle or self.state.reported or is_healthy:
            self._shown = verdict.state, verdict.cause

    def status(self) -> decisions.Status:
        state = self.state
        limit_s = state.learned_limit_s() or self.settings.timeout_s
        moved_at = state.progress_at
        if state.warned and state.rhythm.last_at:
            moved_at = min(moved_at, state.rhythm.last_at)
        step = self.declared.step if self.declared else self.steps.value
        status = decisions.Status(*self._shown, step, moved_at, limit_s, self._bundles)
        return status.with_pace(self._paces.main)

    def log_what_is_learned(self) -> None:
        limit_s = self.state.learned_limit_s()
        has_a_step = self.declared or self.steps.source
        if limit_s and has_a_step and limit_s >= _NOTABLE_GROWTH * self._logged_limit_s:
            self._logged_limit_s = limit_s
            source = None if self.declared else self.steps.source
            say(f"learned that {self.job.name} {self.state.rhythm.in_words(source)}")
