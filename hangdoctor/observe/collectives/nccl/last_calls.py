"""A communicator's newest collectives. From 2.27 each launch's plan waits in a queue, which every 11th call empties."""

import struct
from collections.abc import Iterator

from hangdoctor.model import LaunchedCall
from hangdoctor.observe.collectives.nccl.layout import OPERATIONS, PlanLayout
from hangdoctor.observe.memory.reader import Memory, Unreadable

# ncclDataType_t.
_DTYPES = (
    "int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64", "bfloat16",
    "float8e4m3", "float8e5m2",
)  # fmt: skip
# `comm` and `persistent` of struct ncclKernelPlan.
_PLAN = struct.Struct("<16xQ8xB")
# `func`, `count` and `datatype` of struct ncclTaskColl.
_TASK = struct.Struct("<8xI20xQ4xI")
_MOST_LINKED, _MOST_KEPT = 256, 12
_MOST_ELEMENTS = 1 << 40


def _linked(memory: Memory, head: int) -> Iterator[int]:
    """Yield the items of a queue whose links are their first words. The queue's second word must be its last item."""
    item, last = memory.words(head, 2)
    previous = 0
    for _ in range(_MOST_LINKED):
        if not item:
            break
        yield item
        previous, item = item, memory.word(item)
    if item or previous != last:
        raise Unreadable(head)


def read_last_calls(memory: Memory, communicator: int, layout: PlanLayout) -> tuple[LaunchedCall, ...]:
    """Return the calls, oldest first, or raise Unreadable."""
    tasks: list[int] = []
    for plan in _linked(memory, communicator + layout.queue):
        owner, of_graph = _PLAN.unpack(memory.read(plan, _PLAN.size))
        if owner != communicator or of_graph > 1 or len(tasks) > _MOST_LINKED:
            raise Unreadable(plan)
        # A graph's plan joins the queue when the graph is destroyed, and is in no count of launches.
        if not of_graph:
            tasks += _linked(memory, plan + layout.tasks)
    return tuple(_read_call(memory, task) for task in tasks[-_MOST_KEPT:])


def _read_call(memory: Memory, task: int) -> LaunchedCall:
    kind, elements, dtype = _TASK.unpack(memory.read(task, _TASK.size))
    if kind >= len(OPERATIONS) or dtype >= len(_DTYPES) or not 0 < elements < _MOST_ELEMENTS:
        raise Unreadable(task)
    return LaunchedCall(OPERATIONS[kind], elements, _DTYPES[dtype])
