"""Lists a process's asyncio tasks, from the tables that `asyncio.all_tasks()` reads."""

import contextlib
import struct
from collections.abc import Iterator

from hangdoctor.observe.cpython import modules
from hangdoctor.observe.cpython.interpreter import Runtime
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.memory.reader import Maps, Unreadable

MOST_TASKS = 50_000
_MOST_THREADS = 20_000
_DEBUG_OFFSETS = struct.Struct("<13Q")


class Registry:
    """asyncio's tables, found once for a process. Creating it raises KeyError while asyncio is not imported."""

    def __init__(self, objects: Objects, runtime: Runtime, maps: Maps) -> None:
        (module,) = modules.look_up(objects, modules.sys_modules(objects, runtime) or 0, "asyncio.tasks")
        names = objects.named(modules.globals_of(objects, module))
        self._runtime = runtime
        self.task_size = objects.field(names["_CTask"], "tp_basicsize")
        # The weak set was renamed in 3.12, which also brought eager tasks.
        self._weak_set = names.get("_scheduled_tasks") or names["_all_tasks"]
        self._eager_set = names.get("_eager_tasks")
        self._list_offsets = self._find_list_offsets(objects, maps) if objects.minor >= 14 else None

    def _find_list_offsets(self, objects: Objects, maps: Maps) -> tuple[int, int, int]:
        """Return the offsets of 3.14's linked lists of tasks, which _asyncio publishes in a section with no symbol."""
        size = self.task_size
        for mapping in maps.containing("/_asyncio.") or maps.containing(self._runtime.module.name):
            if mapping.permissions != "rw-p":
                continue
            data, start = objects.memory.read_fresh(mapping.start, mapping.end - mapping.start), -1
            while 0 <= (start := data.find(struct.pack("<Q", size), start + 1)) <= len(data) - _DEBUG_OFFSETS.size:
                offsets = _DEBUG_OFFSETS.unpack_from(data, start)
                _, *fields, interpreter_size, in_interpreter, thread_size, loop, running, in_thread = offsets
                fits = 0 < in_interpreter < interpreter_size and 0 < loop < running < in_thread < thread_size
                if fits and all(0 < field < size for field in fields):
                    return fields[-1], in_interpreter, in_thread
        raise Unreadable(0)

    def _linked(self, objects: Objects, node_at: int, in_interpreter: int, in_thread: int) -> Iterator[int]:
        interpreter = objects.field(self._runtime.start, "interpreters")
        heads, state = [interpreter + in_interpreter], objects.field(interpreter, "threads")
        while state and len(heads) < _MOST_THREADS:
            heads.append(state + in_thread)
            state = objects.field(state, "thread_next")
        seen = set(heads)
        for node in heads:
            # A task may be freed as it is read, which cuts its list short.
            with contextlib.suppress(Unreadable):
                while (node := objects.memory.word(node)) not in seen and len(seen) <= MOST_TASKS + len(heads):
                    seen.add(node)
                    yield node - node_at

    def tasks(self, objects: Objects) -> list[int]:
        """Return the tasks. Up to 3.13 a finished task stays listed for as long as anything refers to it."""
        references = objects.members(objects.attributes(self._weak_set).get("data", 0))
        targets = objects.memory.gather([reference + objects.header for reference in references], 8)
        tasks = memoryview(targets).cast("Q").tolist()
        tasks += objects.members(self._eager_set) if self._eager_set else ()
        tasks += self._linked(objects, *self._list_offsets) if self._list_offsets else ()
        return list(dict.fromkeys(tasks))
