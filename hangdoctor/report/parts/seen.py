"""What the samples showed of a job that is called hung: of the threads in its chain, and of what moved beside them."""

from collections import defaultdict
from collections.abc import Iterator

from hangdoctor.analysis import progress
from hangdoctor.analysis.chain import Chain
from hangdoctor.analysis.job import Job, ThreadNode
from hangdoctor.phrases import counted, duration, listed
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
    labels_by_deed: dict[str, list[str]] = defaultdict(list)
    for thread in dict.fromkeys(chain.threads[:1] + chain.threads[-1:]):
        labels_by_deed[_what_it_did(thread)].append(label(thread))
    for deed, labels in labels_by_deed.items():
        yield f"{' and '.join(labels)} {deed}"
    if _no_collective_completed(chain):
        yield "no collective completed"
    threads = (thread for proc in job.members for thread in proc.python_threads)
    if moving := [thread for thread in threads if thread.motion in _MOVING and thread not in chain.threads]:
        yield f"{listed(map(label, moving), _MOST_BYSTANDERS)} moved, outside this chain"
    if lines := sum(log.new_lines or 0 for host in job.hosts for log in host.snapshot.logs):
        yield f"its logs got {counted(lines, 'new line')}"


def samples_showed(job: Job, chain: Chain) -> str:
    window = f"{counted(job.samples, 'sample')} in {duration(job.window_s or 0)}"
    observations = "; ".join(_observations(job, chain))
    return f"{window}: {observations}" if observations else window
