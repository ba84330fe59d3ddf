"""The evidence that goes with a verdict: facts apart from guesses."""

from collections.abc import Iterator

from hangdoctor.analysis.findings.logs.job_end import has_ended
from hangdoctor.analysis.impact import held_up
from hangdoctor.analysis.job import Group, Job
from hangdoctor.analysis.parties.ranks import unseen_ranks
from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.analysis.resolve.ranks.collectives import why_unrecorded
from hangdoctor.analysis.verdict import Conclusion
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.ranks import job_variables
from hangdoctor.model import Evidence
from hangdoctor.phrases import duration, numbered
from hangdoctor.report.parts.past import from_history
from hangdoctor.report.parts.seen import samples_showed
from hangdoctor.report.wording.hardware import is_on_cpus
from hangdoctor.report.wording.sentences import say

_MOST_FINDINGS = 3
_MOST_GUESSES = 4
# A shorter timeout is most likely one round of a poll.
_LEAST_TIMEOUT_S = 5
_SLOWDOWNS = 0x8 | 0x20 | 0x40 | 0x80


def _watching(analysis: Analysis, verdict: Conclusion) -> Iterator[Evidence]:
    job = analysis.job
    if silence := job.capture.silence:
        yield Evidence("seen", f"{silence.what} for {duration(silence.seconds)}")
    elif verdict.stalled_s and job.window_s:
        yield Evidence("seen", samples_showed(analysis))
    elif job.samples > 1 and not job.watched and verdict.state != "progressing":
        yield Evidence("seen", f"it stands in the same place in {job.samples} dumps")
    elif job.samples == 1 and verdict.state == "unknown" and verdict.cause != "gpu_context" and not has_ended(job):
        yield Evidence("note", "one sample cannot show a hang, so the job may also be healthy")


def _mixed_bundles(job: Job) -> Iterator[Evidence]:
    starts = [host.snapshot.started_at for host in job.hosts if host.snapshot.started_at]
    if starts and max(starts) - min(starts) > thresholds.LONG_STALL_S:
        yield Evidence(
            "note", f"these captures were made {duration(max(starts) - min(starts))} apart, and may not show one moment"
        )
    names = job_variables()
    by_host = [[proc for proc in host.procs if proc.group] for host in job.hosts]
    jobs = {tuple(procs[0].variables.get(name) for name in names) for procs in by_host if procs}
    hosts = [host.snapshot.host for host in job.hosts if host.snapshot.live]
    if len(jobs) > 1 or len(set(hosts)) < len(hosts):
        yield Evidence(
            "note", "these captures may be of different jobs: their job ids or ports differ, or a host appears twice"
        )


def _may_use_a_gpu(job: Job) -> bool:
    unread = not job.watched or any(proc.coverage.gaps for proc in job.members if not job.groups)
    return not is_on_cpus(job) and (unread or any(proc.uses_cuda for proc in job.members))


def _by_stacks_alone(analysis: Analysis) -> Iterator[Evidence]:
    root = analysis.chain.root
    if isinstance(root, Group) and analysis.job.watched and analysis.chain.end.cause == "rank_mismatch":
        yield Evidence("note", f"the calls were compared by their stacks alone: {say(why_unrecorded(root))}")


def _gpu_notes(job: Job, verdict: Conclusion) -> Iterator[Evidence]:
    gpus = {id(proc.gpu): proc.gpu for proc in job.members if proc.gpu}.values()
    if slowed := [gpu.index for gpu in gpus if any((each.clock_events or 0) & _SLOWDOWNS for each in gpu.samples)]:
        yield Evidence("note", f"{numbered('GPU', slowed)}: clocks are held down by heat or the power supply")
    absent = next((driver.absent for host in job.hosts if (driver := host.snapshot.driver) and driver.absent), None)
    if absent and verdict.state not in ("progressing", "idle") and _may_use_a_gpu(job):
        yield Evidence("note", f"no GPU readings: {absent}")


def _of_the_stall(analysis: Analysis, verdict: Conclusion) -> Iterator[Evidence]:
    chain, end = analysis.chain, analysis.chain.end
    for blocked in filter(None, map(held_up.blocked_loop, chain.threads)):
        yield Evidence("seen", say(blocked))
    guesses = (
        *(edge.inferred for _, edge in chain.path if edge),
        *(thread.wait.inferred for thread in chain.threads),
        None if analysis.deciding else end.inferred,
    )
    for text in list(dict.fromkeys(map(say, filter(None, guesses))))[:_MOST_GUESSES]:
        yield Evidence("inferred", text)
    if not chain.threads or verdict.state == "slow" or end.cause == "sleeping" or chain.ends_in_records:
        return
    call = chain.threads[-1].wait.sample.call
    is_said = any(objection.due_s and objection.about for objection in analysis.judgement.objections)
    if call and call.expires_s and call.expires_s > _LEAST_TIMEOUT_S and not is_said:
        yield Evidence("note", f"that wait times out in {duration(call.expires_s)}")


def _other_findings(analysis: Analysis, verdict: Conclusion) -> Iterator[Evidence]:
    quoted = analysis.deciding.fact.values.get("excerpt") if analysis.deciding else None
    others = [
        each
        for each in analysis.findings
        if each is not analysis.deciding
        and (each.observed or verdict.state != "progressing")
        and not (quoted and each.fact.values.get("excerpt") == quoted)
    ]
    for finding in others[:_MOST_FINDINGS]:
        yield Evidence("seen" if finding.observed or finding.rule else "inferred", say(finding.fact))


def evidence(analysis: Analysis, verdict: Conclusion) -> Iterator[Evidence]:
    job, end = analysis.job, analysis.chain.end
    yield from _watching(analysis, verdict)
    yield from from_history(job)
    if analysis.deciding and analysis.chain.path:
        yield Evidence("seen", say(end.reason))
    if end.seen:
        yield Evidence("seen", say(end.seen))
    if verdict.state not in ("progressing", "idle"):
        yield from _of_the_stall(analysis, verdict)
    yield from _other_findings(analysis, verdict)
    for group in job.groups:
        if (missing := unseen_ranks(group)) and verdict.cause not in ("rank_exited", "rendezvous"):
            yield Evidence("note", f"not seen: {numbered('rank', missing)} of {group.size or 'this job'}")
    yield from _by_stacks_alone(analysis)
    yield from _mixed_bundles(job)
    yield from _gpu_notes(job, verdict)
