"""What to collect next. For a live job that is a wider or longer look; missing.py has it for pasted text."""

import math
import re
import shlex
from collections.abc import Iterator

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Group, Job
from hangdoctor.analysis.job.recorded import RecordedGroup
from hangdoctor.analysis.parties.ranks import unseen_ranks
from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.knowledge import thresholds
from hangdoctor.model import Advice
from hangdoctor.report.advice import missing
from hangdoctor.report.wording.hardware import is_on_cpus
from hangdoctor.report.wording.sentences import say


def _reach_the_rest(job: Job) -> str | None:
    for group in job.groups:
        if unseen_ranks(group) and len(job.hosts) == 1 and not job.capture.gaps:
            first = group.members[0]
            if number := first.variables.get("SLURM_JOB_ID"):
                return f"to see every rank: hangdoctor attach --slurm {shlex.quote(number)}"
            if "KUBERNETES_SERVICE_PORT" in first.variables:
                return "to see every rank, from where you run kubectl: hangdoctor attach --pods SELECTOR"
            script = next((word.rpartition("/")[2] for word in first.record.command if word.endswith(".py")), "")
            match = script if re.fullmatch(r"[\w.-]+", script) else "REGEX"
            return f"to see every rank: hangdoctor attach --hosts HOSTS --match {shlex.quote(match)}"
    return None


def _to_compare_calls(job: Job) -> str | None:
    records = [proc.flight_record for proc in job.members if proc.flight_record]
    if records and not any(each.entries for each in records):
        if any(group.backend == "nccl2" for each in records for group in each.process_groups):
            return None
        return (
            "to have the calls compared, start the job with `hangdoctor run`, or set TORCH_NCCL_TRACE_BUFFER_SIZE=2000"
        )
    if not records and not is_on_cpus(job) and not any(host.snapshot.ras for host in job.hosts):
        return "with NCCL, `hangdoctor attach PID --ask-nccl` shows each rank's last collective"
    return None


def _for_objections(analysis: Analysis) -> str | None:
    """Return what would meet the first objection that something can."""
    job, objections = analysis.job, analysis.judgement.objections
    if step := next((objection.next_step for objection in objections if objection.next_step), None):
        return say(step)
    if not any(objection.time_may_tell for objection in objections):
        return None
    if (job.window_s or 0) < min(job.capture.timeout_s, thresholds.LONG_STALL_S) / 2:
        return say(fact("next.no_window"))
    minutes = 5 * math.ceil(max(job.window_s or 0, 1) / 150)  # at least twice as long as this time
    return say(fact("next.longer_timeout", minutes=minutes))


def _another_look(analysis: Analysis) -> str | None:
    job, verdict = analysis.job, analysis.conclusion
    if verdict.state == "unknown" and any(each.proc.coverage.denied for each in analysis.chain.threads[-1:]):
        return None  # the gap has the remedy, and watching for longer would show no more
    if verdict.cause != "rank_exited" and (reach := _reach_the_rest(job)):
        return reach
    is_at_a_collective = isinstance(analysis.chain.root, Group | RecordedGroup)
    if is_at_a_collective and verdict.cause == "unknown" and (how := _to_compare_calls(job)):
        return how
    return None if job.capture.history else _for_objections(analysis)


def next_steps(analysis: Analysis) -> Iterator[Advice]:
    job, verdict = analysis.job, analysis.conclusion
    if analysis.judgement.has_ended or (job.capture.history and analysis.has_ended):
        texts = []  # all that there was has been saved
    elif not job.watched:
        texts = missing.from_a_paste(analysis)
    else:
        # The debugger stops the job, so it is not offered for what may be a pause.
        is_long = verdict.cause == "gpu_kernel" and (verdict.stalled_s or 0) > thresholds.LONG_STALL_S
        texts = [*filter(None, [_another_look(analysis)]), *([missing.the_kernel(analysis)] if is_long else [])]
    return (Advice("next", text) for text in texts)
