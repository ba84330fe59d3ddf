"""Runs the stages of the analysis in order. Each returns its result, and only this module attaches it to the nodes.

`recognise`, `topology`, `records` and `progress` describe the job. Then `chain` follows the waits that `resolve` finds,
`findings` adds what logs and hardware show, `certificate` decides the state, and `verdict` the other keys.
"""

from dataclasses import dataclass, replace

from hangdoctor.analysis import certificate, findings, lateness, progress, records, slowness, variables, verdict
from hangdoctor.analysis.certificate import Claim, Judgement
from hangdoctor.analysis.chain import Chain, follow_waits
from hangdoctor.analysis.findings import Finding
from hangdoctor.analysis.findings.logs.job_end import has_ended
from hangdoctor.analysis.job import Job, few_of_each_kind, gpu_load
from hangdoctor.analysis.needs import Ranking
from hangdoctor.analysis.recognise import awaits, waits
from hangdoctor.analysis.topology import entries, ranks, requests, separate_jobs
from hangdoctor.analysis.watchdog import history
from hangdoctor.model import Capture


@dataclass(frozen=True)
class Analysis:
    """Every stage's result. The verdict, --all and --explain are all worded from one of these."""

    job: Job
    chain: Chain
    findings: list[Finding]
    deciding: Finding | None
    """The finding that explains more than the chain's end does."""
    judgement: Judgement
    conclusion: verdict.Conclusion
    others: tuple["Analysis", ...] = ()
    """The analysis of each part of the capture that is hung by itself, and has nothing to do with the chain."""
    late: lateness.LateRanks | None = None
    comparison: variables.Comparison = variables.Comparison()  # noqa: RUF009 (immutable)

    @property
    def has_ended(self) -> bool:
        return self.judgement.has_ended or has_ended(self.job)


def survey(capture: Capture) -> Job:
    """Return the job with the results of the stages that describe it, before any wait is followed."""
    job = Job(capture)
    for host in job.hosts:
        for proc, gpu in gpu_load.held_gpus(host).items():
            proc.held_gpu = proc.gpu = gpu
    for proc, described in waits.recognise(job).items():
        proc.threads, proc.roles = list(described.threads), described.roles
        for thread, recognised in described.threads.items():
            thread.recognised = recognised
    for proc, tasks in awaits.recognise(job).items():
        proc.tasks = list(tasks)
        for task, recognised in tasks.items():
            task.recognised = recognised
    job.groups, rank_of = ranks.arrange(job)
    group_of = {proc: group for group in job.groups for proc in group.members}
    for proc in job.members:
        proc.rank, proc.group = rank_of[proc], group_of.get(proc)
        proc.gpu = ranks.gpu_of(proc)
    job.recorded_groups, job.recorded = records.arrange(job)
    for thread, judged in progress.judge_progress(job).items():
        thread.progress = judged
    for proc in job.procs:
        proc.typical_tasks = few_of_each_kind(proc.task_at.values()) if proc.tasks else []
    job.entries = dict.fromkeys(map(requests.task_behind, history.singled_out(job) or entries.find_entries(job)))
    job.requests = requests.find_requests(job)
    return job


def _analyse(capture: Capture) -> Analysis:
    job = survey(history.without_stale_samples(capture))
    chain, evidence = follow_waits(job), findings.collect(job)
    chain = history.overdue(job, chain) or chain
    deciding = verdict.deciding_finding(job, chain, evidence)
    # The checker is told only where the chain runs, and neither its cause nor its ranking.
    claim = Claim(
        [node for node, _ in chain.path],
        names_a_fault=bool(deciding) or chain.end.cause not in (None, "gpu_context"),
        has_a_guess=bool(deciding) or not chain.is_observed,
    )
    judgement = certificate.judge(job, claim, evidence, deciding)
    slow, late = slowness.explain(job, chain, judgement)
    if slow:
        chain, deciding, judgement = slow, None, Judgement("slow")
    conclusion = verdict.conclude(job, chain, evidence, deciding, judgement)
    return Analysis(job, chain, evidence, deciding, judgement, conclusion, late=late)


def _other_hangs(whole: Analysis) -> tuple[Analysis, ...]:
    job, threads = whole.job, whole.chain.threads
    parts = separate_jobs.separate_parts(job)
    if len(parts) < 2 or not threads:
        return ()
    rest = (tuple(host.snapshot for host in part) for part in parts if threads[-1].proc.host not in part)
    # A watchdog has waited out its timeout, but its history is of the chain's own hosts.
    timeout_s = 0 if job.capture.history else job.capture.timeout_s
    captures = (Capture(job.capture.format, part, rules=job.capture.rules, timeout_s=timeout_s) for part in rest)
    hangs = (analysis for analysis in map(_analyse, captures) if analysis.conclusion.state == "hung")
    # Beside a job at work, a pod that only sleeps or waits is more likely its sidecar than a hang.
    weakest = Ranking.STUCK if whole.chain.end.ranking in (Ranking.MOVING, Ranking.IDLE) else Ranking.WAITING
    return tuple(hang for hang in hangs if hang.chain.end.ranking <= weakest)


def analyse(capture: Capture) -> Analysis:
    whole = _analyse(capture)
    return replace(whole, others=_other_hangs(whole), comparison=variables.compare(whole.job, whole.conclusion))
