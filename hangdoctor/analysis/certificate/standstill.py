"""The premises for a chain that ends in a blocked member, where it is not known who could wake the waiters on the way.

Anybody in the job might, so nobody in it may be at work. A library's polls and heartbeats are no work: they would go on
for ever. The certificate is always open, since the waiters may be waiting for something else.
"""

from itertools import pairwise

from hangdoctor.analysis import progress
from hangdoctor.analysis.certificate import activity, age, needed, owed, stillness, timers
from hangdoctor.analysis.certificate.stall import Stall
from hangdoctor.analysis.certificate.terms import Certificate, Claim, Judgement, Objection, Premise
from hangdoctor.analysis.certificate.wakers import Anyone, wakers_of
from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import Job, Node, ProcessNode, ThreadNode, gpu_load
from hangdoctor.analysis.job.channels import far_ends
from hangdoctor.analysis.parties import blocked, efforts, holders, serving, standby
from hangdoctor.analysis.progress.changes import changes_of, users_code_changes
from hangdoctor.analysis.progress.loops import own_frames
from hangdoctor.analysis.progress.timeouts import always_times_out, is_rearmed
from hangdoctor.knowledge.calls import effect_of
from hangdoctor.knowledge.paths import is_library


def applies(job: Job, claim: Claim) -> bool:
    """Return whether the chain ends in or at a blocked member, whose result somebody may need."""
    first, end = claim.threads[0], claim.threads[-1]
    members = blocked.blocked_members(job) if end is claim.path[-1] else []
    if end not in members:
        # A wait that a killed child should have ended is the chain's last, and not the child.
        has_lost_a_child = any(member.proc.dead and member.proc.parent is end.proc for member in members)
        return has_lost_a_child and end.has("fed") and not (serving.is_parked(first) or standby.may_be_parked(end))
    if end is first and owed.may_have_no_work(end):
        return False
    return needed.is_shown(job, claim) and not needed.may_have_no_news(job, claim)


def _lacks_its_source(thread: ThreadNode) -> bool:
    """Return whether a thread pauses in code that was not read. Only that tells a poll from a daemon's loop."""
    place = thread.wait.place
    if place is None or thread.has("halted") or is_library(place.file or ""):
        return False
    return progress.pauses(thread) and thread.proc.host.source(place) is None


def _unread(job: Job, claim: Claim) -> Objection | None:
    for proc in job.members:
        if proc.dead or "helper" in proc.roles or proc.main.has("halted"):
            continue
        if objection := stillness.unread_process(proc):
            return objection
        if proc.coverage.lacks_calls or not proc.coverage.clock:
            return Objection("read", fact("objection.read_in_part", who=proc))
        if proc.uses_cuda and gpu_load.load(proc.gpu) not in ("idle", "waiting"):
            return Objection("read", fact("objection.gpu_unread", who=proc), fact("next.read_gpu"))
    stackless = filter(stillness.lacks_its_stack, efforts.threads_of(job))
    running = (thread for thread in stackless if not progress.has_not_run(thread))
    relevant = (thread for thread in (*claim.threads, *running) if not thread.has("halted"))
    if objection := next(filter(None, map(stillness.unread, relevant)), None):
        return objection
    if unknown := next(filter(_lacks_its_source, claim.threads), None):
        return Objection("read", fact("objection.source_unread", who=unknown), about=unknown, time_may_tell=False)
    return None


def _polls_in_vain(thread: ThreadNode, claim: Claim) -> bool:
    """Return whether a waiter only waits again at each timeout, or keeps asking for a process that cannot run."""
    end, loop = claim.threads[-1], progress.enclosing_loop(thread)
    if loop is None or thread not in claim.threads[:-1]:
        return False
    is_read = thread.motion not in ("unread", "busy") and bool(loop.states)
    if is_read and is_rearmed(thread) and not users_code_changes(thread, changes_of(thread, loop)):
        return True
    if not end.has("halted"):
        return False
    gets_nothing = not progress.pauses(thread) and not loop.is_endless and always_times_out(thread)
    return gets_nothing or end in holders.tested_parties(thread, loop)


