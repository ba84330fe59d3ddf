"""Among the ranks' records of one collective, the call that differs."""

from hangdoctor.analysis import progress
from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import RecordedGroup, RecordedRank, ThreadNode
from hangdoctor.analysis.job.communicators import communicators_of, counts_of
from hangdoctor.analysis.job.places import call_site
from hangdoctor.analysis.needs import End, Ranking
from hangdoctor.analysis.parties.calls import unequal_totals
from hangdoctor.analysis.parties.ranks import communicating
from hangdoctor.analysis.records.signatures import Calls, differing_calls, signature
from hangdoctor.model import Collective, Culprit
from hangdoctor.phrases import grouped

# Ranks that are out of step seldom get further.
_MOST_CALLS_SINCE_STRAY = 8


def is_in_rank_test(rank: RecordedRank, call: Collective) -> bool:
    """Return whether a call is made under a test such as `if rank == 0`."""
    return any(line.on_rank for line in rank.sources(call))


def _calls_in_group(rank: RecordedRank, like: Collective) -> list[Collective]:
    calls = (call for call in rank.calls if not call.point_to_point)
    return [call for call in calls if (call.group, call.backend) == (like.group, like.backend)]


def _history(rank: RecordedRank, like: Collective) -> dict[int, object]:
    """Return what each of a rank's calls in a group was and where it was made, by its sequence number."""
    return {call.sequence: (signature(call), call.stack[:1]) for call in _calls_in_group(rank, like)}


def _majority_order(calls: Calls) -> tuple[object, ...]:
    """Return a key that sorts the minority first; in a tie, a call inside `if rank == ...`, then a call that is new."""
    rank, call = calls[0]
    history, now = _history(rank, call), call.sequence
    earlier = [sequence for sequence in history if sequence < now and history[sequence] == history.get(now)]
    follows_its_usual_call = any(history.get(sequence - 1) == history.get(now - 1) for sequence in earlier)
    new_first = follows_its_usual_call, bool(earlier)
    is_unconditional, lacks_stack = not any(line.guard for line in rank.sources(call)), not call.stack
    alphabetical = signature(call).operation, call.sizes
    return len(calls), not is_in_rank_test(rank, call), new_first, is_unconditional, lacks_stack, alphabetical


def _shift(odd: Calls, usual: Calls) -> Fact | None:
    """Return how the odd ranks are out of step, if one side's next call is the other side's present call."""
    (rank, call), (usual_rank, usual_call) = odd[0], usual[0]
    if (call.operation, call.stack[:1]) == (usual_call.operation, usual_call.stack[:1]):
        return None
    own, theirs, now = _history(rank, call), _history(usual_rank, usual_call), call.sequence
    is_extra = now in theirs and own.get(now + 1) == theirs[now]
    is_skipped = now in own and theirs.get(now + 1) == own[now]
    keys = {(True, True): "seen.swapped_calls", (True, False): "seen.extra_call", (False, True): "seen.skipped_call"}
    key = keys.get((is_extra, is_skipped))
    return fact(key, ranks=_ranks(odd), call=call, usual=usual_call) if key else None


def _ranks(calls: Calls) -> list[int]:
    return [rank.rank for rank, _ in calls]


def _finished(rank: RecordedRank, like: Collective) -> dict[int, Collective]:
    return {call.sequence: call for call in _calls_in_group(rank, like) if call.finished}


def _stray_call(rank: RecordedRank, pending: Collective, peers: list[RecordedRank]) -> Collective | None:
    """Return a rank's one recent call under a test of the rank, if each peer met it with a call that is under none.

    Such an extra call may pass for the peers' next, as one barrier does for another. The hang then comes later.
    """
    guarded = [call for call in _finished(rank, pending).values() if is_in_rank_test(rank, call)]
    # A call that is made again and again has been passing all along.
    if len(guarded) != 1 or pending.sequence - guarded[0].sequence > _MOST_CALLS_SINCE_STRAY:
        return None
    for peer in peers:
        met = _finished(peer, pending).get(guarded[0].sequence)
        if met is None or not peer.sources(met) or is_in_rank_test(peer, met):
            return None
    return guarded[0]


def _odd_side(sides: list[Calls]) -> tuple[Calls, Collective | None]:
    """Return the side to blame, and its stray call: a smallest side that made one, or else the first side."""
    if not any(is_in_rank_test(*side[0]) for side in sides):
        for side in sides:
            peers = [opposite[0][0] for opposite in sides if opposite is not side]
            if len(side) == len(sides[0]) and (stray := _stray_call(*side[0], peers)):
                return side, stray
    return sides[0], None


