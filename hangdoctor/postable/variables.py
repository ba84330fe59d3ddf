"""The numbers in the job's variables. One that the verdict does not rest on is kept only as the same or different."""

import re
from collections import defaultdict
from collections.abc import Iterable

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
    def __init__(self, snapshot: Snapshot, reported_words: set[str]) -> None:
        """`reported_words` are those of the verdict, which names the counter that shows a job's progress."""
        self._stacks, self._reported = snapshot.stacks, reported_words
        locks = (lock for line in snapshot.sources for lock in (*line.takes, *line.holds))
        self._lock_indexes = {name for lock in locks for name in _NAME.findall(lock.partition("[")[2])}
        self._digests: dict[tuple[str, int | float], int] = {}
        self.left_out = 0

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
        return {
            (depth, name)
            for (depth, name), numbers in histories.items()
            if _counts_up(numbers) and self._reported.issuperset(_NAME.findall(name.removeprefix("self.").strip("_")))
        }

    def of_samples(self, samples: tuple[Sample, ...]) -> list[tuple[Value, ...]]:
        """Return the values of each sample of one thread or task."""
        counters = self._reported_counters(samples)
        return [tuple(self._value(value, sample, counters) for value in sample.values) for sample in samples]

    def _value(self, value: Value, sample: Sample, counters: set[tuple[int, str]]) -> Value:
        if value.number is None or (value.depth, value.name) in counters:
            return value
        has_stack = sample.stack is not None and 0 <= sample.stack < len(self._stacks)
        if self._is_read(value, self._stacks[sample.stack or 0] if has_stack else ()):
            return value
        self.left_out += 1
        return replace(
            value, number=None, digest=self._digests.setdefault((value.name, value.number), len(self._digests))
        )