def _is_a_helper(thread: ThreadNode, claim: Claim) -> bool:
    """Return whether a thread only logs or sends heartbeats, beside a first thread that needs a result."""
    first, end = claim.threads[0], claim.threads[-1]
    if thread in claim.threads:
        return False
    # A chain of one thread has no inferred link, so who could wake it is known. No thread of the user's is excused.
    if end is first and progress.runs_user_code(thread):
        return False
    if progress.only_logs(thread) or owed.is_only_a_helper(thread, first):
        return True
    awaits_a_result = end is not first and not (standby.may_be_parked(first) or serving.is_parked(first))
    return awaits_a_result and activity.is_periodic(thread) and not activity.does_work(thread)


def _is_a_paced_worker(thread: ThreadNode) -> bool:
    """Return whether a side thread advances between pauses. Nobody waits for a mere heartbeat."""
    is_paced = progress.pauses(thread) and progress.enclosing_loop(thread) is not None
    return is_paced and thread.motion == "advancing" and thread is not thread.proc.main


def _could_send_to(sender: ThreadNode, proc: ProcessNode) -> bool:
    """Return whether a process waits on a pipe or a socket whose other end a thread's process has."""
    files = (file for thread in proc.threads for wait in thread.waits for file in wait.files)
    return any(sender.proc in far_ends(proc, file) for file in files)


def _only_takes_notes(loop: progress.EnclosingLoop) -> bool:
    """Return whether all that a loop does besides its wait is to append to a list or a file. It computes nothing."""
    calls = (call for call in loop.source.calls if effect_of(call) == "unknown")
    return not loop.source.stores and all(call.endswith((".append", ".write")) for call in calls)


def _may_compute(thread: ThreadNode) -> bool:
    """Return whether a thread's loop wakes, and is not seen to leave its state alone or only to take notes."""
    if thread.motion not in ("advancing", "ticking", "unread") or "background" in thread.roles:
        return False
    if (loop := progress.enclosing_loop(thread)) is None:
        return bool(own_frames(thread.wait)) and thread.proc.host.source(thread.wait.place) is None
    keeps_its_state = bool(loop.states) and activity.keeps_its_state(thread)
    return not (keeps_its_state or _only_takes_notes(loop))


def _may_count(thread: ThreadNode, loop: progress.EnclosingLoop | None) -> bool:
    """Return whether a loop changes a number, or was not read well enough to tell."""
    if not any(wait.sample.frame_states for wait in thread.waits):
        return True
    return any(not (change.opaque or change.is_a_container) for change in changes_of(thread, loop))


def _works_between_timeouts(thread: ThreadNode, end: ThreadNode) -> bool:
    """Return whether a package's loop changes something at each timeout of a wait that may not be for the chain's end.

    A container that grows is only the history of its polls if what it polls for would come from the blocked member.
    A number that changes may count work, wherever the queue leads.
    """
    polls_a_queue = thread.mechanism in ("queue", "channel") and thread.wait.timed and not progress.pauses(thread)
    if not polls_a_queue or thread.proc is end.proc or not _may_compute(thread):
        return False
    loop = progress.enclosing_loop(thread)
    if loop and end in holders.tested_parties(thread, loop):
        return False
    return _may_count(thread, loop) or standby.is_a_sidecar(end) or not _could_send_to(end, thread.proc)


def _maybe_awaited(claim: Claim) -> list[ThreadNode]:
    """Return the chain's threads, and those that a join may be for where the chain does not go on to its thread."""
    leaps = (waiter for waiter, awaited in pairwise(claim.threads) if awaited.proc is not waiter.proc)
    joiners = (waiter for waiter in leaps if waiter.mechanism == "join")
    return [*claim.threads, *(thread for joiner in joiners for thread in joiner.proc.python_threads)]


