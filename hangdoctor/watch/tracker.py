"""What is known of one watched job: its steps, its declared progress, and the looks at its present stall."""

import time
from collections.abc import Sequence

from msgspec.structs import replace

from hangdoctor.api.diagnosis import Diagnosis
from hangdoctor.model import Capture, Cause, History, Silence, Snapshot, State, Trigger, Verdict
from hangdoctor.watch.actions.response import say
from hangdoctor.watch.jobs.heartbeats import DeclaredProgress, ProgressSign
from hangdoctor.watch.jobs.post_mortem import PostMortem
from hangdoctor.watch.jobs.steps import Stepped, Steps
from hangdoctor.watch.jobs.watched_job import Job
from hangdoctor.watch.policy import decisions, status
from hangdoctor.watch.policy.rhythm import Rhythm
from hangdoctor.watch.policy.settings import Settings
from hangdoctor.watch.policy.step_trail import StepTrail

# A limit that has grown by this factor is logged again.
_NOTABLE_GROWTH = 2.0


class Tracker:
    def __init__(self, job: Job, settings: Settings, signs: Sequence[ProgressSign]) -> None:
        self._job, self._settings = job, settings
        now = time.monotonic()
        self.state = decisions.WatchState(now, now)
        self.since = now
        """The end of the last look, or the last sign of progress."""
        self.stall: Capture | None = None
        """All that was seen since the last progress."""
        self.declared, self.steps = DeclaredProgress(signs), Steps()
        self._declared_at, self._has_doubted = now, False
        self._trail = StepTrail()
        paths, owner = job.output_files()
        self.post_mortem = PostMortem([*paths, *filter(None, [settings.log])], owner)
        self._shown: tuple[State, Cause | None] = ("unknown", None)
        self._bundles, self._logged_limit_s, self._calls_since_warning = 0, 0.0, 0

    def hold(self) -> None:
        self._declared_at = time.monotonic()
        self.state, self.stall = decisions.on_hold(self.state, self._declared_at), None

    def start_over(self, job: Job) -> None:
        """For a job that was ended and has been started again. It has its grace anew."""
        self._job = job
        self.since = self._declared_at = now = time.monotonic()
        self.state = decisions.WatchState(now, now)
        self.stall, self._has_doubted, self._shown = None, False, ("unknown", None)
        self.declared.forget()
        self.steps.restart()
        self.post_mortem.mark_healthy()

    def progressed(self, at: float | None = None) -> None:
        self.since, self.stall = at or time.monotonic(), None
        self.state, action = decisions.on_progress(self.state, self.since)
        self.post_mortem.mark_healthy()
        if self._shown[0] != "slow" and not self.state.warned:
            self._shown = "progressing", None
        if action == "recovered":
            say(f"{self._job.name} has recovered; watching on")

    def _may_be_the_timeout(self, stepped: Stepped) -> bool:
        """gloo counts a collective that has timed out as finished (torch 2.13), so it takes a second to be a step."""
        is_awaited = self.state.warned and self.state.expires_at is not None
        counts = is_awaited and stepped.source is not None and stepped.source.kind == "collectives"
        self._calls_since_warning = self._calls_since_warning + stepped.steps if counts else 0
        return self._calls_since_warning == 1

    def _take(self, stepped: Stepped | None) -> bool:
        if stepped is None or self._may_be_the_timeout(stepped):
            self.state = decisions.on_no_step(self.state, time.monotonic())
            return False
        self._calls_since_warning = 0
        self.state = decisions.on_step(self.state, now := time.monotonic(), stepped.steps, stepped.is_new)
        # Collectives may be a heartbeat's, and a server may stall in mid-answer. Those give only the rhythm.
        is_progress = stepped.source is None or stepped.source.kind == "counter"
        if is_progress:
            self.progressed(now)
        return is_progress

    def _take_own(self, stepped: Stepped | None) -> bool:
        """Return whether the job's own step is progress. Where progress is declared, it only puts a kill off."""
        if stepped and stepped.source:
            self._trail.add(stepped.source, self.steps.value, time.time())
        if not self.declared:
            return self._take(stepped)
        if stepped:
            if self.state.reported:
                say(f"{self._job.name} has recovered; watching on")
            self.since, self.stall = time.monotonic(), None
            self.state = decisions.on_own_step(self.state, self.since)
        return self._take(None)

    def has_stepped(self) -> bool:
        """Since this was last asked."""
        was_declared = bool(self.declared)
        count = self.declared.new_steps()
        if count and not was_declared:
            # What was learned until now is the rhythm of the job's own step.
            self.state = self.state._replace(has_declared=True, rhythm=Rhythm())
        has_progressed = self._take_own(self.steps.read())
        if not count:
            return has_progressed
        self._declared_at, self._has_doubted = time.monotonic(), False
        return self._take(Stepped(None, count))

    def study(self, capture: Capture) -> Diagnosis:
        """For any capture, however partial."""
        look = Diagnosis(replace(capture, rules=self._settings.rules, timeout_s=self._settings.timeout_s))
        self.post_mortem.note(self._job.outline or capture)
        self.post_mortem.note(look.capture)
        self.state = decisions.on_collectives(self.state, time.monotonic(), *look.collective_timeouts)
        return look

    def learn(self, look: Diagnosis) -> bool:
        """Whether the look shows a step. What one rank counts while the others wait for it is none."""
        is_held_up = decisions.ranks_are_held_up(self._settings, self.state, time.monotonic())
        return self._take_own(self.steps.learn(look, adopts=not (is_held_up and self.steps.source)))

    def silence(self, now: float) -> Silence | None:
        """Return the silence that shows a hang: a sign that was seen has stopped, and so has the job's own step."""
        is_silent = self.declared and now >= decisions.report_at(self._settings, self.state)
        return Silence(self.declared.what, now - self.state.progress_at) if is_silent else None

    def _unseen_sign(self) -> Silence | None:
        what = self.declared.awaited
        return Silence(what, time.monotonic() - self._declared_at, was_ever_seen=False) if what else None

    def take_doubted_silence(self) -> Silence | None:
        """Return, once, a silence that has outlasted the timeout while the job itself was seen to go on."""
        state, due_at = self.state, self._declared_at + decisions.timeout_s(self._settings, self.state)
        if self.declared and state.own_step_at >= due_at:
            silence: Silence | None = Silence(self.declared.what, time.monotonic() - self._declared_at)
        elif state.progress_at >= max(due_at, state.began + self._settings.grace_s):
            silence = self._unseen_sign()
        else:
            return None
        has_doubted, self._has_doubted = self._has_doubted, silence is not None
        return None if has_doubted else silence

    def history(self, trigger: Trigger) -> History:
        rhythm, steps = self.state.rhythm, self.steps
        step = steps.source if steps.is_there else None
        stepped_at = self.state.own_step_at if self.declared else rhythm.last_at
        since = stepped_at if step and stepped_at else self.state.progress_at
        longest_s = rhythm.longest_pause_s if decisions.learned_limit_s(self._settings, self.state) else None
        work = None if self.declared else steps.work
        stood_s = round(time.monotonic() - since, 1)
        return History(trigger, stood_s, work, step, steps.value, longest_s, self._unseen_sign())

    def with_checkpoint_steps(self, capture: Capture) -> Capture:
        """Return the capture, with the step that the job was at when each of its checkpoints was written."""

        def dated(snapshot: Snapshot) -> Snapshot:
            if snapshot.checkpoint is None:
                return snapshot
            step = self._trail.step_at(self.steps.source, time.time() - snapshot.checkpoint.age_s)
            return replace(snapshot, checkpoint=replace(snapshot.checkpoint, step=step))

        return replace(capture, snapshots=tuple(map(dated, capture.snapshots)))

    def show(self, verdict: Verdict) -> None:
        """A stall that may still be a pause leaves the state as it was."""
        self._bundles += bool(verdict.bundle)
        is_healthy = verdict.state not in ("hung", "unknown") and not self.state.warned
        if verdict.bundle or self.state.reported or is_healthy:
            self._shown = verdict.state, verdict.cause

    def status(self) -> status.Status:
        state = self.state
        limit_s = decisions.learned_limit_s(self._settings, state) or self._settings.timeout_s
        moved_at = min(state.progress_at, state.rhythm.last_at or state.progress_at) if state.warned else None
        step = self.declared.step if self.declared else self.steps.value
        return status.Status(*self._shown, step, moved_at or state.progress_at, limit_s, self._bundles)

    def log_what_is_learned(self) -> None:
        limit_s = decisions.learned_limit_s(self._settings, self.state)
        if limit_s and limit_s >= _NOTABLE_GROWTH * self._logged_limit_s and (self.declared or self.steps.source):
            self._logged_limit_s = limit_s
            source = None if self.declared else self.steps.source
            say(f"learned that {self._job.name} {status.learned(source, self.state.rhythm)}")
