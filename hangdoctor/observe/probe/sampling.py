"""The operations of one sample. Safe reads come first, and each result is sent before the next operation begins."""

import dataclasses
from collections.abc import Iterator

from msgspec.structs import replace

from hangdoctor.model import ProcessSample
from hangdoctor.observe.job.discovery import Member
from hangdoctor.observe.memory.reader import Memory
from hangdoctor.observe.probe import messages, scheduler_tasks
from hangdoctor.observe.probe.collectives import CollectivesProbe
from hangdoctor.observe.probe.messages import Reading, Request, TaskReading, Update
from hangdoctor.observe.probe.process import ProcessProbe
from hangdoctor.observe.probe.python import PythonProbe
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Operation


class _Probes:
    """The probes of one process, and the sample that they are taking."""

    def __init__(self, member: Member) -> None:
        self._probe = ProcessProbe(member)
        self.python = PythonProbe(self._probe)
        self._collectives = CollectivesProbe(self._probe)
        self._sample = ProcessSample()
        self._tasks: list[TaskReading] | None = None

    def _reading(self) -> Reading:
        probe, tasks = self._probe, self._tasks or []
        threads = list(probe.threads.values())
        return Reading(probe.process, self._sample, threads, probe.gaps, tasks=tasks, variables=probe.variables)

    def read(self, request: Request, stat: procfs.Stat) -> Iterator[Reading | Operation]:
        probe = self._probe
        probe.gaps, probe.variables, self._tasks = [], set(), None
        self._sample = probe.read_proc(stat, request)
        yield self._reading()
        if stat.ended or messages.MEMORY in request.skip:
            return
        memory = Memory(probe.task)
        yield Operation(messages.MEMORY)
        self._sample = probe.read_memory(memory, self._sample)
        scheduler_tasks.read_place(probe)
        yield self._reading()
        if not probe.readable or scheduler_tasks.is_daemon(probe):
            return
        if messages.NATIVE not in request.skip:
            yield Operation(messages.NATIVE)
            probe.read_native(memory)
            yield self._reading()
        if probe.process.python and messages.PYTHON not in request.skip:
            yield Operation(messages.PYTHON)
            self.python.read_stacks(memory, request)
            yield self._reading()
        if messages.LOCKS not in request.skip:
            yield from self._read_locks_and_state(request)
        if request.in_job and messages.COLLECTIVES not in request.skip and self._collectives.may_be_rank():
            yield Operation(messages.COLLECTIVES)
            self._sample, records = self._collectives.read(self._sample, request.slots)
            yield dataclasses.replace(self._reading(), records=records)

    def _read_locks_and_state(self, request: Request) -> Iterator[Reading | Operation]:
        yield Operation(messages.LOCKS)
        python = self.python.read_frames()
        self._sample = self.python.read_locks(python, self._sample)
        if python:
            scheduler_tasks.read_work(self._probe, python)
        yield self._reading()
        if python and request.compared and messages.STATE not in request.skip:
            yield Operation(messages.STATE)
            self.python.read_loop_states(python, request.salt)
            yield self._reading()
        if python and messages.TASKS not in request.skip and self.python.tasks.may_have_tasks(python):
            yield Operation(messages.TASKS)
            python.objects.memory.forget()
            self._tasks = self.python.read_tasks(python, request)
            self._sample = replace(self._sample, has_tasks=self._tasks is not None)
            yield self._reading()


_probes: dict[Member, _Probes] = {}


def sample_process(request: Request) -> Iterator[Update | Operation]:
    """Yield one sample in parts, or nothing if the process is gone or its PID has been reused."""
    member = request.member
    yield Operation("/proc")
    stat = procfs.stat(member.pid)
    if stat is None or stat.started != member.started:
        return
    if member not in _probes:
        _probes[member] = _Probes(member)
    try:
        yield from messages.as_updates(_probes[member].read(request, stat))
    finally:
        _probes[member].python.forget()