def _at_work(job: Job, claim: Claim) -> Objection | None:
    for thread, effort in efforts.efforts(job).items():
        if effort == "work":
            return stillness.at_work(thread)
        if not (_is_a_helper(thread, claim) or _polls_in_vain(thread, claim)):
            reason = fact("objection.may_work", who=thread, shown=thread.progress.shown_by)
            return Objection("still", reason, about=thread)
    if worker := next(filter(_is_a_paced_worker, _maybe_awaited(claim)), None):
        return stillness.at_work(worker)
    for thread in efforts.threads_of(job):
        if _works_between_timeouts(thread, claim.threads[-1]):
            return stillness.at_work(thread)
    if worker := owed.worker_beside(claim):
        return Objection("owed", fact("objection.bystander", who=worker, shown=worker.progress.shown_by), about=worker)
    if any(activity.threads_come_and_go(thread.proc) for thread in claim.threads):
        return Objection("still", fact("objection.threads_come_and_go"))
    return None


def _is_outside(node: Node) -> bool:
    return isinstance(node, Anyone | ThreadNode) and not node.proc.record.in_job


def _served_from_outside(job: Job, claim: Claim) -> Objection | None:
    """Return an objection if a process outside the job that could end a wait of the chain is at work or unread."""
    if objection := wakers_of(job, claim.threads[-1]).objection:
        return objection
    parties = (party for thread in claim.threads for party in wakers_of(job, thread).parties)
    reached = Stall(job, claim, filter(_is_outside, parties)).wakers
    return next((wakers.objection for node, wakers in reached.items() if wakers.objection and _is_outside(node)), None)


def _may_be_in_a_step(thread: ThreadNode) -> bool:
    """Return whether a thread is in the user's code, or is a package's main thread that sleeps or awaits a reply."""
    is_a_python_main = thread is thread.proc.main and bool(thread.wait.stack)
    return progress.runs_user_code(thread) or (is_a_python_main and thread.mechanism in ("sleep", "socket"))


def _working_threads(job: Job, claim: Claim) -> list[ThreadNode]:
    """Return the threads whose timers and ages count: the chain's, and the others that may be in a slow step."""
    stepping = filter(_may_be_in_a_step, efforts.threads_of(job))
    others = (thread for thread in stepping if not _is_a_helper(thread, claim))
    return list(dict.fromkeys([*claim.threads, *others]))


def _was_served(job: Job, claim: Claim, threads: list[ThreadNode]) -> Objection | None:
    """Return an objection if a thread off the chain is in the same wait as before, but got an answer meanwhile."""
    still = (thread for thread in threads if thread.motion == "still" and thread not in claim.threads)
    return next(filter(None, (stillness.moves(job, thread, leads_on=False) for thread in still)), None)


def judge(job: Job, claim: Claim) -> Judgement:
    """Return `hung` if the whole job has stood still around its blocked member for as long as the timeout."""
    threads, left_s = _working_threads(job, claim), timers.waiters_left_s(job, claim)
    pending = (timers.pending(job, thread, left_s) for thread in threads if not thread.has("halted"))
    objection = _unread(job, claim) or _at_work(job, claim) or _was_served(job, claim, threads)
    if objection := objection or _served_from_outside(job, claim) or next(filter(None, pending), None):
        return Judgement("unknown", objections=(objection,))
    age_s = age.youngest_wait_s(job, threads)
    shown: dict[Premise, Fact] = {
        "read": fact("premise.read_all"),
        "still": fact("premise.standstill", who=claim.threads[-1]),
        "no way out": fact("premise.open", outside=fact("outside.unknown_link")),
        "owed": fact("premise.owed", who=claim.threads[0]),
        "old enough": fact("premise.old", age_s=age_s),
    }
    if objections := tuple(filter(None, (age.unread_timer([*claim.threads], age_s), age.too_young(job, age_s)))):
        return Judgement("unknown", None, objections, age_s, shown)
    return Judgement("hung", Certificate(shown), stalled_s=age_s)
