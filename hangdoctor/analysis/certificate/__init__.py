"""The checker: the only code that chooses a verdict's state, and says `hung` and `proven`.

`hung` needs a certificate of observed facts. What the capture does not show is an objection, and the state is then
`unknown`. So missing evidence can only take `hung` away, and a false `hung` is one wrong premise.
"""

from hangdoctor.analysis.certificate import age, health, owed, standstill
from hangdoctor.analysis.certificate.stall import Stall
from hangdoctor.analysis.certificate.terms import PREMISES, Certificate, Claim, Judgement, Objection, Premise
from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.findings import Finding
from hangdoctor.analysis.job import Job, Node, RecordedGroup, ThreadNode
from hangdoctor.analysis.parties import calls, serving
from hangdoctor.analysis.watchdog import history

__all__ = ["PREMISES", "Certificate", "Claim", "Judgement", "Objection", "judge"]


def _unknown(*objections: Objection | None, stalled_s: float | None = None) -> Judgement:
    return Judgement("unknown", None, tuple(filter(None, objections)), stalled_s)


def _of_text(claim: Claim, findings: list[Finding]) -> Judgement:
    """Judge pasted text, which shows a hang only by calls that differ, or by a stall that is its last word."""
    end = claim.path[-1] if claim.path else None
    seconds = max((finding.seconds or 0 for finding in findings), default=0) or None
    goes_on = any(finding.outlived for finding in findings)
    if isinstance(end, RecordedGroup) and calls.do_differ(end) and not goes_on:
        certificate = Certificate({"no way out": fact("premise.calls_differ", group=end)}, is_closed=True)
        return Judgement("hung", certificate, stalled_s=seconds)
    if stall := next((finding for finding in findings if finding.stalled), None):
        certificate = Certificate({"still": fact("premise.last_word", stall=stall.fact)})
        return Judgement("hung", certificate, stalled_s=seconds)
    return _unknown(Objection("still", fact("objection.text"), time_may_tell=False))


def _waiters(job: Job, claim: Claim) -> list[Node]:
    """Return the nodes that must be stuck: the whole chain, less a server's wait for its next request."""
    if isinstance(end := claim.path[-1], RecordedGroup) and calls.do_differ(end):
        return [end]
    first, *rest = claim.threads
    is_parked = first in job.entries and serving.is_parked(first) and not first.has("names_party")
    # That a server's peer is stuck does not show that the server is.
    is_inside = rest and rest[0].proc.record.in_job
    return [*rest] if is_parked and is_inside else [first, *rest]


def _of_waits(job: Job, claim: Claim) -> Judgement:
    if not claim.threads:
        return _unknown(Objection("read", fact("objection.no_process"), time_may_tell=False))
    if job.samples < 2 and job.window_s:
        # The ranks or the program began only at the end of the window, so watching on will tell.
        return _unknown(Objection("read", fact("objection.new", who=claim.threads[0])))
    if job.samples < 2:
        return _unknown(Objection("still", fact("objection.one_sample"), fact("next.no_window"), time_may_tell=False))
    by_wakers = _by_wakers(job, claim)
    if by_wakers.certificate or not standstill.applies(job, claim):
        return by_wakers
    of_whole_job = standstill.judge(job, claim)
    return of_whole_job if of_whole_job.certificate or _is_nearer(of_whole_job, by_wakers) else by_wakers


def _is_due(judgement: Judgement) -> bool:
    """Return whether all that stands against `hung` is settled by a known time."""
    return all(objection.due_s is not None for objection in judgement.objections)


def _is_nearer(of_whole_job: Judgement, by_wakers: Judgement) -> bool:
    """Return whether the whole job's objection says more: time settles only it, or it weighs the same motion better."""
    if _is_due(by_wakers):
        return False
    ours, theirs = of_whole_job.objections[0], by_wakers.objections[0]
    is_of_the_same_motion = ours.premise == theirs.premise == "still" and ours.about is theirs.about
    return _is_due(of_whole_job) or is_of_the_same_motion


