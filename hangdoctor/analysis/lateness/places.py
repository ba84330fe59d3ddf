"""Where a late rank spends the time that the others spend waiting, from the spots of their main threads."""

import itertools
from collections import Counter, defaultdict
from typing import NamedTuple

from hangdoctor.analysis.job import ProcessNode, ThreadNode
from hangdoctor.analysis.job.results import Wait
from hangdoctor.knowledge import thresholds
from hangdoctor.model import Frame, Stack

_MOST_COMPARED = 64
_LEAST_SIGHTINGS = 10
# A smaller difference between two ranks' shares at one place may be chance.
_NOTABLE_SHARE = 0.08
# Where stacks alone decide, the difference between the ranks' shares of waiting must be far beyond chance.
_CLEAR_SHARE = 0.35


class Profile(NamedTuple):
    """The mean of some ranks' shares of the window, by place."""

    shares: dict[Stack, float]
    own_shares: dict[Stack, float]
    """Without the time for which they waited for a CPU."""


def _sightings(proc: ProcessNode) -> int:
    return sum(spot.sightings for spot in proc.main.record.spots)


def profile_of(procs: list[ProcessNode]) -> Profile | None:
    followed = [proc.main.record.spots for proc in procs[:_MOST_COMPARED] if _sightings(proc) >= _LEAST_SIGHTINGS]
    profile = Profile(defaultdict(float), defaultdict(float))
    for spots in followed:
        total_s = len(followed) * sum(spot.seconds for spot in spots) or 1
        for spot in spots:
            profile.shares[spot.frames] += spot.seconds / total_s
            profile.own_shares[spot.frames] += spot.own_s / total_s
    return profile if followed else None


def profile_of_samples(procs: list[ProcessNode]) -> Profile | None:
    """Return a profile from the few whole samples. It can give a line where no spots were read, and nothing more."""
    stacks = [(wait.stack[0], wait.place) for proc in procs[:_MOST_COMPARED] for wait in proc.main.waits if wait.place]
    shares: dict[Stack, float] = {frames: count / len(stacks) for frames, count in Counter(stacks).items()}
    return Profile(shares, shares) if shares else None


def waits_at(thread: ThreadNode, frames: Stack) -> list[Wait]:
    """Return the samples that caught the thread on that line of the job's own, and in that innermost function."""
    line, inner = (frames[-1].file, frames[-1].line), frames[0].name
    on_line = (wait for wait in thread.waits if any((frame.file, frame.line) == line for frame in wait.stack))
    return [wait for wait in on_line if wait.stack[0].name == inner]


class Comparison:
    """A late rank beside the ranks that wait for it."""

    def __init__(self, late: Profile, rest: Profile) -> None:
        self._late, self._rest = late, rest
        places = dict.fromkeys((*late.shares, *rest.shares))
        self._excess = {frames: late.shares.get(frames, 0) - rest.shares.get(frames, 0) for frames in places if frames}
        self._waiting = [frames for frames, excess in self._excess.items() if excess <= -_NOTABLE_SHARE]

    @property
    def waiting_share(self) -> float:
        """How much more of their time the others spend at the places where they wait."""
        return -sum(self._excess[frames] for frames in self._waiting)

    @property
    def waiting_place(self) -> Stack | None:
        return min(self._waiting, key=self._excess.__getitem__, default=None)

    @property
    def late_place(self) -> Stack | None:
        """Where the late rank is most ahead of the others: on which line, and where below it."""
        by_line: dict[Frame, float] = defaultdict(float)
        for frames, excess in self._excess.items():
            by_line[frames[-1]] += max(excess, 0) if frames[-1] in self._waiting_lines else excess
        line = max(by_line, key=by_line.__getitem__, default=None)
        if line is None or by_line[line] < _NOTABLE_SHARE:
            return None
        return max((frames for frames in self._excess if frames[-1] == line), key=self._excess.__getitem__)

    @property
    def _waiting_lines(self) -> set[Frame]:
        """The lines on which the others wait. Under a trainer, the late rank's work is below such a line too."""
        return {frames[-1] for frames in self._waiting}

    def _at_work(self, shares: dict[Stack, float]) -> float:
        return sum(share for frames, share in shares.items() if frames not in self._waiting)

    def is_scheduling(self, share: float) -> bool:
        """Return whether the late rank has about the others' work, and has only waited longer for a CPU.

        The place where the others wait may have work too, as backward() has. The late rank's time there stands for it.
        """
        late, rest = self._late, self._rest
        own_at_work, others_own_at_work = self._at_work(late.own_shares), self._at_work(rest.own_shares)
        own, others_own = sum(late.own_shares.values()), sum(rest.own_shares.values())
        # Ranks that wait by spinning queue for a CPU meanwhile, which hides the difference over all places.
        queued_at_work = self._at_work(late.shares) - own_at_work
        others_queued_at_work = self._at_work(rest.shares) - others_own_at_work
        queued_longer = max(others_own - own, queued_at_work - others_queued_at_work)
        common_work = own - own_at_work
        return queued_longer >= share / 3 and own < 2 * (others_own_at_work + common_work)


def _waits_for_others(wait: Wait, proc: ProcessNode) -> bool:
    # Without perf events, a spin in CUDA shows only as running without the GIL.
    may_spin = proc.uses_cuda and wait.mechanism == "running" and wait.sample.has_gil is False
    return wait.has("communicates") or may_spin


def _is_a_waiting_place(frames: Stack, procs: list[ProcessNode]) -> bool:
    """Return whether most samples at that place show a wait for other ranks. A single one may be torn."""
    votes = [_waits_for_others(wait, proc) for proc in procs for wait in waits_at(proc.main, frames)]
    return 2 * sum(votes) > len(votes)


def waiting_shares(procs: list[ProcessNode]) -> dict[ProcessNode, float] | None:
    """Return each rank's share of the window at places where ranks communicate, or None if any was seen too seldom."""
    if any(_sightings(proc) < thresholds.ENOUGH_SIGHTINGS for proc in procs):
        return None
    places = {spot.frames for proc in procs for spot in proc.main.record.spots if spot.frames}
    sampled = procs[:: -(-len(procs) // _MOST_COMPARED)]
    waiting = {frames for frames in places if _is_a_waiting_place(frames, sampled)}
    shares = {}
    for proc in procs:
        spots = proc.main.record.spots
        total_s = sum(spot.seconds for spot in spots) or 1
        shares[proc] = sum(spot.seconds for spot in spots if spot.frames in waiting) / total_s
    return shares


def least_waiting(shares: dict[ProcessNode, float]) -> tuple[list[ProcessNode], float] | None:
    """Return the ranks, at most half of all, that wait far less than every other; and by how much less."""
    ordered = sorted(shares, key=shares.__getitem__)
    gaps = [shares[more] - shares[less] for less, more in itertools.pairwise(ordered)][: len(ordered) // 2]
    widest = max(gaps, default=0)
    return (ordered[: gaps.index(widest) + 1], widest) if widest >= _CLEAR_SHARE else None
