"""A group whose records were read: its oldest pending collective leads to the members that keep it from ending."""

from collections.abc import Iterable
from dataclasses import replace

from hangdoctor.analysis import progress
from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import Job, Node, ProcessNode, RecordedGroup, RecordedRank, ThreadNode, gpu_load
from hangdoctor.analysis.job.communicators import awaits_its_gpu, communicators_of, own_transfers
from hangdoctor.analysis.job.missing_ranks import only_missing_rank
from hangdoctor.analysis.needs import Edge, End, Need, Ranking
from hangdoctor.analysis.parties.ranks import communicating
from hangdoctor.analysis.resolve.base import leads_on
from hangdoctor.analysis.resolve.ranks import collectives, links, mismatches, odd_call
from hangdoctor.knowledge.names import POLLS_COLLECTIVE
from hangdoctor.model import Culprit


def _numbers(ranks: Iterable[RecordedRank]) -> list[int]:
    return [rank.rank for rank in ranks]


def _processes(group: RecordedGroup) -> list[ProcessNode]:
    return [rank.proc for rank in (*group.calls, *group.absent, *group.past, *group.unread) if rank.proc]


def _pending(group: RecordedGroup, why: Fact) -> End:
    """Return the end of a pending collective whose cause is not known."""
    reason = fact("end.pending", group=group, ranks=_numbers(group.waiting), why=why)
    seen = links.awaited_elsewhere(_processes(group))
    return End(Ranking.WAITING, "unknown", reason, blame=Culprit(), seen=seen, guess=True)


def _lead(job: Job, group: RecordedGroup, rank: RecordedRank) -> Node | None:
    """Return the node that can say why a rank has not come: its thread, or its own pending call."""
    if rank.pending and not (rank.proc and job.watched):
        return rank
    if rank.proc is None:
        return None
    thread = communicating(rank.proc) or rank.proc.main
    # Only the rank's memory can show that a wait for the GPU is for no collective.
    may_be_in_collective = thread.has("cuda") and not (rank.pending or group.source in ("memory", "communicators"))
    if may_be_in_collective and not thread.may_be_working and gpu_load.load_under(thread) != "working":
        return None
    return thread


def _late_ranks(group: RecordedGroup) -> list[RecordedRank]:
    """Return the members that have not made the call, or that are seen to be unable to go on with it."""
    unread = [rank for rank in group.unread if rank.proc and not communicating(rank.proc)]
    halted = [rank for rank in group.waiting if rank.proc and rank.proc.main.has("halted")]
    return group.absent + unread + halted


