"""Ray's ids of tasks and actors, from the Cython objects that hold them (Ray 2.61, _raylet.pxd and common/id.h)."""

import struct

from hangdoctor.model import PoolTask
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.memory import cxx

# After the object's header come Cython's table of methods and the id's cached hash.
_ID_AT = 16
# An object's id begins with its task's id. A task's id ends with its actor's, and an actor's ends with its job's.
_JOB_SIZE, _ACTOR_SIZE, _TASK_SIZE = 4, 16, 24
_NO_ACTOR = b"\xff" * (_ACTOR_SIZE - _JOB_SIZE)
_MOST_REFERENCES = 64


def _id(objects: Objects, address: int, size: int) -> bytes:
    return objects.memory.read(address + objects.header + _ID_AT, size)


def _task(objects: Objects, address: int) -> PoolTask:
    task = _id(objects, address, _TASK_SIZE)
    actor = task[-_ACTOR_SIZE:]
    return PoolTask(task.hex(), None if actor.startswith(_NO_ACTOR) else actor.hex())


def job_of(task_or_actor: str) -> str:
    return task_or_actor[-2 * _JOB_SIZE :]


def owing_task(objects: Objects, address: int) -> PoolTask | None:
    """Return the task that is to produce an ObjectRef, or a generator of ObjectRefs."""
    if objects.type_name(address) == "ObjectRefGenerator":
        address = objects.follow(address, "_generator_ref") or 0
    return _task(objects, address) if objects.type_name(address) == "ray.ObjectRef" else None


def actor_id(objects: Objects, address: int) -> str | None:
    return _id(objects, address, _ACTOR_SIZE).hex() if objects.type_name(address).endswith(".ActorID") else None


def tasks_on_stack(objects: Objects, stack: bytes) -> tuple[PoolTask, ...]:
    """Return the running tasks. No Python frame has their ids, but `execute_task` keeps a TaskID in a C variable."""
    pointers = list(filter(cxx.is_pointer, dict.fromkeys(memoryview(stack).cast("Q"))))
    heads = struct.iter_unpack("<2Q", objects.memory.gather(pointers, 16))
    # A stack also has stale pointers. A freed object has a link or zero in place of its count of references.
    return tuple(
        _task(objects, address)
        for address, (references, kind) in zip(pointers, heads, strict=False)
        if 0 < references <= _MOST_REFERENCES
        and cxx.is_pointer(kind)
        and objects.type_name(address) == "ray._raylet.TaskID"
    )
