"""The numbers in the job's variables. One that the verdict does not rest on is kept only as the same or different."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from hangdoctor.analysis.topology.claims import RANK_VARIABLES
from hangdoctor.knowledge.frames import attributes_to_store
from hangdoctor.knowledge.names import LIBRARY_COUNTER, STEP
from hangdoctor.model import Snapshot, Stack, TaskSample, ThreadSample, Value

Sample = ThreadSample | TaskSample
# No step, rank or count of a loop comes near a telephone number or a card's.
_LARGEST_STEP = 10**9
_LARGEST_COUNT = 10**6
_LARGEST_INDEX = 1000
_NAME = re.compile(r"[A-Za-z_]\w*")


def _is_whole_below(number: int | float | None, limit: int) -> bool:
    return isinstance(number, int) and abs(number) < limit


def _counts_up(numbers: list[int | float]) -> bool:
    is_small = all(_is_whole_below(number, _LARGEST_COUNT) for number in numbers)
    return is_small and numbers[0] < numbers[-1] and numbers == sorted(numbers)


class Variables:
    def __init__(self, snapshot: Snapshot, reported_words: set[str], left_out: Counter[str]) -> None:
        """`reported_words` are those of the verdict, which names the counter that shows a job's progress."""
        self._snapshot, self._reported, self._left_out = snapshot, reported_words, left_out
        locks = (lock for line in snapshot.sources for lock in (*line.takes, *line.holds))
        self._lock_indexes = {name for lock in locks for name in _NAME.findall(lock.partition("[")[2])}
        self._digests: dict[tuple[str, int | float], int] = {}

    def _is_read(self, value: Value, stack: Stack) -> bool:
        """Return whether the analysis reads this number by its name."""
        if value.type == "bool":
            return True
        if STEP.search(value.name) or LIBRARY_COUNTER.match(value.name):
            return _is_whole_below(value.number, _LARGEST_STEP)
        if value.name in self._lock_indexes:
            return _is_whole_below(value.number, _LARGEST_INDEX)
        frame = stack[-1 - value.depth] if 0 <= value.depth < len(stack) else None
        rows = attributes_to_store(frame.file or "", frame.function) if frame else ()
        if any(value.name == f"self.{row.attribute}" for row in rows):
            return True
        function = frame.name if frame else None
        is_a_ranks = value.name in RANK_VARIABLES and RANK_VARIABLES[value.name] in (None, function)
        return is_a_ranks and _is_whole_below(value.number, _LARGEST_COUNT)

    def _reported_counters(self, samples: Iterable[Sample]) -> set[tuple[int, str]]:
        histories = defaultdict(list)
        for sample in samples:
            for value in sample.values:
                if value.number is not None:
                    histories[value.depth, value.name].append(value.number)
        counters = (variable for variable, numbers in histories.items() if _counts_up(numbers))
        words = {(depth, name): _NAME.findall(name.removeprefix("self.").strip("_")) for depth, name in counters}
        return {counter for counter in words if self._reported.issuperset(words[counter])}

    def rewritten(self) -> Snapshot:
        """Return the snapshot with only the numbers that may stay."""
        processes = []
        for process in self._snapshot.processes:
            threads, tasks = tuple(map(self._owner, process.threads)), tuple(map(self._owner, process.tasks))
            processes.append(replace(process, threads=threads, tasks=tasks))
        return replace(self._snapshot, processes=tuple(processes))

    def _owner(self, owner: Any) -> Any:
        """Return a thread or a task with only the numbers that may stay."""
        if not any(sample.values for sample in owner.samples):
            return owner
        counters = self._reported_counters(owner.samples)
        return replace(owner, samples=tuple(self._sample(sample, counters) for sample in owner.samples))

    def _sample(self, sample: Sample, counters: set[tuple[int, str]]) -> Sample:
        stacks = self._snapshot.stacks
        stack = stacks[sample.stack] if sample.stack is not None and 0 <= sample.stack < len(stacks) else ()
        values = list(sample.values)
        for place, value in enumerate(values):
            is_counter = (value.depth, value.name) in counters
            if value.number is not None and not is_counter and not self._is_read(value, stack):
                self._left_out["numbers in variables"] += 1
                digest = self._digests.setdefault((value.name, value.number), len(self._digests))
                values[place] = replace(value, number=None, digest=digest)
        return replace(sample, values=tuple(values))
