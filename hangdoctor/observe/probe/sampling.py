"""The operations of one sample. Safe reads come first, and each result is sent before the next operation begins."""

import dataclasses
from collections.abc import Iterator

from msgspec.structs import replace

from hangdoctor.observe.cpython.locks import Python
from hangdoctor.observe.job.discovery import Member
from hangdoctor.observe.linux.threads import note_wakeup
from hangdoctor.observe.memory.reader import Memory
from hangdoctor.observe.probe import messages, scheduler_tasks, worker_names
from hangdoctor.observe.probe.collectives import CollectivesProbe
from hangdoctor.observe.probe.communicators import CommunicatorsProbe
from hangdoctor.observe.probe.messages import Reading, Request, Update
from hangdoctor.observe.probe.process import ProcessProbe
from hangdoctor.observe.probe.python import PythonProbe
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Operation


class _Probes:
    """The probes of one process. They last between samples."""

    def __init__(self, member: Member, began: float) -> None:
        self.began = began
        self._probe = ProcessProbe(member)
        self.python = PythonProbe(self._probe)
        self._collectives = CollectivesProbe(self._probe)
        self._communicators = CommunicatorsProbe(self._probe)

    def read(self, request: Request, stat: procfs.Stat) -> Iterator[Reading | Operation]:
        probe = self._probe
        probe.gaps, probe.variables = [], set()
        sample = probe.read_proc(stat, request)
        reading = Reading(probe.process, sample, list(probe.threads.values()), probe.gaps)
        for name in self._operations(request, stat, reading):
            yield dataclasses.replace(reading, process=probe.process, variables=probe.variables)
            yield Operation(name)
        yield dataclasses.replace(reading, process=probe.process, variables=probe.variables)

    def _operations(self, request: Request, stat: procfs.Stat, reading: Reading) -> Iterator[str]:
        """Fill in the reading, and yield each operation's name before it begins."""
        probe = self._probe
        if stat.ended or messages.MEMORY in request.skip:
            return
        yield messages.MEMORY
        memory = Memory(probe.task)
        reading.sample = probe.read_memory(memory, reading.sample)
        scheduler_tasks.read_place(probe)
        if not probe.readable or (probe.process.pool and probe.process.pool.is_daemon):
            return
        if messages.NATIVE not in request.skip:
            yield messages.NATIVE
            probe.read_native(memory)
        if probe.process.python and messages.PYTHON not in request.skip:
            yield messages.PYTHON
            self.python.read_stacks(memory, request)
            for thread in probe.threads.values():
                note_wakeup(probe.pid, thread)
        if messages.LOCKS not in request.skip:
            yield messages.LOCKS
            python = self.python.read_frames()
            reading.sample = self.python.read_locks(python, reading.sample)
            if python:
                yield from self._python_operations(request, python, reading)
        if request.in_job and messages.COLLECTIVES not in request.skip and self._collectives.may_be_rank():
            yield messages.COLLECTIVES
            reading.sample, reading.records = self._collectives.read(reading.sample, request.slots)
        if request.in_job and messages.COMMUNICATORS not in request.skip and self._communicators.has_nccl():
            yield messages.COMMUNICATORS
            reading.sample, reading.nccl = self._communicators.read(reading.sample, request.nccl or {})

    def _python_operations(self, request: Request, python: Python, reading: Reading) -> Iterator[str]:
        scheduler_tasks.read_work(self._probe, python)
        worker_names.read_name(self._probe, python)
        if request.compared and messages.STATE not in request.skip:
            yield messages.STATE
            self.python.read_loop_states(python, request)
        if messages.TASKS not in request.skip and self.python.tasks.may_have_tasks(python):
            yield messages.TASKS
            python.objects.memory.forget()
            tasks = self.python.read_tasks(python, request)
            reading.tasks, left_out = tasks or [], len(self.python.tasks.left_out)
            reading.sample = replace(reading.sample, has_tasks=tasks is not None, tasks_left_out=left_out)


_probes: dict[Member, _Probes] = {}


def sample_process(request: Request) -> Iterator[Update | Operation]:
    """Yield one sample in parts, or nothing if the process is gone or its PID has been reused."""
    member = request.member
    yield Operation("thread states")
    stat = procfs.stat(member.pid)
    if stat is None or stat.started != member.started:
        return
    # A kept worker begins each capture afresh, since some things are only sent in the sample that first reads them.
    if any(probes.began != request.began for probes in _probes.values()):
        _probes.clear()
    if member not in _probes:
        _probes[member] = _Probes(member, request.began)
    try:
        yield from messages.as_updates(_probes[member].read(request, stat))
    finally:
        _probes[member].python.forget()