def mismatch(group: RecordedGroup) -> End | None:
    """Return the end of a collective whose ranks have made different calls. A side is the ranks that agree."""
    if not (sides := sorted(differing_calls(group), key=_majority_order)):
        if (totals := unequal_totals(group)) is None:
            return None
        reason = fact("end.unequal_totals", group=group, sent=totals[0], expected=totals[1])
        return End(Ranking.STUCK, "rank_mismatch", reason, blame=Culprit())
    odd, stray = _odd_side(sides)
    usual = next(side for side in reversed(sides) if side is not odd)
    (rank, call), (_, usual_call) = odd[0], usual[0]
    reason = fact(
        "end.calls_differ", group=group, odd=_ranks(odd), odd_call=call, usual=_ranks(usual), usual_call=usual_call
    )
    if stray:
        guess = fact("inferred.stray_call", rank=rank.rank, call=stray, sequence=stray.sequence, place=call_site(stray))
        return End(Ranking.STUCK, "rank_mismatch", reason, blame=rank.culprit(stray), inferred=guess)
    tie = fact("inferred.no_majority") if len(sides[0]) == len(sides[1]) else None
    why = fact("inferred.from_counters") if group.source == "counters" else tie
    if group.is_counted:
        why = tie or fact("inferred.from_launches")
    return End(Ranking.STUCK, "rank_mismatch", reason, blame=rank.culprit(call), seen=_shift(odd, usual), inferred=why)


def _are_level_elsewhere(group: RecordedGroup, threads: list[ThreadNode]) -> bool:
    """Return whether the ranks have launched as much as each other in another communicator, which they use as often."""
    parts = (part for thread in threads for part in communicators_of(thread.proc))
    launches = grouped((part.name, sum((counts_of(part) or {0: part.total or 0}).values())) for part in parts)
    level = (counts[0] for counts in launches.values() if len(counts) == len(threads) and len(set(counts)) == 1)
    return any(count >= max(2, group.sequence or 0) for count in level)


def _wait_in_one_step(group: RecordedGroup) -> bool:
    """Return whether the ranks that have made the call and those that have not wait on one line, in the same step."""
    waiting = [communicating(rank.proc) if rank.proc else None for rank in (*group.waiting, *group.absent)]
    threads = list(filter(None, waiting))
    if len(threads) < len(waiting) or len({thread.wait.stack for thread in threads}) > 1:
        return False
    steps = {step.number if (step := progress.step_of(thread.wait)) else None for thread in threads}
    return _are_level_elsewhere(group, threads) if None in steps else len(steps) == 1


def _may_count_late(group: RecordedGroup) -> bool:
    """Return whether a rank that lacks the launch has replayed a CUDA graph of this communicator across a network.

    NCCL (2.30.7) may then count a launch only once the GPU reaches it, so an earlier kernel can hold the count back.
    """
    parts = (part for rank in group.absent if rank.proc for part in communicators_of(rank.proc))
    counted = ((part.total or 0, counts_of(part)) for part in parts if part.name == group.name)
    return any(counts is not None and total > sum(counts.values()) for total, counts in counted)


def _skipped_or_held_back(group: RecordedGroup) -> End:
    """Return the end for ranks that have either skipped a call, or have a GPU that has not got to it."""
    reason = fact("end.never_queued", group=group, ranks=[rank.rank for rank in group.absent])
    blame = group.absent[0].culprit() if len(group.absent) == 1 else Culprit()
    return End(Ranking.STUCK, "unknown", reason, blame=blame, now=fact("now.name_the_kernel"))


def skipped(group: RecordedGroup) -> End | None:
    """Return the end for ranks that lack a launch, although they wait where the others do and in the same step.

    NCCL does not note the order of calls in different communicators, so only that tells such a rank from a late one.
    """
    is_lacking = group.is_counted and group.absent and group.waiting
    if not is_lacking or group.sequence is None or not _wait_in_one_step(group):
        return None
    if _may_count_late(group):
        return _skipped_or_held_back(group)
    call, absent = group.calls[group.waiting[0]], [rank.rank for rank in group.absent]
    waiting = [rank.rank for rank in group.waiting]
    reason = fact("end.call_skipped", group=group, call=call, absent=absent, waiting=waiting)
    odd = min(group.absent, group.waiting, key=len)[0]
    why = fact("inferred.no_majority" if len(absent) == len(waiting) else "inferred.same_step")
    return End(Ranking.STUCK, "rank_mismatch", reason, blame=odd.culprit(), inferred=why)
