"""The loop that a thread stays in, and what its source and its samples say of it."""

import functools
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import ThreadNode
from hangdoctor.analysis.job.results import Wait
from hangdoctor.analysis.progress.timeouts import always_times_out
from hangdoctor.knowledge.calls import DRAWS, Effect, effect_of
from hangdoctor.knowledge.paths import is_library, owner
from hangdoctor.model import Frame, FrameState, Loop, Party

_Place = tuple[tuple[int, Frame], ...]
"""The job's own frames of one sample with their depths, outermost first."""


def is_in_user_code(frame: Frame | None) -> bool:
    return frame is not None and owner(frame.file or "") == "user"


def own_frames(wait: Wait) -> list[Frame]:
    """Return the frames of the job's own code, outermost first."""
    return [frame for frame in reversed(wait.stack) if not is_library(frame.file or "")]


def is_called_by_the_user(wait: Wait) -> bool:
    """Return whether only known libraries lie between the user's code and the wait, and no other package."""
    return any(map(is_in_user_code, own_frames(wait)[-1:]))


def _place(wait: Wait) -> _Place:
    # py-spy's names are qualified, and those read from memory are not.
    own = ((position, frame) for position, frame in enumerate(wait.stack) if not is_library(frame.file or ""))
    return tuple((wait.depth(position), Frame(frame.name, frame.file, frame.line)) for position, frame in own)[::-1]


def _own_places(thread: ThreadNode) -> list[_Place]:
    """Return each sample's place, less stacks that were cut short or caught between lines, as a running thread's."""
    waits = [wait for wait in thread.waits if wait.stack]
    bottoms = Counter(wait.stack[-1].file for wait in waits)
    usual = max(bottoms.values(), default=0)
    places = []
    for wait in waits:
        place = _place(wait)
        # A sleeper may have woken just as its stack was read, and is then found in a library's generator alone.
        if bottoms[wait.stack[-1].file] == usual or (wait.sample.state != "R" and place):
            places.append(place)
    return [place for place in places if all(frame.line for _, frame in place)] or places


def changes_place(thread: ThreadNode) -> bool:
    return len({tuple(frame for _, frame in place) for place in _own_places(thread)}) > 1


def pauses(thread: ThreadNode) -> bool:
    """Return whether a thread sleeps, or makes a timed wait that amounts to a sleep."""
    wait = thread.wait
    on_a_timer = bool(wait.timed) and (wait.mechanism == "event_loop" or wait.has("event"))
    return wait.mechanism in ("sleep", "file_lock") or on_a_timer


