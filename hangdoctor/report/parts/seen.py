"""What was seen of a job over time: in the samples, in a watchdog's earlier checks, and in its last checkpoint."""

from collections.abc import Iterator

from hangdoctor.analysis import progress
from hangdoctor.analysis.chain import Chain
from hangdoctor.analysis.impact.unsaved_work import doubtful_checkpoint
from hangdoctor.analysis.job import Job, ThreadNode
from hangdoctor.analysis.watchdog.history import stalled_worker, step_name
from hangdoctor.model import Evidence, LastCheckpoint
from hangdoctor.phrases import counted, duration, ending, grouped, joined, listed
from hangdoctor.report.wording.names import label
from hangdoctor.report.wording.sentences import say

_MOST_BYSTANDERS = 2
_MOVING = ("advancing", "ticking")


def _what_it_did(thread: ThreadNode) -> str:
    if thread.has("halted") or progress.has_not_run(thread):
        return "did not run"
    if shown := say(thread.progress.shown_by):
        return f"ran, {'but' if thread.motion in ('repeating', 'spinning') else 'and'} {shown}"
    alike = sum(wait.mechanism == thread.mechanism for wait in thread.waits)
    if not alike or thread.mechanism == "running":
        return "ran"
    return f"waited in {'every sample' if alike == len(thread.waits) else counted(alike, 'sample')}"


def _no_collective_completed(chain: Chain) -> bool:
    waiting = (rank.proc for group in chain.recorded_groups for rank in group.waiting if rank.proc)
    counts_by_rank = [{sample.completed_collectives for sample in proc.record.samples} for proc in waiting]
    return bool(counts_by_rank) and all(len(counts) == 1 and None not in counts for counts in counts_by_rank)


def _observations(job: Job, chain: Chain) -> Iterator[str]:
    ends = dict.fromkeys(chain.threads[:1] + chain.threads[-1:])
    for deed, alike in grouped((_what_it_did(end), end) for end in ends).items():
        yield f"{' and '.join(map(label, alike))} {deed}"
    if _no_collective_completed(chain):
        yield "no collective completed"
    threads = (thread for proc in job.members for thread in proc.python_threads)
    if moving := [thread for thread in threads if thread.motion in _MOVING and thread not in chain.threads]:
        yield f"{listed(map(label, moving), _MOST_BYSTANDERS)} showed activity, outside this chain"
    if lines := sum(log.new_lines or 0 for host in job.hosts for log in host.snapshot.logs):
        yield f"the job's logs got {counted(lines, 'new line')}"


def samples_showed(job: Job, chain: Chain) -> str:
    window = f"{counted(job.samples, 'sample')} in {duration(job.window_s or 0)}"
    return joined(": ", window, "; ".join(_observations(job, chain)))


def from_history(job: Job) -> Iterator[Evidence]:
    if (history := job.capture.history) is None:
        return
    if history.trigger == "ended":
        rest = (
            "only its logs and dumps show why"
            if history.stood_s is None
            else "this is the last capture taken before it did"
        )
        yield Evidence("note", f"the job has ended, and {rest}")
    if history.exit_status is not None:
        yield Evidence("seen", f"the job {ending(history.exit_status)}")
    if history.trigger == "member":
        yield Evidence("note", f"this is about pid {history.member} alone; the rest of the job is still running")
    if history.trigger != "timeout" or history.stood_s is None:
        return
    if history.silence:
        yield Evidence("note", f"{history.silence.what}, so this verdict is not based on it")
    elif job.capture.silence and not history.step:
        yield Evidence("note", "no step counter of the job's own was found to confirm that silence")
    if history.step:
        yield Evidence("seen", f"{say(step_name(history))} has not changed for {duration(history.stood_s)}")
    elif worker := stalled_worker(job):
        yield Evidence("seen", f"{label(worker)} did the job's work until {duration(history.stood_s)} ago")
    if history.longest_pause_s is not None:
        yield Evidence("seen", f"the job's longest pause until then was {duration(history.longest_pause_s)}")


def of_doubtful_checkpoint(job: Job) -> Iterator[Evidence]:
    if checkpoint := doubtful_checkpoint(job):
        found = f"a checkpoint from {duration(checkpoint.age_s)} ago is in the job's folders"
        yield Evidence("note", f"{found}, but another run may have written it: {checkpoint.path}")


def of_checkpoint(checkpoint: LastCheckpoint | None) -> Iterator[Evidence]:
    if checkpoint is None:
        return
    since = duration(checkpoint.age_s)
    if checkpoint.steps_since is not None:
        since += f" and about {counted(checkpoint.steps_since, 'step')}"
    yield Evidence("note", f"the last checkpoint that was found is from {since} ago: {checkpoint.path}")
