"""A short name for a hang, which is the same on another day, host or rank."""

import hashlib
import posixpath

from hangdoctor.analysis import progress
from hangdoctor.analysis.chain import Chain
from hangdoctor.analysis.job import Job, ThreadNode
from hangdoctor.model import Cause, Culprit, Frame

_DIGITS = 12


def _named(place: Frame | Culprit, line: int | None) -> str:
    """Return the place without its folder, which differs between hosts and checkouts."""
    return f"{posixpath.basename(place.file or '')}:{line}:{place.function}"


def _equal_parties(job: Job, chain: Chain, cause: Cause) -> list[ThreadNode]:
    """Return the threads of which any may be named the culprit, for a cause that has several."""
    if cause == "rank_mismatch":
        return [thread for thread in job.entries if thread.proc.group]
    if cause != "lock_cycle" or not chain.path:
        return []
    nodes, closing = [node for node, _ in chain.path], chain.path[-1][1]
    first = nodes.index(closing.target) if closing and closing.target in nodes else 0
    return [node for node in nodes[first:] if isinstance(node, ThreadNode)]


def _places(job: Job, chain: Chain, cause: Cause, culprit: Culprit) -> set[str]:
    if cause in ("busy_loop", "sleeping") and chain.threads:
        # The line on which a running thread is caught is chance, so the place is where its loop begins.
        loop = progress.enclosing_loop(chain.threads[-1])
        if loop and (frame := chain.threads[-1].wait.frame_at(loop.depth)):
            return {_named(frame, loop.source.first)}
    frames = filter(None, (thread.wait.place for thread in _equal_parties(job, chain, cause)))
    return {_named(frame, frame.line) for frame in frames} or {_named(culprit, culprit.line)}


def fingerprint(job: Job, chain: Chain, cause: Cause, culprit: Culprit) -> str:
    """Return a hash of the cause and of the lines at which the chain ends."""
    text = "\n".join([cause, *sorted(_places(job, chain, cause, culprit))])
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:_DIGITS]
