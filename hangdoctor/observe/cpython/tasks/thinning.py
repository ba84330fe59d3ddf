"""Which of very many asyncio tasks a hurried capture leaves out."""

from collections import Counter
from collections.abc import Hashable

# Fewer tasks than this are read, and judged, in a moment.
_MANY = 2000
_KEPT_AT_A_PLACE = 256


def left_out(places: dict[int, Hashable]) -> set[int]:
    """Return the tasks that only repeat many others, given each task's place by its address.

    They are chosen once and stay left out, since a task that is missing from one sample would seem to have ended.
    """
    if len(places) < _MANY:
        return set()
    at_place: Counter[Hashable] = Counter()
    repeats = set()
    for address, place in places.items():
        at_place[place] += 1
        if at_place[place] > _KEPT_AT_A_PLACE:
            repeats.add(address)
    return repeats
