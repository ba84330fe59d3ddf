"""The numbers of a frame that is running. Its objects are freed and reused between one read and the next."""

import contextlib
from collections import Counter
from itertools import groupby

from hangdoctor.observe.cpython.interpreter import PythonFrame, names_used, variable_slots
from hangdoctor.observe.cpython.objects import POINTER_BITS, Objects
from hangdoctor.observe.memory.reader import Unreadable

_READS = 24
_MOST_SLOTS = 32
# A racing read may find the number's memory reused for one of the loop's temporary results. These are few, so a
# variable that shows more distinct values than this is really changing.
_MOST_TEMPORARIES = 6

Number = int | float


def _best_value(readings: list[Number]) -> Number | None:
    """Return a value that changes between samples if, and only if, the variable does, or None if that is unclear."""
    counts = Counter(readings)
    if len(counts) > _MOST_TEMPORARIES:
        # Temporary results repeat, so the rarest value is the likeliest to be the variable's own.
        return min(reversed(readings), key=counts.__getitem__)
    flickers = len(list(groupby(readings))) > len(counts) + 2
    return None if flickers or len(readings) < _READS // 4 else counts.most_common(1)[0][0]


def _slots(objects: Objects, frame: PythonFrame) -> dict[str, int]:
    own, used = variable_slots(objects, frame), names_used(objects, frame.code)
    shared = objects.slots(objects.field(frame.address, "frame_globals"))
    return own | {name: slot for name, slot in shared.items() if name in used and name not in own}


def running_numbers(objects: Objects, frame: PythonFrame) -> dict[str, Number | None]:
    """Return the numbers in a frame's locals, and in the globals that it uses."""
    numbers = {}
    for name, slot in list(_slots(objects, frame).items())[:_MOST_SLOTS]:
        readings: list[Number] = []
        for attempt in range(_READS):
            with contextlib.suppress(Unreadable):
                if (number := objects.number_now(slot)) is not None:
                    readings.append(number)
            if attempt == _READS // 4 and not readings:
                break
        if readings:
            numbers[name] = _best_value(readings)
    # Another call may have taken the frame's place meanwhile.
    code = objects.memory.read_fresh(frame.address + objects.layout["frame_code"], 8)
    return numbers if int.from_bytes(code, "little") & POINTER_BITS == frame.code else {}
