"""What to collect next. For a live job that is a wider or longer capture; missing.py advises on pasted text."""

import math
import re
import shlex
from collections.abc import Iterator

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Group, Job, RecordedGroup
from hangdoctor.analysis.job.communicators import communicators_of
from hangdoctor.analysis.parties.ranks import unseen_ranks
from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.knowledge import thresholds
from hangdoctor.model import Advice
from hangdoctor.report.advice import missing, recorder
from hangdoctor.report.advice.first_collective import path_checks
from hangdoctor.report.wording.hardware import is_on_cpus
from hangdoctor.report.wording.sentences import say


def _to_see_every_rank(job: Job) -> str | None:
    incomplete = next((group for group in job.groups if unseen_ranks(group)), None)
    if incomplete is None or len(job.hosts) != 1 or job.capture.gaps:
        return None
    first = incomplete.members[0]
    if job_id := first.variables.get("SLURM_JOB_ID"):
        return f"to see every rank: hangdoctor attach --slurm {shlex.quote(job_id)}"
    if "KUBERNETES_SERVICE_PORT" in first.variables:
        return "to see every rank, from where you run kubectl: hangdoctor attach --pods SELECTOR"
    script = next((word.rpartition("/")[2] for word in first.record.command if word.endswith(".py")), "")
    match = script if re.fullmatch(r"[\w.-]+", script) else "REGEX"
    return f"to see every rank: hangdoctor attach --hosts HOSTS --match {shlex.quote(match)}"


def _to_compare_calls(analysis: Analysis) -> str | None:
    job = analysis.job
    records = [proc.flight_record for proc in job.members if proc.flight_record]
    if records and not any(record.entries for record in records) and not recorder.cannot_see(analysis):
        if any(group.backend == "nccl2" for record in records for group in record.process_groups):
            return None
        return (
            "to compare the ranks' calls, start the job with `hangdoctor run`, or set TORCH_NCCL_TRACE_BUFFER_SIZE=2000"
        )
    has_nccls_counts = any(host.snapshot.ras for host in job.hosts) or any(map(communicators_of, job.members))
    if not records and not is_on_cpus(job) and not has_nccls_counts:
        return "with NCCL, run `hangdoctor attach PID --ask-nccl` to see each rank's last collective"
    return None


def _for_objections(analysis: Analysis) -> str | None:
    """Return the next step of the first objection that has one, or else how to watch for longer."""
    job, objections = analysis.job, analysis.judgement.objections
    if step := next((objection.next_step for objection in objections if objection.next_step), None):
        return say(step)
    if not any(objection.time_may_tell for objection in objections):
        return None
    if (job.window_s or 0) < min(job.capture.timeout_s, thresholds.LONG_STALL_S) / 2:
        return say(fact("next.no_window"))
    minutes = 5 * math.ceil(max(job.window_s or 0, 1) / 150)  # at least twice as long as this time
    return say(fact("next.longer_timeout", minutes=minutes))


def _next_capture(analysis: Analysis) -> str | None:
    job, verdict, threads = analysis.job, analysis.conclusion, analysis.chain.threads
    if verdict.state == "unknown" and threads and threads[-1].proc.coverage.denied:
        return None  # the gap has the remedy, and watching for longer would show no more
    advice = None if verdict.cause == "rank_exited" else _to_see_every_rank(job)
    if isinstance(analysis.chain.root, Group | RecordedGroup) and verdict.cause == "unknown":
        advice = advice or _to_compare_calls(analysis)
    return advice if job.capture.history else advice or _for_objections(analysis)


def next_steps(analysis: Analysis) -> Iterator[Advice]:
    job, verdict = analysis.job, analysis.conclusion
    if analysis.judgement.has_ended or (job.capture.history and analysis.has_ended):
        return  # all that there was has been saved
    if checks := path_checks(analysis):
        yield Advice("next", checks)
    if not job.watched:
        yield from (Advice("next", text) for text in missing.from_a_paste(analysis))
        return
    if text := _next_capture(analysis):
        yield Advice("next", text)
    # The debugger stops the job, so it is not offered for what may be a pause.
    if verdict.cause == "gpu_kernel" and (verdict.stalled_s or 0) > thresholds.LONG_STALL_S:
        yield Advice("next", missing.to_name_the_kernel(analysis))