def _by_wakers(job: Job, claim: Claim) -> Judgement:
    """Judge a chain by following all who could end each of its waits."""
    waiters = _waiters(job, claim)
    stall = Stall(job, claim, waiters)
    if objection := next(filter(None, map(stall.objection_to, waiters[::-1])), None):
        return _unknown(objection)
    return _of_stall(job, claim, stall, waiters)


def _of_stall(job: Job, claim: Claim, stall: Stall, waiters: list[Node]) -> Judgement:
    """Judge waiters that are all stuck, by the premises that remain."""
    first, witnesses = claim.threads[0], stall.witnesses(waiters)
    outside = next(filter(None, map(stall.outside_of, waiters[:1] + waiters[-1:])), None)
    age_s = age.stalled_s(job, stall, witnesses)
    is_closed = outside is None
    not_owed = owed.objection_to(job, claim, set(witnesses), is_closed)
    objections = (not_owed, age.unread_timer(witnesses, age_s), None if is_closed else age.too_young(job, age_s))
    threads = [node for node in witnesses if isinstance(node, ThreadNode)]
    shown: dict[Premise, Fact] = {
        "read": fact("premise.read", threads=threads or claim.threads),
        "still": fact("premise.still", samples=job.samples, window_s=job.window_s or 0),
        "no way out": fact("premise.open", outside=outside) if outside else fact("premise.closed"),
        "owed": fact("premise.owed_to_client" if first in job.requests else "premise.owed", who=first),
        "old enough": fact("premise.old", age_s=age_s) if outside else fact("premise.needs_no_age"),
    }
    if any(objections):
        return _unknown(*objections, stalled_s=None if not_owed else age_s)._replace(shown=shown)
    # That one request will never be answered proves nothing of its server.
    is_the_jobs_wait = first in job.entries and first not in job.requests
    is_observed = not claim.has_a_guess and all(map(stall.is_proven, waiters))
    is_proven = is_the_jobs_wait and is_closed and is_observed
    return Judgement("hung", Certificate(shown, is_closed, is_proven), stalled_s=age_s)


def _of_fault(job: Job, fault: Finding, of_waits: Judgement) -> Judgement:
    """Judge a job that does not advance, and whose GPU has failed or whose driver does not answer."""
    age_s, is_closed = of_waits.stalled_s or age.watched_s(job), fault.cause == "gpu_fault"
    if of_waits.certificate and not is_closed:
        return of_waits
    if not is_closed and (objection := age.too_young(job, age_s)):
        return _unknown(objection, stalled_s=age_s)
    return Judgement("hung", Certificate({"no way out": fault.fact}, is_closed), stalled_s=age_s)


def judge(job: Job, claim: Claim, findings: list[Finding], fault: Finding | None) -> Judgement:
    """Return the state, with its certificate or its objections. `fault` is the finding that names the cause."""
    if not job.capture.history and health.has_ended(job):
        return _unknown(Objection("owed", fact("objection.ended"), time_may_tell=False))._replace(has_ended=True)
    if job.capture.history and (doubt := history.doubted_silence(job.capture.history)):
        return _unknown(Objection("still", doubt, time_may_tell=False))
    if health.advances(job, claim):
        return Judgement("progressing")
    silence = job.capture.silence
    if not silence and not fault and health.idles(job, claim):
        return Judgement("idle")
    judgement = _of_waits(job, claim) if job.watched else _of_text(claim, findings)
    if silence and not judgement.certificate:
        certificate = Certificate({"still": fact("premise.silence", what=silence.what, age_s=silence.seconds)})
        return Judgement("hung", certificate, stalled_s=age.watched_s(job))
    is_seen_to_fail = fault is not None and fault.stalled and fault.observed
    was_watched = job.watched and job.samples > 1
    if fault and is_seen_to_fail and was_watched:
        return _of_fault(job, fault, judgement)
    return judgement
