"""The evidence about a job's past: a watchdog's earlier checks, and the last checkpoint."""

from collections.abc import Iterator

from hangdoctor.analysis.job import Job
from hangdoctor.analysis.watchdog.history import stalled_worker, step_name
from hangdoctor.model import Evidence, LastCheckpoint
from hangdoctor.phrases import counted, duration
from hangdoctor.report.wording.names import label
from hangdoctor.report.wording.sentences import say


def from_history(job: Job) -> Iterator[Evidence]:
    if (history := job.capture.history) is None:
        return
    if history.trigger == "ended":
        rest = "only its logs and dumps show why" if history.stood_s is None else "this is its last look"
        yield Evidence("note", f"the job has ended, and {rest}")
    if history.trigger == "member":
        yield Evidence("note", f"this is about pid {history.member} alone; the rest of the job goes on")
    if history.trigger != "timeout" or history.stood_s is None:
        return
    if history.silence:
        yield Evidence("note", f"{history.silence.what}, so this verdict does not rest on it")
    elif job.capture.silence and not history.step:
        yield Evidence("note", "no step counter of the job's own was found to confirm that silence")
    if history.step:
        yield Evidence("seen", f"{say(step_name(history))} has not changed for {duration(history.stood_s)}")
    elif worker := stalled_worker(job):
        yield Evidence("seen", f"{label(worker)} did the job's work until {duration(history.stood_s)} ago")
    if history.longest_pause_s is not None:
        yield Evidence("seen", f"its longest pause until then was {duration(history.longest_pause_s)}")


def of_checkpoint(checkpoint: LastCheckpoint | None) -> Iterator[Evidence]:
    if checkpoint is None:
        return
    since = duration(checkpoint.age_s)
    if checkpoint.steps_since is not None:
        since += f" and about {counted(checkpoint.steps_since, 'step')}"
    yield Evidence("note", f"the last checkpoint that was found is from {since} ago: {checkpoint.path}")
