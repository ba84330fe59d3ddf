"""The steps of one sample. Safe reads come first, and each step's result is sent before the next step begins."""

import dataclasses
from collections.abc import Iterator

from msgspec.structs import replace

from hangdoctor.observe.job.discovery import Member
from hangdoctor.observe.memory.reader import Memory
from hangdoctor.observe.probe import scheduler_tasks
from hangdoctor.observe.probe.collectives import CollectivesProbe
from hangdoctor.observe.probe.frame_waits import read_frame_waits
from hangdoctor.observe.probe.messages import (
    COLLECTIVES,
    LOCKS,
    MEMORY,
    NATIVE,
    PYTHON,
    STATE,
    TASKS,
    Reading,
    Request,
    TaskReading,
    Update,
    as_updates,
)
from hangdoctor.observe.probe.process import ProcessProbe
from hangdoctor.observe.probe.python import PythonProbe
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Step

_probes: dict[Member, tuple[ProcessProbe, PythonProbe, CollectivesProbe]] = {}


def sample_process(request: Request) -> Iterator[Update | Step]:
    """Sends nothing for a process that is gone, or whose PID now belongs to another."""
    member = request.member
    yield Step("/proc")
    if (stat := procfs.stat(member.pid)) is None or stat.started != member.started:
        return
    if member not in _probes:
        probe = ProcessProbe(member)
        _probes[member] = probe, PythonProbe(probe), CollectivesProbe(probe)
    probe, python_probe, collectives_probe = _probes[member]
    try:
        yield from as_updates(_steps(request, stat, probe, python_probe, collectives_probe))
    finally:
        python_probe.forget()


def _steps(
    request: Request,
    stat: procfs.Stat,
    probe: ProcessProbe,
    python_probe: PythonProbe,
    collectives_probe: CollectivesProbe,
) -> Iterator[Reading | Step]:
    probe.gaps, probe.variables = [], set()
    sample = probe.read_proc(stat, request)

    tasks: list[TaskReading] | None = None

    def reading() -> Reading:
        threads = list(probe.threads.values())
        return Reading(probe.process, sample, threads, probe.gaps, tasks=tasks or [], variables=probe.variables)

    yield reading()
    if stat.ended or MEMORY in request.skip:
        return
    memory = Memory(probe.task)
    yield Step(MEMORY)
    sample = probe.read_memory(memory, sample)
    scheduler_tasks.read_place(probe)
    yield reading()
    if not probe.readable or scheduler_tasks.is_daemon(probe):
        return
    if NATIVE not in request.skip:
        yield Step(NATIVE)
        probe.read_native(memory)
        yield reading()
    if probe.process.python and PYTHON not in request.skip:
        yield Step(PYTHON)
        python_probe.read_stacks(memory, request)
        yield reading()
    if LOCKS not in request.skip:
        yield Step(LOCKS)
        python = python_probe.read_frames()
        if python and not probe.shows_calls:
            read_frame_waits(probe, python)
        sample = python_probe.read_locks(python, sample)
        if python:
            scheduler_tasks.read_work(probe, python)
        yield reading()
        if python and request.compared and STATE not in request.skip:
            yield Step(STATE)
            python_probe.read_loop_states(python, request.salt)
            yield reading()
        if python and TASKS not in request.skip and python_probe.tasks.may_have_tasks(python):
            yield Step(TASKS)
            python.objects.memory.forget()
            tasks = python_probe.read_tasks(python, request)
            sample = replace(sample, has_tasks=tasks is not None)
            yield reading()
    if request.in_job and COLLECTIVES not in request.skip and collectives_probe.may_be_rank():
        yield Step(COLLECTIVES)
        sample, records = collectives_probe.read(sample, request.slots)
        yield dataclasses.replace(reading(), records=records)
