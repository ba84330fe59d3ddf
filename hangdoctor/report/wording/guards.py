"""The condition that kept the other ranks out of a call, and the call that needs them all."""

from itertools import islice

from hangdoctor.analysis.job import Job, ProcessNode
from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.knowledge.libraries import rows_for
from hangdoctor.knowledge.names import IS_DISTRIBUTED
from hangdoctor.model import Culprit, Frame, SourceLine
from hangdoctor.report.wording.places import below_own_code, short_place

_MOST_RANKS_COMPARED = 64


def quoted(line: SourceLine) -> str | None:
    """Return a phrase that quotes the condition which a line is under."""
    if (guard := line.guard) is None:
        return None
    condition = f"`{guard.text}` ({short_place(Frame('', line.file, guard.line))})"
    if guard.after_exit:
        return f"after the early exit under {condition}"
    return f"in the `else` of {condition}" if guard.in_else else f"under {condition}"


def may_part_ranks(line: SourceLine) -> bool:
    """Return whether a line is under a condition that may hold on some ranks only, as `world_size > 1` cannot."""
    if line.guard is None:
        return False
    terms = line.guard.text.partition(" ")[2].removesuffix(":").split(" and ")
    return not all(IS_DISTRIBUTED.fullmatch(term) for term in terms)


def is_in_same_branch(guarded: SourceLine, line: SourceLine) -> bool:
    guard = guarded.guard
    return guard is not None and line.file == guarded.file and guard.first <= line.line <= guard.last


def _lines(job: Job, proc: ProcessNode) -> list[SourceLine]:
    """Return the lines of a rank's pending calls, which on a GPU it has long left, and those of its main thread."""
    rank = job.recorded.get(proc)
    called = [line for call in rank.pending.values() for line in rank.sources(call)] if rank else []
    return [*called, *filter(None, map(proc.host.source, proc.main.wait.stack))]


def _rank_guard(job: Job, lines: list[SourceLine], peers: list[ProcessNode]) -> str | None:
    """Return a quoted test of the rank around one of these lines, if no peer is in either of its branches."""
    peer_lines = [line for peer in peers for line in _lines(job, peer)]
    peer_tests = {(line.file, line.guard.line) for line in peer_lines if line.guard}
    for line in lines:
        is_own_test = line.on_rank and line.guard and (line.file, line.guard.line) not in peer_tests
        if is_own_test and not any(is_in_same_branch(line, peer_line) for peer_line in peer_lines):
            return quoted(line)
    return None


def _joint_call(proc: ProcessNode) -> str | None:
    """Return the name of the outermost library call that every rank must make."""
    frames = reversed(below_own_code(proc.main.wait.stack))
    return next((frame.name for frame in frames if rows_for(frame, lambda library: library.every_rank)), None)


def _fix_for_lone_call(job: Job, odd: ProcessNode, peers: list[ProcessNode], culprit: Culprit) -> str | None:
    blamed = odd.host.source(Frame("", culprit.file, culprit.line))
    guard = _rank_guard(job, [*filter(None, [blamed]), *_lines(job, odd)], peers)
    if not guard:
        return None
    # The rank may have gone on since, into another call.
    place = odd.main.wait.place
    call = _joint_call(odd) if place and (place.file, place.line) == (culprit.file, culprit.line) else None
    if call and call not in map(_joint_call, peers):
        return (
            "make that call on all ranks, and check the rank only where its result is used: "
            f"{call}() needs every rank, but rank {odd.rank} calls it {guard}"
        )
    operations = (proc.main.wait.operation for proc in (odd, *peers))
    if any("send" in operation or "recv" in operation for operation in operations):
        return None  # a send and its receive are rightly made by different ranks
    return (
        "make that call on all ranks or on none: "
        f"a collective needs every rank of its group, but rank {odd.rank} made one {guard}"
    )


def lone_call(analysis: Analysis) -> str | None:
    """Return how to fix a mismatch in which the odd rank is seen to make a call that the others are kept from."""
    job, culprit = analysis.job, analysis.conclusion.culprit
    if analysis.conclusion.cause != "rank_mismatch" or culprit.rank is None:
        return None
    ranks = [proc for group in job.groups for proc in group.members if not proc.dead]
    odd = next((proc for proc in ranks if proc.rank == culprit.rank), None)
    if odd is None:
        return None
    odd_stack, odd_lines = odd.main.wait.stack, _lines(job, odd)
    blamed = odd.host.source(Frame("", culprit.file, culprit.line))
    if not any(line and line.on_rank for line in (blamed, *odd_lines)):
        return None  # before every other rank's lines are compared
    elsewhere = (proc for proc in ranks if proc.main.wait.stack != odd_stack or _lines(job, proc) != odd_lines)
    peers = list(islice(elsewhere, _MOST_RANKS_COMPARED))
    return _fix_for_lone_call(job, odd, peers, culprit) if peers else None
