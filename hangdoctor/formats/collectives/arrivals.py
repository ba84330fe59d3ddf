"""The times at which a rank made its recent calls, from the columns of its flight recorder's ring."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from hangdoctor.model import ProcessGroup, count_ranks
from hangdoctor.model.lateness import Arrivals

_KEPT_NS = 120 * 10**9
# A capture keeps about this many times for the whole job, and within these bounds for each rank.
_MOST_IN_ALL, _LEAST_EACH, _MOST_EACH = 1 << 17, 64, 2000


class CallTimes(NamedTuple):
    """A ring's columns, oldest entry first. A series is a group's id in the process, with its backend."""

    names: Mapping[tuple[int, str], str]
    series: Sequence[tuple[int, str]]
    sequences: Sequence[int]
    created_ns: Sequence[int]
    is_transfer: Sequence[int]


def _of_ring(ring: CallTimes, now_ns: int, most: int) -> Iterator[Arrivals]:
    oldest_ns = now_ns - _KEPT_NS
    ages: dict[tuple[int, str], dict[int, int]] = {series: {} for series in ring.names}
    with_transfers = set()
    columns = (column[::-1] for column in (ring.series, ring.sequences, ring.created_ns, ring.is_transfer))
    for count, (series, sequence, created_ns, is_transfer) in enumerate(zip(*columns, strict=True)):
        if created_ns < oldest_ns:
            break
        if is_transfer:
            with_transfers.add(series)
        elif count < most and series in ages:
            # The entries of a batch share a number, and the oldest of them is met last.
            ages[series][sequence] = (now_ns - created_ns) // 1000
    for series, by_sequence in ages.items():
        last = max(by_sequence, default=-1)
        first = max(min(by_sequence, default=0), last + 1 - most)
        in_turn = tuple(map(by_sequence.get, range(first, last + 1)))
        if in_turn or series in with_transfers:
            yield Arrivals(ring.names[series], series[1], now_ns / 1e9, first, in_turn, series in with_transfers)


def recent_arrivals(
    rings: Iterable[CallTimes | None], groups: Iterable[ProcessGroup], now_ns: int
) -> tuple[Arrivals, ...]:
    """Return the times of the calls of the last two minutes. The larger the job, the fewer are kept of each rank."""
    world_size = max((count_ranks(group.members or ()) for group in groups), default=1)
    most = min(max(_MOST_IN_ALL // max(world_size, 1), _LEAST_EACH), _MOST_EACH)
    return tuple(arrivals for ring in rings if ring for arrivals in _of_ring(ring, now_ns, most))