@dataclass
class EnclosingLoop:
    """The innermost loop of the job's own that holds every sample of a thread."""

    thread: ThreadNode
    source: Loop
    depth: int
    lines: list[int]
    """The line that the loop's frame was on in each sample."""

    @functools.cached_property
    def states(self) -> list[FrameState]:
        samples = self.thread.record.samples
        return [state for sample in samples for state in sample.frame_states or () if state.depth == self.depth]

    @functools.cached_property
    def effects(self) -> set[Effect]:
        return set(map(effect_of, self.source.calls))

    @functools.cached_property
    def tested(self) -> set[Effect]:
        return set(map(effect_of, self.source.tests))

    @property
    def is_endless(self) -> bool:
        return self.source.kind == "endless" and not self.source.exits

    @property
    def is_plain_for(self) -> bool:
        return self.source.kind == "for" and not self.source.tests

    @property
    def polls_files(self) -> bool:
        return self.only_waits and "outside" in self.tested

    @property
    def only_draws(self) -> bool:
        """Whether an iteration only draws at random and tests the draw, so that none brings the loop's end nearer."""
        loop = self.source
        if loop.kind == "for" or loop.stores or "computing" in self.thread.roles:
            return False
        others = set(map(effect_of, set(loop.calls) - set(loop.tests)))
        return "unknown" not in others and any(map(DRAWS.fullmatch, loop.tests))

    @property
    def runs_until_told(self) -> bool:
        return self.is_endless or self.source.until_stopped or self.tested == {"pause"}

    @property
    def unread(self) -> Fact | None:
        """What kept the loop's data from being read in full, if that was so in at least half of the samples."""
        if len(self.states) < 2:
            return fact("motion.state_unread")
        missed = Counter(state.unread for state in self.states)
        if 2 * missed[None] > len(self.states):
            return None
        return fact("motion.unread", what=max(filter(None, missed), key=missed.__getitem__))

    @functools.cached_property
    def iterates_while_read(self) -> bool:
        """Whether the loop began an iteration within a single read of its frame."""
        return any(after < before for state in self.states for before, after in pairwise(state.instructions))

    @functools.cached_property
    def iterates(self) -> bool:
        """Whether the loop was seen to come back to a place. Without that, it may be in one long iteration."""
        offsets = [offset for state in self.states for offset in state.instructions]
        if any(after < before for before, after in pairwise(offsets)):
            return True
        wakes: dict[_Place, set[int | None]] = {}
        for wait in self.thread.waits:
            if wait.sample.state != "R":
                wakes.setdefault(_place(wait), set()).add(wait.sample.runs)
        return any(len(counts) > 1 for counts in wakes.values())

    @functools.cached_property
    def fails(self) -> bool:
        """Whether the loop is a retry, seen after an attempt had failed. A whole job can run within one attempt."""
        first, last = self.source.attempt or (0, 0)
        is_between_attempts = any(not first <= line <= last for line in self.lines)
        return self.source.retries and (is_between_attempts or self.iterates_while_read)

    @functools.cached_property
    def only_waits(self) -> bool:
        """Whether an iteration is nothing but a test or a failed attempt, a pause, a message and perhaps a count."""
        if self.source.stores or "unknown" in self.effects or not self.states:
            return False
        # A loop that a clock or chance ends needs nobody.
        if self.tested & {"clock", "chance"} or (self.source.retries and not self.fails):
            return False
        return not (self.unread and self._may_hide_work())

    def _may_hide_work(self) -> bool:
        """Return whether the loop calls a function of the job's own, whatever its name, or may do `+=` on a tensor."""
        loop, own = self.source, {name for state in self.states for name in state.own_functions}
        if any(call.rpartition(".")[2] in own for call in loop.calls):
            return True
        if any(part.mutable and part.name in loop.assigns for state in self.states for part in state.parts):
            return True
        return not loop.retries and any(name.startswith("__") for name in own)

    @functools.cached_property
    def parties(self) -> list[Party]:
        """The parties whose end the loop tests for, but for the main thread: a worker may well run as long as that."""
        if "party" not in self.tested and not any(test.endswith(".wait") for test in self.source.tests):
            return []
        own = (Party("thread", self.thread.proc.main.record.ident), Party("thread", self.thread.record.ident))
        return list(dict.fromkeys(party for state in self.states for party in state.parties if party not in own))

    @functools.cached_property
    def may_be_reentered(self) -> bool:
        """Whether an outer loop may iterate without a trace, and so begin this loop anew."""
        wait = self.thread.wait
        kinds = ("endless", "until", "while") if self.iterates_while_read else ("endless", "until")
        counters = {self.depth: self.source.outer_counters} if self.source.nested else {}
        for position, frame in enumerate(wait.stack):
            line = self.thread.proc.host.source(frame)
            outer = line.loop if line else None
            if outer and outer.kind in kinds and wait.depth(position) < self.depth:
                counters[wait.depth(position)] = outer.counters
        states = (state for state in wait.sample.frame_states or () if state.depth in counters)
        return any(state.unread and not _counts_iterations(state, counters[state.depth]) for state in states)

    @functools.cached_property
    def only_times_out(self) -> bool:
        """Whether the wait ended at its timeout each time, and the loop calls nothing else that could be work."""
        others = set(self.source.calls) - set(self.source.tests)
        return not self.source.stores and "unknown" not in map(effect_of, others) and always_times_out(self.thread)


def _counts_iterations(state: FrameState, counters: tuple[str, ...]) -> bool:
    """Return whether a number that each iteration changes was read, whatever else was not."""
    return any(part.name in counters and not part.mutable for part in state.parts)


def enclosing_loop(thread: ThreadNode) -> EnclosingLoop | None:
    innermost = None
    for level in zip(*_own_places(thread), strict=False):
        depths, frames = zip(*level, strict=True)
        if len({(frame.file, frame.function) for frame in frames}) > 1:
            break
        lines = [frame.line or 0 for frame in frames]
        loops = {source.loop for frame in frames if (source := thread.proc.host.source(frame)) and source.loop}
        if around := [loop for loop in loops if loop.first <= min(lines) and max(lines) <= loop.last]:
            innermost = EnclosingLoop(thread, max(around, key=lambda loop: loop.first), max(depths), lines)
        if len(set(lines)) > 1:
            break
    return innermost
