"""What must be equal in the calls that the ranks have on record for one collective."""

import re
from collections import defaultdict
from operator import attrgetter
from typing import NamedTuple

from hangdoctor.analysis.job import RecordedGroup, RecordedRank
from hangdoctor.model import Collective
from hangdoctor.phrases import grouped

# torch has several names for what is one operation to the backend, and its log has others again.
_VARIANT = re.compile(r"_|base|into|tensor|coalesced|oop|single")
# For other operations, such as all_to_all and scatter, the ranks' sizes may rightly differ.
_EQUAL_SIZES = {"allreduce", "allgather", "broadcast", "reduce", "reducescatter", "transfer"}
# All that a signature is made from, within one group.
_SIGNED = attrgetter("operation", "sizes", "elements", "dtypes")

Calls = list[tuple[RecordedRank, Collective]]


class Signature(NamedTuple):
    """What must be equal on every rank."""

    operation: str
    size: int | str | None = None
    dtypes: frozenset[str] = frozenset()


def operation_of(call: Collective) -> str:
    if call.point_to_point:
        return "transfer"
    name = _VARIANT.sub("", call.operation.lower()) or call.operation.lower()
    return "barrier" if "barrier" in name else name


def signature(call: Collective) -> Signature:
    operation = operation_of(call)
    if operation not in _EQUAL_SIZES:
        return Signature(operation)
    size = call.elements[0] if call.elements else call.sizes
    return Signature(operation, size, frozenset(call.dtypes.split(", ")))


def differing_calls(group: RecordedGroup) -> list[Calls]:
    """Return the ranks and their calls, in one list for each signature. Empty if all the signatures are equal."""
    if len(set(map(_SIGNED, group.calls.values()))) < 2:
        return []
    named = [(rank, call) for rank, call in group.calls.items() if call.operation]
    # A log has no dtypes and calls a barrier an all-reduce, so it is compared only with other logs.
    by_source = grouped((group.is_counted or rank.has_entries, (rank, call)) for rank, call in named)
    for calls in (by_source.get(True, []), by_source.get(False, [])):
        alike: dict[Signature, Calls] = defaultdict(list)
        cache: dict[object, Signature] = {}
        for rank, call in calls:
            key = _SIGNED(call)
            if key not in cache:
                cache[key] = signature(call)
            alike[cache[key]].append((rank, call))
        if len(alike) > 1:
            return list(alike.values())
    return []
