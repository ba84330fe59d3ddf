"""Reads a thread's frames until the readings can be trusted, since the thread is not paused."""

import contextlib
import time
from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from hangdoctor.knowledge.paths import owner, worth_reading
from hangdoctor.model import FrameState, Part
from hangdoctor.observe.cpython.interpreter import PythonFrame, instruction_of
from hangdoctor.observe.cpython.objects import POINTER_BITS
from hangdoctor.observe.cpython.state.allowance import Allowance
from hangdoctor.observe.cpython.state.contents import Target
from hangdoctor.observe.cpython.state.frame_state import Source, Walk
from hangdoctor.observe.memory.reader import Unreadable

_MOST_FRAMES = 8
# Each frame of a test runner or a scheduler reaches all of that program. After this much of our CPU time, the frames
# of packages that lie further out are only skimmed. A frame that was begun in time gets as long again.
_PACKAGES_S = 0.06
# A running frame frees and reuses its objects between two reads of ours, so up to half of all readings are garbage.
_MOST_READS = 5
_REREAD_S = 0.03
_INSTRUCTION_SAMPLES = 30
# A loop may spend nearly all of its time in one call, and on a busy machine it runs only now and then.
_MOST_INSTRUCTION_SAMPLES = 120
_MOST_INSTRUCTIONS = 8
# Lets the thread move on, where it shares a CPU with us.
_PAUSE_S = 0.0002

_Frames = dict[int, PythonFrame]
"""Frames by depth, innermost first."""


class Terms(NamedTuple):
    """How the frames of one sample are read."""

    source: Source
    salt: bytes
    allowance: Allowance


def own_frames(frames: list[PythonFrame]) -> _Frames:
    return {depth: frames[depth] for depth in worth_reading([frame.file for frame in frames], _MOST_FRAMES)}


def _lacks_time(depth: int, allowance: Allowance, first: list[FrameState] | None) -> bool:
    """Return whether a frame is to be read hurriedly. A further reading is like the `first`, which it is to confirm."""
    if first is None:
        return allowance.is_spent
    return any(state.hurried and state.depth >= depth for state in first)


def read_once(target: Target, frames: _Frames, terms: Terms, first: list[FrameState] | None = None) -> list[FrameState]:
    (source, salt, allowance), states = terms, []
    until = time.thread_time() + _PACKAGES_S
    for depth, frame in frames.items():
        with contextlib.suppress(Unreadable), allowance.spending():
            if _lacks_time(depth, allowance, first):
                states.append(Walk(target, source, salt).read_hurriedly(depth, frame))
            elif owner(frame.file) == "user":
                states.append(Walk(target, source, salt).read(depth, frame))
            elif time.thread_time() < until:
                states.append(Walk(target, source, salt, until + _PACKAGES_S).read(depth, frame))
            else:
                states.append(Walk(target, source, salt).skim(depth, frame))
    return states


def _merged(readings: list[FrameState]) -> FrameState:
    parts: dict[str, Part] = {}
    for part in (part for reading in readings for part in reading.parts):
        known = parts.get(part.name, part)
        parts[part.name] = replace(known, digests=tuple(dict.fromkeys(known.digests + part.digests)))
    # A torn reading can look like anything, so the majority decides whether the frame was read in full.
    whole = [reading for reading in readings if not reading.unread]
    partial = [reading for reading in readings if reading.unread]
    usual = whole[0] if len(whole) >= len(partial) else partial[0]
    return replace(usual, parts=tuple(parts.values()))


def _instructions(target: Target, frames: _Frames) -> dict[int, tuple[int, ...]]:
    """Return each frame's instruction pointer, sampled many times. A jump backwards shows that its loop runs."""
    seen: dict[int, list[int]] = {depth: [] for depth in frames}
    for count in range(_MOST_INSTRUCTION_SAMPLES):
        if count % _INSTRUCTION_SAMPLES == 0 and any(trail != sorted(trail) for trail in seen.values()):
            break
        target.objects.memory.forget()
        for depth, frame in frames.items():
            with contextlib.suppress(Unreadable):
                if target.objects.field(frame.address, "frame_code") & POINTER_BITS == frame.code:
                    seen[depth].append(instruction_of(target.objects, frame))
        time.sleep(_PAUSE_S)
    return {depth: tuple(place for place, _ in groupby(trail))[:_MOST_INSTRUCTIONS] for depth, trail in seen.items()}


def read_frame_states(
    target: Target, frames_now: Callable[[], list[PythonFrame]], running: bool, terms: Terms
) -> tuple[FrameState, ...]:
    """Return a thread's frame states, innermost first. A sleeping thread may wake, so two readings must agree."""
    reads: list[list[FrameState]] = []
    frames: _Frames = {}
    until = time.thread_time() + _REREAD_S
    while len(reads) < _MOST_READS:
        is_settled = not running and len(reads) > 1 and reads[-1] == reads[-2]
        if is_settled or (len(reads) > 1 and time.thread_time() > until):
            break
        if running:
            time.sleep(_PAUSE_S)
        target.objects.memory.forget()
        now = own_frames(frames_now())
        frames = max(frames, now, key=len)
        reads.append(read_once(target, now, terms, reads[0] if reads else None))
    by_frame: dict[tuple[int, str], list[FrameState]] = {}
    for state in (state for read in reads for state in read):
        by_frame.setdefault((state.depth, state.function), []).append(state)
    is_all_hurried = bool(reads[0]) and all(state.hurried for state in reads[0])
    instructions = {}
    if running and frames and not is_all_hurried:
        instructions = _instructions(target, frames)
    sampled = {(depth, frames[depth].function): trail for depth, trail in instructions.items()}
    innermost_first = sorted(by_frame, reverse=True)
    return tuple(replace(_merged(by_frame[key]), instructions=sampled.get(key, ())) for key in innermost_first)
