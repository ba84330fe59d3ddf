"""What the samples showed of a job that is called hung: of the threads in its chain, and of what moved beside them."""

from collections import defaultdict

from hangdoctor.analysis import progress
from hangdoctor.analysis.job import ThreadNode
from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.phrases import counted, duration, listed
from hangdoctor.report.wording.names import label
from hangdoctor.report.wording.sentences import say

_MOST_BYSTANDERS = 2


def _of_running(thread: ThreadNode) -> str:
    if shown := say(thread.progress.shown_by):
        return f"ran, {'but' if thread.motion in ('repeating', 'spinning') else 'and'} {shown}"
    alike = sum(wait.mechanism == thread.mechanism for wait in thread.waits)
    if not alike or thread.mechanism == "running":
        return "ran"
    return f"waited in {'every sample' if alike == len(thread.waits) else counted(alike, 'sample')}"


def samples_showed(analysis: Analysis) -> str:
    job, ends = analysis.job, dict.fromkeys(analysis.chain.threads[:1] + analysis.chain.threads[-1:])
    alike: dict[str, list[str]] = defaultdict(list)
    for thread in ends:
        is_still = thread.has("halted") or progress.has_not_run(thread)
        alike["did not run" if is_still else _of_running(thread)].append(label(thread))
    facts = [f"{' and '.join(names)} {what}" for what, names in alike.items()]
    waiting = (rank.proc for group in analysis.chain.recorded_groups for rank in group.waiting if rank.proc)
    counts = [{sample.completed_collectives for sample in proc.record.samples} for proc in waiting]
    if counts and all(len(each) == 1 and None not in each for each in counts):
        facts.append("no collective completed")
    moving = [
        label(thread)
        for proc in job.members
        for thread in proc.python_threads
        if thread.motion in ("advancing", "ticking") and thread not in analysis.chain.threads
    ]
    if moving:
        facts.append(f"{listed(moving, _MOST_BYSTANDERS)} moved, outside this chain")
    if lines := sum(log.new_lines or 0 for host in job.hosts for log in host.snapshot.logs):
        facts.append(f"its logs got {counted(lines, 'new line')}")
    return f"{counted(job.samples, 'sample')} in {duration(job.window_s or 0)}" + (
        f": {'; '.join(facts)}" if facts else ""
    )
