"""The job's own number for a rank that a library numbers within its node or group, as DeepEP does."""

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from hangdoctor.analysis.findings.logs.progress_lines import logs_of, numbers_in
from hangdoctor.analysis.job import Job
from hangdoctor.knowledge.rows import LogRow, pattern

_GPUS_OF_A_NODE = 8


class Numbering(NamedTuple):
    first_ranks: dict[str, int]
    """For each line, the job's number of the rank that the line calls 0. Empty if the log does not show it."""
    is_of_a_larger_job: bool
    """The log has ranks beyond these numbers, so a number may be that of a rank on any node."""


def _first_ranks(own_numbers: dict[int, set[int]], size: int) -> dict[int, int]:
    """Return the first rank of each writer's node or group, if those are ranges of ranks that do not overlap."""
    if any(len(numbers) > 1 for numbers in own_numbers.values()):
        return {}  # the prefix counts nodes, as `srun --label` does with a launcher on each
    firsts = {writer: writer - min(numbers) for writer, numbers in own_numbers.items()}
    ordered = sorted(set(firsts.values()))
    are_apart = all(later - earlier >= size for earlier, later in pairwise(ordered))
    return firsts if are_apart and min(ordered, default=0) >= 0 else {}


def numbering(job: Job, row: LogRow) -> Numbering:
    """Return how the numbers in a row's lines relate to the job's, by the prefix of each line's writer."""
    compiled, matching = pattern(row.pattern), set(job.log_search.matching(row.pattern))
    own_numbers: dict[int, set[int]] = defaultdict(set)
    writers: dict[str, set[int]] = defaultdict(set)
    size = 0
    for log in logs_of(job):
        for line in matching.intersection(log.lines):
            numbers = numbers_in(compiled.search(line))
            size = max(size, numbers.get("culprit", 0) + 1, numbers.get("local_rank", 0) + 1)
            if log.rank is not None and "local_rank" in numbers:
                own_numbers[log.rank].add(numbers["local_rank"])
                writers[line].add(log.rank)
    firsts = _first_ranks(own_numbers, size)
    by_line = {line: firsts[min(ranks)] for line, ranks in writers.items() if firsts}
    highest = max((log.rank or 0 for log in logs_of(job)), default=0)
    counts_nodes = bool(own_numbers) and not firsts and highest > 0
    return Numbering(by_line, counts_nodes or highest >= max(size, _GPUS_OF_A_NODE))
