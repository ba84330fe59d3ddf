"""The evidence that goes with a verdict: facts apart from guesses."""

from collections.abc import Iterator

from hangdoctor.analysis.findings.logs.job_end import has_ended
from hangdoctor.analysis.impact import held_up
from hangdoctor.analysis.job import Group, Job
from hangdoctor.analysis.parties.ranks import unseen_ranks
from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.analysis.resolve.ranks.collectives import why_unrecorded
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.ranks import job_variables
from hangdoctor.model import Evidence
from hangdoctor.phrases import duration, numbered
from hangdoctor.report.parts.crashes import crash_evidence
from hangdoctor.report.parts.running_test import running_test
from hangdoctor.report.parts.seen import from_history, samples_showed
from hangdoctor.report.wording.hardware import is_on_cpus
from hangdoctor.report.wording.sentences import say

_MOST_FINDINGS = 3
_MOST_GUESSES = 4
# NVML's clock events for a hardware slowdown, heat (by software and by hardware) and the power brake.
_SLOWDOWNS = 0x8 | 0x20 | 0x40 | 0x80


def _watching(analysis: Analysis) -> Iterator[Evidence]:
    job, verdict = analysis.job, analysis.conclusion
    may_be_healthy = verdict.state == "unknown" and verdict.cause != "gpu_context"
    if silence := job.capture.silence:
        yield Evidence("seen", f"{silence.what} for {duration(silence.seconds)}")
    elif verdict.stalled_s and job.window_s:
        yield Evidence("seen", samples_showed(job, analysis.chain))
    elif job.samples > 1 and not job.watched and verdict.state != "progressing":
        yield Evidence("seen", f"the stack is in the same place in {job.samples} dumps")
    elif job.samples == 1 and may_be_healthy and not has_ended(job):
        yield Evidence("note", "one sample cannot show a hang, so the job may also be healthy")


def _mixed_bundles(job: Job) -> Iterator[Evidence]:
    starts = [host.snapshot.started_at for host in job.hosts if host.snapshot.started_at]
    apart_s = max(starts) - min(starts) if starts else 0
    if apart_s > thresholds.LONG_STALL_S:
        yield Evidence("note", f"these captures were made {duration(apart_s)} apart, and may not show one moment")
    ranks_by_host = [[proc for proc in host.procs if proc.group] for host in job.hosts]
    job_ids = {tuple(map(ranks[0].variables.get, job_variables())) for ranks in ranks_by_host if ranks}
    hosts = [host.snapshot.host for host in job.hosts if host.snapshot.live]
    if len(job_ids) > 1 or len(set(hosts)) < len(hosts):
        why = "their job ids or ports differ, or a host appears twice"
        yield Evidence("note", f"these captures may be of different jobs: {why}")


def _may_use_a_gpu(job: Job) -> bool:
    unread = not job.watched or (not job.groups and any(proc.coverage.gaps for proc in job.members))
    return not is_on_cpus(job) and (unread or any(proc.uses_cuda for proc in job.members))


def _gpu_notes(job: Job, is_healthy: bool) -> Iterator[Evidence]:
    gpus = {id(proc.gpu): proc.gpu for proc in job.members if proc.gpu}.values()
    if slowed := [gpu.index for gpu in gpus if any((sample.clock_events or 0) & _SLOWDOWNS for sample in gpu.samples)]:
        yield Evidence("note", f"{numbered('GPU', slowed)}: clocks are throttled by heat or the power supply")
    drivers = (host.snapshot.driver for host in job.hosts)
    why_absent = next((driver.absent for driver in drivers if driver and driver.absent), None)
    if why_absent and not is_healthy and _may_use_a_gpu(job):
        yield Evidence("note", f"no GPU readings: {why_absent}")


def _guesses(analysis: Analysis) -> Iterator[Evidence]:
    chain = analysis.chain
    guesses = (
        *(edge.inferred for edge in chain.edges),
        *(thread.wait.inferred for thread in chain.threads),
        None if analysis.deciding else chain.end.inferred,
    )
    for text in list(dict.fromkeys(map(say, filter(None, guesses))))[:_MOST_GUESSES]:
        yield Evidence("inferred", text)


def _coming_timeout(analysis: Analysis) -> Iterator[Evidence]:
    chain = analysis.chain
    if not chain.threads or chain.ends_in_records:
        return
    if analysis.conclusion.state == "slow" or chain.end.cause == "sleeping":
        return
    call = chain.threads[-1].wait.sample.call
    left_s = (call.expires_s if call else None) or 0
    is_in_summary = any(objection.due_s and objection.about for objection in analysis.judgement.objections)
    if left_s > thresholds.POLL_TIMEOUT_S and not is_in_summary:
        yield Evidence("note", f"that wait times out in {duration(left_s)}")


def _other_findings(analysis: Analysis) -> Iterator[Evidence]:
    findings = [finding for finding in analysis.findings if finding is not analysis.deciding]
    if analysis.conclusion.state == "progressing":
        findings = [finding for finding in findings if finding.observed]
    quoted = analysis.deciding.fact.values.get("excerpt") if analysis.deciding else None
    if quoted:
        findings = [finding for finding in findings if finding.fact.values.get("excerpt") != quoted]
    for finding in findings[:_MOST_FINDINGS]:
        was_seen = finding.observed or finding.was_read or finding.rule
        yield Evidence("seen" if was_seen else "inferred", say(finding.fact))


def evidence(analysis: Analysis) -> Iterator[Evidence]:
    job, chain, verdict = analysis.job, analysis.chain, analysis.conclusion
    is_healthy = verdict.state in ("progressing", "idle")
    yield from _watching(analysis)
    yield from from_history(job)
    if analysis.deciding and chain.path:
        yield Evidence("seen", say(chain.end.reason))
    if chain.end.seen:
        yield Evidence("seen", say(chain.end.seen))
    yield from crash_evidence(analysis)
    if not is_healthy:
        yield from running_test(analysis)
        for blocked in filter(None, map(held_up.blocked_loop, chain.threads)):
            yield Evidence("seen", say(blocked))
        yield from _guesses(analysis)
        yield from _coming_timeout(analysis)
    yield from _other_findings(analysis)
    for group in job.groups:
        missing = unseen_ranks(group)
        if missing and verdict.cause not in ("rank_exited", "rendezvous"):
            yield Evidence("note", f"not seen: {numbered('rank', missing)} of {group.size or 'this job'}")
    if isinstance(chain.root, Group) and job.watched and chain.end.cause == "rank_mismatch":
        yield Evidence("note", f"the calls were compared by their stacks alone: {say(why_unrecorded(chain.root))}")
    yield from _mixed_bundles(job)
    yield from _gpu_notes(job, is_healthy)
