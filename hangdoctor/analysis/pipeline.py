"""Runs the steps of the analysis in order. Each returns its result, and only this module attaches it."""

from dataclasses import dataclass, replace

from hangdoctor.analysis import certificate, findings, progress, records, topology, verdict
from hangdoctor.analysis.certificate import Claim, Judgement
from hangdoctor.analysis.chain import Chain, find_bottleneck, follow_waits
from hangdoctor.analysis.findings import Finding
from hangdoctor.analysis.findings.logs.job_end import has_ended
from hangdoctor.analysis.job import Job, gpu_load
from hangdoctor.analysis.needs import Ranking
from hangdoctor.analysis.recognise import awaits, waits
from hangdoctor.analysis.topology import separate_jobs
from hangdoctor.analysis.watchdog import history
from hangdoctor.model import Capture


@dataclass(frozen=True)
class Analysis:
    """Every step's result. The verdict, --all and --explain are all worded from one of these."""

    job: Job
    chain: Chain
    findings: list[Finding]
    deciding: Finding | None
    """The finding that explains more than the chain's end does."""
    judgement: Judgement
    conclusion: verdict.Conclusion
    others: tuple["Analysis", ...] = ()
    """Of each part of the capture that is hung by itself, and has nothing to do with the chain."""

    @property
    def has_ended(self) -> bool:
        return self.judgement.has_ended or has_ended(self.job)


def survey(capture: Capture) -> Job:
    """The steps that describe the job, before any wait is followed."""
    job = Job(capture)
    for host in job.hosts:
        for proc, gpu in gpu_load.held_gpus(host).items():
            proc.held_gpu = gpu
    for proc, found in waits.recognise(job).items():
        proc.threads, proc.roles = list(found.threads), found.roles
        for thread, recognised in found.threads.items():
            thread.recognised = recognised
    for proc, tasks in awaits.recognise(job).items():
        proc.tasks = list(tasks)
        for task, recognised in tasks.items():
            task.recognised = recognised
    job.groups, placements = topology.arrange(job)
    for proc, placement in placements.items():
        proc.placement = placement
    job.recorded_groups, recorded = records.arrange(job)
    for proc, rank in recorded.items():
        proc.recorded = rank
    for thread, judged in progress.judge_progress(job).items():
        thread.progress = judged
    job.entries = dict.fromkeys(map(topology.task_behind, history.singled_out(job) or topology.find_entries(job)))
    job.requests = topology.find_requests(job)
    return job


def _claim(chain: Chain, deciding: Finding | None) -> Claim:
    """Return all that the checker is told of the chain: where it runs, and neither its cause nor its ranking."""
    cause = deciding.cause if deciding else chain.end.cause
    return Claim(
        [node for node, _ in chain.path],
        names_a_fault=bool(deciding) or cause not in (None, "gpu_context"),
        has_a_guess=bool(deciding) or not chain.is_observed,
    )


def _analyse(capture: Capture) -> Analysis:
    job = survey(history.without_a_stale_look(capture))
    chain, found = follow_waits(job), findings.collect(job)
    chain = history.overdue(job, chain) or chain
    deciding = verdict.deciding_finding(job, chain, found)
    judgement = certificate.judge(job, _claim(chain, deciding), found, deciding)
    if judgement.state == "progressing" and job.watched and (slow := find_bottleneck(job, chain.end)):
        chain, judgement = slow, Judgement("slow")
    return Analysis(job, chain, found, deciding, judgement, verdict.conclude(job, chain, found, deciding, judgement))


def _other_hangs(whole: Analysis) -> tuple[Analysis, ...]:
    job, threads = whole.job, whole.chain.threads
    parts = separate_jobs.separate_parts(job)
    if len(parts) < 2 or not threads:
        return ()
    rest = (tuple(host.snapshot for host in part) for part in parts if threads[-1].proc.host not in part)
    # A watchdog has waited out its timeout, but its history is of the chain's own hosts.
    timeout_s = 0 if job.capture.history else job.capture.timeout_s
    parts_alone = (Capture(job.capture.format, part, rules=job.capture.rules, timeout_s=timeout_s) for part in rest)
    found = map(_analyse, parts_alone)
    # Beside a job at work, a pod that only sleeps or waits is more likely its sidecar than a hang.
    weakest = Ranking.STUCK if whole.chain.end.ranking in (Ranking.MOVING, Ranking.IDLE) else Ranking.WAITING
    return tuple(each for each in found if each.conclusion.state == "hung" and each.chain.end.ranking <= weakest)


def analyse(capture: Capture) -> Analysis:
    whole = _analyse(capture)
    return replace(whole, others=_other_hangs(whole))
