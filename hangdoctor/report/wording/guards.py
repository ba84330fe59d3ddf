"""The condition that kept the other ranks out of a call, and the call that needs them all."""

from itertools import islice

from hangdoctor.analysis.job import ProcessNode
from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.knowledge.frames import needs_every_rank
from hangdoctor.model import Frame, SourceLine
from hangdoctor.report.wording.library_frames import below_own_code
from hangdoctor.report.wording.places import short_place

_MOST_RANKS_COMPARED = 64


def quoted(line: SourceLine) -> str | None:
    if (guard := line.guard) is None:
        return None
    branch = "after the early exit under" if guard.after_exit else "in the `else` of" if guard.in_else else "under"
    return f"{branch} `{guard.text}` ({short_place(Frame('', line.file, guard.line))})"


def _lines(proc: ProcessNode) -> list[SourceLine]:
    """Where its main thread stands, and where it made its pending calls, which on a GPU it has long left."""
    rank = proc.recorded
    called = [line for call in rank.pending.values() for line in rank.sources(call)] if rank else []
    return [*called, *filter(None, map(proc.host.source, proc.main.wait.stack))]


def _rank_guard(lines: list[SourceLine], others: list[ProcessNode]) -> str | None:
    """A test of the rank, in neither of whose branches another rank stands."""
    theirs = [line for each in others for line in _lines(each)]
    for line in lines:
        if line.on_rank and (guard := line.guard):
            same_file = (each for each in theirs if each.file == line.file)
            if not any(
                guard.first <= each.line <= guard.last or (each.guard and each.guard.line == guard.line)
                for each in same_file
            ):
                return quoted(line)
    return None


def _joint_call(proc: ProcessNode) -> str | None:
    """The outermost of the library's calls that every rank must make."""
    frames = reversed(below_own_code(proc.main.wait))
    return next((each.name for each in frames if needs_every_rank(each.file or "", each.function)), None)


def _differs(proc: ProcessNode, odd: ProcessNode) -> bool:
    return proc is not odd and (proc.main.wait.stack != odd.main.wait.stack or _lines(proc) != _lines(odd))


def lone_call(analysis: Analysis) -> str | None:
    """How to mend a mismatch in which the odd rank is seen to make a call that the others are kept from."""
    found = analysis.conclusion
    ranks = [proc for group in analysis.job.groups for proc in group.members if not proc.dead]
    odd = next((proc for proc in ranks if proc.rank is not None and proc.rank == found.culprit.rank), None)
    if found.cause != "rank_mismatch" or odd is None:
        return None
    others = list(islice((proc for proc in ranks if _differs(proc, odd)), _MOST_RANKS_COMPARED))
    if not others:
        return None
    blamed, place = odd.host.source(Frame("", found.culprit.file, found.culprit.line)), odd.main.wait.place
    guard = _rank_guard([*filter(None, [blamed]), *_lines(odd)], others)
    # The rank may have gone on since, into another call.
    call = _joint_call(odd) if place and (place.file, place.line) == (found.culprit.file, found.culprit.line) else None
    if guard and call and call not in map(_joint_call, others):
        return (
            f"{call}() needs every rank, but rank {odd.rank} calls it {guard}: "
            "call it on all ranks, and test the rank only for what is done with its result"
        )
    # A send and its receive are rightly made by different ranks.
    waits = (each.main.wait for each in (odd, *others))
    if guard and not any(word in wait.operation for wait in waits for word in ("send", "recv")):
        return (
            f"a collective needs every rank of its group, but rank {odd.rank} made one {guard}: "
            "make it on all of them, or on none"
        )
    return None
