"""A group whose records were read: its oldest pending collective leads to the members that keep it from ending."""

from dataclasses import replace

from hangdoctor.analysis import progress
from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import Job, Node, ThreadNode, gpu_load
from hangdoctor.analysis.job.missing_ranks import only_absentee
from hangdoctor.analysis.job.recorded import RecordedGroup, RecordedRank
from hangdoctor.analysis.needs import Edge, End, Need, Ranking
from hangdoctor.analysis.parties.ranks import communicating
from hangdoctor.analysis.resolve.ranks import collectives, mismatches, odd_call
from hangdoctor.analysis.resolve.registry import Moving
from hangdoctor.knowledge.names import POLLS_COLLECTIVE
from hangdoctor.model import Culprit


def _unchecked(group: RecordedGroup, why: Fact) -> End:
    reason = fact("end.pending", group=group, ranks=[each.rank for each in group.waiting], why=why)
    return End(Ranking.WAITING, "unknown", reason, blame=Culprit(), guess=True)


def _never_queued(group: RecordedGroup, late: list[RecordedRank]) -> End:
    """Of ranks about which nothing says what they do instead."""
    reason = fact("end.never_queued", group=group, ranks=[each.rank for each in late])
    if len(late) > max(1, group.size // 2):
        return End(Ranking.WAITING, "unknown", reason, blame=Culprit())
    return End(Ranking.STUCK, "unknown", reason, blame=late[0].culprit(), now=fact("now.see_rank", rank=late[0].rank))


def _lead(job: Job, group: RecordedGroup, rank: RecordedRank) -> Node | None:
    """What can say why a rank has not come."""
    if rank.pending and not (rank.proc and job.watched):
        return rank
    thread = communicating(rank.proc) or rank.proc.main if rank.proc else None
    # Only its memory can show that a wait for the GPU is for no collective.
    if thread and thread.has("cuda") and not (rank.pending or thread.may_be_working or group.source == "memory"):
        return thread if gpu_load.load_under(thread) == "working" else None
    return thread


def _late(job: Job, group: RecordedGroup) -> Need | None:
    """The members that have not made the call, or that are seen to be unable to."""
    unread = [each for each in group.unread if each.proc and not communicating(each.proc)]
    halted = [each for each in group.waiting if each.proc and each.proc.main.has("halted")]
    late = [*group.absent, *unread, *halted]
    procs = [each.proc for each in late if each.proc]
    # On a GPU a call may end on one rank long before the others reach it, so there an exit proves nothing.
    if end := collectives.left_or_idle(procs, is_certain=group.backend == "gloo" and group.source == "memory"):
        return Need(end)
    why = fact("inferred.from_counters") if group.source == "counters" else None
    leads = {each: _lead(job, group, each) for each in late}
    targets, bare = list(filter(None, leads.values())), [each for each, lead in leads.items() if lead is None]
    if bare and not any(isinstance(each, ThreadNode) for each in targets):
        return Need(_never_queued(group, bare))
    edges = tuple(Edge(each, inferred=why) for each in targets)
    return Need(_unchecked(group, fact("why.no_reason")), edges) if edges else None


def _is_overtaken(group: RecordedGroup) -> bool:
    """A link that breaks lets some ranks finish the call under way, but no later one."""
    through = [rank for rank, call in group.calls.items() if call.finished]
    later = (call for rank in through for call in rank.calls if call.finished and not call.point_to_point)
    newest = max((each.sequence for each in later if each.group == group.name), default=0)
    is_far = bool(group.past) or newest > (group.sequence or 0)
    return group.on_gpu and is_far and len(through) + len(group.past) >= len(group.waiting)


def _left_behind(job: Job, group: RecordedGroup) -> Need | None:
    """The few whose GPUs have not got as far as the others'."""
    if _is_overtaken(group):
        slow = group.waiting
        reason = fact("end.left_behind", group=group, ranks=[each.rank for each in slow])
        blame, now = slow[0].culprit(group.calls[slow[0]]), fact("now.see_gpu", rank=slow[0].rank)
        # Only NCCL's watchdog thread marks a call finished, so the rank may be stuck somewhere else altogether.
        elsewhere = [each.proc.main for each in slow if each.proc and job.watched and not communicating(each.proc)]
        return Need(End(Ranking.STUCK, "unknown", reason, blame=blame, now=now), tuple(map(Edge, elsewhere)))
    slow = [each for each in group.waiting if not group.calls[each].started]
    if 0 < len(slow) < len(group.waiting):
        reason = fact("end.not_started", group=group, ranks=[each.rank for each in slow])
        blame, why = slow[0].culprit(), fact("inferred.earlier_kernel")
        return Need(End(Ranking.STUCK, "gpu_kernel", reason, blame=blame, inferred=why))
    return None


def _all_came(job: Job, group: RecordedGroup) -> End:
    threads = [thread for each in (*group.waiting, *group.unread) if each.proc and (thread := communicating(each.proc))]
    world = next((each.world for each in group.waiting), None)
    if group.unseen and world and threads and (end := collectives.ranks_missing(job, world, group.unseen)):
        return end
    has_entries = all(each.has_entries for each in group.calls) and group.source != "ras"
    if (group.unread or not has_entries) and threads and not group.unseen and (end := mismatches.of_calls(threads)):
        return end
    if missing := [*group.unseen, *(each.rank for each in (*group.unread, *group.past))]:
        return _unchecked(group, fact("why.records_unseen", ranks=missing))
    if not group.has_members and (rank := only_absentee(job, [each.rank for each in group.calls])) is not None:
        end = _unchecked(group, fact("why.one_absent", rank=rank))
        return replace(end, blame=Culprit(rank=rank), inferred=fact("inferred.whole_paste"))
    if not group.has_members:
        return _unchecked(group, fact("why.members_unseen"))
    if not has_entries:
        return _unchecked(group, fact("why.only_counters"))
    has_begun = not group.on_gpu or all(group.calls[each].started for each in group.waiting)
    why = fact("inferred.calls_agree" if has_begun else "inferred.calls_agree_unstarted")
    reason = fact("end.transport", group=group, call=group.calls[group.waiting[0]])
    return End(Ranking.WAITING, "transport", reason, blame=Culprit(), inferred=why)


def resolve_group(group: RecordedGroup, job: Job, moving: Moving) -> Need:
    if end := odd_call.mismatch(group):
        return Need(end)
    if need := _late(job, group):
        return need
    # A GPU takes its work in order. Calls on separate streams need not wait, so any other reason comes first.
    queued = [each for each in group.waiting if group.on_gpu and group not in each.awaited]
    if queued and not (group.unseen and job.watched):
        edges = tuple(Edge(each, inferred=fact("inferred.stream_order")) for each in queued)
        return Need(_unchecked(group, fact("why.no_reason")), edges, any_of=True)
    threads = (each.proc.main for each in group.waiting if each.proc)
    if busy := next((each for each in threads if gpu_load.load_under(each) == "working"), None):
        return Need(End(Ranking.UNCLEAR, "gpu_kernel", fact("end.gpu_works", who=busy), blame=busy))
    return _left_behind(job, group) or Need(_all_came(job, group))


def _polls_a_call(thread: ThreadNode) -> bool:
    loop = progress.enclosing_loop(thread)
    return loop is not None and any(map(POLLS_COLLECTIVE.search, loop.source.tests))


def may_be_awaited(thread: ThreadNode, need: Need) -> tuple[Edge, ...]:
    """A poll, or a wait that leads nowhere, may be for an asynchronous call that the rank has pending."""
    rank = thread.proc.recorded
    if not (rank and rank.pending and rank.source != "log"):
        return ()
    if thread.has("communicates") or thread.motion == "advancing":
        return ()
    why = fact("inferred.may_await_collective", who=thread)
    if _polls_a_call(thread):
        return tuple(Edge(each, inferred=why) for each in rank.awaited)
    if need.edges or need.end.ranking != Ranking.WAITING or thread is not thread.proc.main:
        return ()
    return tuple(Edge(each, "likely" if need.end.cause == "unknown" else "possible", why) for each in rank.awaited)


def resolve_rank(rank: RecordedRank, job: Job, moving: Moving) -> Need:
    """Some members of a batch may be through already, so none of them alone holds it."""
    groups = rank.awaited
    return Need(_unchecked(groups[0], fact("why.no_reason")), tuple(map(Edge, groups)), any_of=len(groups) > 1)