def _for_late_ranks(job: Job, group: RecordedGroup, late: list[RecordedRank]) -> Need:
    procs = [rank.proc for rank in late if rank.proc]
    # On a GPU a call may end on one rank long before the others reach it, so there an exit proves nothing.
    if end := collectives.left_or_idle(procs, is_certain=group.backend == "gloo" and group.source == "memory"):
        return Need(end)
    if end := odd_call.skipped(group):
        return Need(end)
    leads = {rank: _lead(job, group, rank) for rank in late}
    without_lead = [rank for rank, lead in leads.items() if lead is None]
    if without_lead and not any(isinstance(lead, ThreadNode) for lead in leads.values()):
        # Nothing shows what these ranks do instead.
        reason, first = fact("end.never_queued", group=group, ranks=_numbers(without_lead)), without_lead[0]
        if len(without_lead) > max(1, group.size // 2):
            return Need(End(Ranking.WAITING, "unknown", reason, blame=Culprit()))
        now = fact("now.see_rank", rank=first.rank)
        return Need(End(Ranking.STUCK, "unknown", reason, blame=first.culprit(), now=now))
    why = fact("inferred.from_counters") if group.source == "counters" else None
    return leads_on(Edge(lead, inferred=why) for lead in leads.values() if lead)


def _is_overtaken(group: RecordedGroup) -> bool:
    """Return whether most ranks have finished a later call. A broken link lets some finish only the present one."""
    through = [rank for rank, call in group.calls.items() if call.finished]
    finished = (call for rank in through for call in rank.calls if call.finished and not call.point_to_point)
    newest = max((call.sequence for call in finished if call.group == group.name), default=0)
    is_far = bool(group.past) or newest > (group.sequence or 0)
    return group.on_gpu and is_far and len(through) + len(group.past) >= len(group.waiting)


def _not_begun(group: RecordedGroup) -> list[RecordedRank]:
    """Return the ranks whose GPUs have not begun the call, if the other ranks' have: by torch, or by NCCL's proxies."""
    slow = [rank for rank in group.waiting if not group.calls[rank].started]
    if len(slow) == len(group.waiting) and group.is_whole:
        parts = {rank: communicators_of(rank.proc) if rank.proc else () for rank in group.waiting}
        transfers = {rank: [sent for part in parts[rank] for sent in own_transfers(part)] for rank in parts}
        # A rank with no transfer works over NVLink, unseen, and may be what holds up its neighbour.
        slow = [rank for rank in transfers if awaits_its_gpu(transfers[rank])] if all(transfers.values()) else []
    return slow if len(slow) < len(group.waiting) else []


def _left_behind(job: Job, group: RecordedGroup) -> Need | None:
    """Return the wait for the few ranks whose GPUs have not got as far as the others'."""
    if _is_overtaken(group):
        slow = group.waiting
        reason = fact("end.left_behind", group=group, ranks=_numbers(slow))
        blame, now = slow[0].culprit(group.calls[slow[0]]), fact("now.see_gpu", rank=slow[0].rank)
        # Only NCCL's watchdog thread marks a call finished, so the rank may be stuck somewhere else altogether.
        elsewhere = [rank.proc.main for rank in slow if rank.proc and job.watched and not communicating(rank.proc)]
        return Need(End(Ranking.STUCK, "unknown", reason, blame=blame, now=now), tuple(map(Edge, elsewhere)))
    if slow := _not_begun(group):
        reason = fact("end.not_started", group=group, ranks=_numbers(slow))
        blame, why = slow[0].culprit(), fact("inferred.earlier_kernel")
        now = fact("now.name_the_kernel")
        return Need(End(Ranking.STUCK, "gpu_kernel", reason, blame=blame, inferred=why, now=now))
    return None


def _has_entries(group: RecordedGroup) -> bool:
    """Return whether the calls were compared in full, with their sizes."""
    if group.is_counted:
        return all(call.sizes for call in group.calls.values())
    return all(rank.has_entries for rank in group.calls)


def _from_stacks(job: Job, group: RecordedGroup) -> End | None:
    """Return the end that the ranks' processes and stacks show, where the records are incomplete."""
    procs = (rank.proc for rank in group.waiting + group.unread if rank.proc)
    if not (threads := list(filter(None, map(communicating, procs)))):
        return None
    if group.unseen:
        world = group.waiting[0].world if group.waiting else None
        return collectives.ranks_missing(job, world, group.unseen) if world else None
    return mismatches.of_calls(threads) if group.unread or not _has_entries(group) else None


def _all_came(job: Job, group: RecordedGroup) -> End:
    """Return the end of a collective with no late rank. The transport is blamed only if the records are complete."""
    if missing := group.unseen + _numbers(group.unread + group.past):
        return _pending(group, fact("why.records_unseen", ranks=missing))
    if not group.has_members:
        if (absent := only_missing_rank(job, _numbers(group.calls))) is None:
            return _pending(group, fact("why.members_unseen"))
        end = _pending(group, fact("why.one_absent", rank=absent))
        return replace(end, blame=Culprit(rank=absent), inferred=fact("inferred.whole_paste"))
    if not _has_entries(group):
        return _pending(group, fact("why.only_counters"))
    has_begun = not group.on_gpu or all(group.calls[rank].started for rank in group.waiting)
    why = fact("inferred.calls_agree" if has_begun else "inferred.calls_agree_unstarted")
    if group.is_counted:
        why = fact("inferred.launches_agree")
    reason = fact("end.transport", group=group, call=group.calls[group.waiting[0]])
    seen = links.without_a_link(_processes(group)) if group.on_gpu else None
    return End(Ranking.WAITING, "transport", reason, blame=Culprit(), seen=seen, inferred=why)


def _broken_link(job: Job, group: RecordedGroup, late: list[RecordedRank]) -> End | None:
    """Return the end at a broken link, unless a late rank explains the wait."""
    # A send ends once the kernel has its data, so across a broken link the sender may seem not to have made it.
    is_halted = any(rank.proc and rank.proc.main.has("halted") for rank in late)
    if late and (group.sequence is not None or is_halted):
        return None
    return links.broken_link(job, _processes(group), has_unseen=bool(group.unseen) or not group.has_members)


def resolve_group(job: Job, group: RecordedGroup) -> Need:
    if end := odd_call.mismatch(group):
        return Need(end)
    late = _late_ranks(group)
    if link := _broken_link(job, group, late):
        return Need(link)
    if late:
        return _for_late_ranks(job, group, late)
    # A GPU takes its work in order. Calls on separate streams need not wait, so any other reason comes first.
    queued = [rank for rank in group.waiting if group.on_gpu and group not in rank.awaited]
    if queued and not (group.unseen and job.watched):
        return leads_on((Edge(rank, inferred=fact("inferred.stream_order")) for rank in queued), any_of=True)
    threads = (rank.proc.main for rank in group.waiting if rank.proc)
    if busy := next((thread for thread in threads if gpu_load.load_under(thread) == "working"), None):
        return Need(End(Ranking.UNCLEAR, "gpu_kernel", fact("end.gpu_works", who=busy), blame=busy))
    return _left_behind(job, group) or Need(_from_stacks(job, group) or _all_came(job, group))


def edges_to_pending_calls(job: Job, thread: ThreadNode, need: Need) -> tuple[Edge, ...]:
    """Return the edges to the rank's asynchronous calls, which a poll or a wait that leads nowhere may be for."""
    rank = job.recorded.get(thread.proc)
    if not (rank and rank.pending and rank.source != "log"):
        return ()
    if thread.has("communicates") or thread.motion == "advancing":
        return ()
    why, loop = fact("inferred.may_await_collective", who=thread), progress.enclosing_loop(thread)
    if loop and any(map(POLLS_COLLECTIVE.search, loop.source.tests)):
        return tuple(Edge(group, inferred=why) for group in rank.awaited)
    if need.edges or need.end.ranking != Ranking.WAITING or thread is not thread.proc.main:
        return ()
    return tuple(Edge(group, "likely" if need.end.cause == "unknown" else "possible", why) for group in rank.awaited)
