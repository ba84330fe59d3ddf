"""Among the ranks' records of one collective, the call that differs."""

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job.recorded import RecordedGroup, RecordedRank, call_site
from hangdoctor.analysis.needs import End, Ranking
from hangdoctor.analysis.parties.calls import Calls, differing_calls, signature, unequal_totals
from hangdoctor.analysis.resolve.ranks.stray_call import is_on_rank, stray_call
from hangdoctor.model import Collective, Culprit


def _history(rank: RecordedRank, call: Collective) -> dict[int, object]:
    """The rank's calls in that group, each as what it was and where it was made."""
    same = (each for each in rank.calls if (each.group, each.backend) == (call.group, call.backend))
    return {each.sequence: (signature(each), each.stack[:1]) for each in same if not each.point_to_point}


def _usualness(calls: Calls) -> tuple[object, ...]:
    """The fewest are odd. Between as many, the call under a test of the rank, and then the one that breaks a habit."""
    rank, call = calls[0]
    history, at = _history(rank, call), call.sequence
    again = [number for number, each in history.items() if number < at and each == history.get(at)]
    as_before = any(history.get(number - 1) == history.get(at - 1) for number in again)
    lines = rank.sources(call)
    on_rank, guarded = any(each.on_rank for each in lines), any(each.guard for each in lines)
    return (
        len(calls),
        not on_rank,
        as_before,
        bool(again),
        not guarded,
        not call.stack,
        signature(call)[:1],
        call.sizes,
    )


def _shift(odd: Calls, usual: Calls) -> Fact | None:
    """Whether one side's next call is the other's present one."""
    (rank, call), (other, usual_call) = odd[0], usual[0]
    if (call.operation, call.stack[:1]) == (usual_call.operation, usual_call.stack[:1]):
        return None
    own, theirs, at = _history(rank, call), _history(other, usual_call), call.sequence
    ranks = [each.rank for each, _ in odd]
    is_extra = at in theirs and own.get(at + 1) == theirs[at]
    is_skipped = at in own and theirs.get(at + 1) == own[at]
    if is_extra or is_skipped:
        key = (
            "seen.swapped_calls" if is_extra and is_skipped else "seen.extra_call" if is_extra else "seen.skipped_call"
        )
        return fact(key, ranks=ranks, call=call, usual=usual_call)
    return None


def _unequal_totals(group: RecordedGroup) -> End | None:
    if (totals := unequal_totals(group)) is None:
        return None
    reason = fact("end.unequal_totals", group=group, sent=totals[0], expected=totals[1])
    return End(Ranking.STUCK, "rank_mismatch", reason, blame=Culprit())


def _strayed(classes: list[Calls]) -> tuple[Calls, Collective] | None:
    """Among the smallest classes, the one that an earlier call of its own has put out of step."""
    if any(is_on_rank(*each[0]) for each in classes):
        return None
    for each in (each for each in classes if len(each) == len(classes[0])):
        if call := stray_call(*each[0], (other[0][0] for other in classes if other is not each)):
            return each, call
    return None


def mismatch(group: RecordedGroup) -> End | None:
    if not (classes := differing_calls(group)):
        return _unequal_totals(group)
    classes.sort(key=_usualness)
    odd, stray = _strayed(classes) or (classes[0], None)
    usual = next(each for each in reversed(classes) if each is not odd)
    (rank, call), is_tie = odd[0], sum(len(each) == len(odd) for each in classes) > 1
    reason = fact(
        "end.calls_differ",
        group=group,
        odd=[each.rank for each, _ in odd],
        odd_call=call,
        usual=[each.rank for each, _ in usual],
        usual_call=usual[0][1],
    )
    if stray:
        guess = fact("inferred.stray_call", rank=rank.rank, call=stray, sequence=stray.sequence, place=call_site(stray))
        return End(Ranking.STUCK, "rank_mismatch", reason, blame=rank.culprit(stray), inferred=guess)
    why = (
        fact("inferred.from_counters")
        if group.source == "counters"
        else fact("inferred.no_majority")
        if is_tie
        else None
    )
    return End(Ranking.STUCK, "rank_mismatch", reason, blame=rank.culprit(call), seen=_shift(odd, usual), inferred=why)
