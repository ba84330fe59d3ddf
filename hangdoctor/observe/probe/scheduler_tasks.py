"""A process's place under a scheduler such as Ray or Dask, and the tasks that its threads run and await."""

import contextlib

from msgspec.structs import replace

from hangdoctor.knowledge import scheduler_rows
from hangdoctor.knowledge.libraries import WorkRow
from hangdoctor.model import PoolWork
from hangdoctor.observe.cpython import ray_ids
from hangdoctor.observe.cpython.interpreter import PythonFrame, variable
from hangdoctor.observe.cpython.locks import Python
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.linux.threads import ThreadReading
from hangdoctor.observe.memory.reader import Unreadable
from hangdoctor.observe.probe.process import ProcessProbe

_MOST_AWAITED = 256
# A task's id was found within 20 KiB of the outer end of its thread's stack (Ray 2.61).
_STACK_BYTES = 48 << 10


def read_place(probe: ProcessProbe) -> None:
    process = probe.process
    if process.forked:
        return  # the files that it has open are its parent's
    if place := scheduler_rows.place_of(process.command, [file.path for file in process.files]):
        known = process.pool if process.pool and process.pool.job else place.member
        probe.process = replace(process, pool=known)


def _follow(objects: Objects, frame: PythonFrame, path: str | None) -> int:
    """Return the object at a dotted path that begins with a variable of the frame, or 0."""
    name, _, attributes = (path or "").partition(".")
    address = objects.unboxed(variable(objects, frame, name)) if name else 0
    return (objects.follow(address, attributes) or 0) if attributes else address


def _count(objects: Objects, frame: PythonFrame, path: str | None) -> int | None:
    number = objects.number(_follow(objects, frame, path))
    return number if isinstance(number, int) else None


def _with_row(work: PoolWork, objects: Objects, frame: PythonFrame, row: WorkRow) -> PoolWork:
    if objects.type_name(awaited := _follow(objects, frame, row.awaits)) == "list":
        tasks = (ray_ids.owing_task(objects, reference) for reference in objects.items(awaited)[:_MOST_AWAITED])
        is_cut = objects.length(awaited) > _MOST_AWAITED
        work = replace(work, awaits=tuple(dict.fromkeys(filter(None, tasks))), awaits_more=is_cut)
    if row.serves:
        taken, slots = _count(objects, frame, row.taken), _count(objects, frame, row.slots)
        work = replace(work, serves=True, taken=taken, slots=slots)
    return work


def _read_actor(probe: ProcessProbe, objects: Objects, frame: PythonFrame, row: WorkRow) -> None:
    if probe.process.pool and objects.type_name(actors := _follow(objects, frame, row.actors)) == "dict":
        for actor in filter(None, (ray_ids.actor_id(objects, key) for key, _ in objects.entries(actors))):
            member = replace(probe.process.pool, actor=actor, job=ray_ids.job_of(actor))
            probe.process = replace(probe.process, pool=member)


def _outer_stack(probe: ProcessProbe, objects: Objects, thread: ThreadReading) -> bytes:
    """Return the outer end of a thread's stack. glibc keeps the thread's descriptor there, at the address `ident`."""
    end, size = thread.ident or 0, _STACK_BYTES
    if thread.tid == probe.pid and (stacks := probe.maps.containing("[stack]")):
        # The main thread's stack begins with the environment, of any size, and is mapped as it grows.
        end, size = stacks[0].end, min(4 * _STACK_BYTES, stacks[0].end - stacks[0].start)
    return objects.memory.read_fresh(end - size, size)


def _work_of(
    probe: ProcessProbe, objects: Objects, thread: ThreadReading, frames: list[PythonFrame]
) -> PoolWork | None:
    work, is_between_tasks = None, False
    for frame in frames:
        if named_row := scheduler_rows.work_row(frame.file, frame.function):
            name, row = named_row
            work = _with_row(work if work and work.pool == name else PoolWork(name), objects, frame, row)
            _read_actor(probe, objects, frame, row)
            is_between_tasks = row.serves and frame is frames[-1]
    member = probe.process.pool
    runs_a_task = work and work.serves and not is_between_tasks
    if work and member and runs_a_task:
        work = replace(work, runs=ray_ids.tasks_on_stack(objects, _outer_stack(probe, objects, thread)))
        if work.runs and not member.job:
            probe.process = replace(probe.process, pool=replace(member, job=ray_ids.job_of(work.runs[0].id)))
    return work


def read_work(probe: ProcessProbe, python: Python) -> None:
    for tid, frames in python.frames.items():
        if (thread := probe.threads[tid]).ran:
            with contextlib.suppress(Unreadable):
                thread.sample = replace(thread.sample, work=_work_of(probe, python.objects, thread, frames))
