"""Samples one process, inside a worker. Safe reads come first, and each step's result is sent before the next."""

import contextlib
import os
import platform
import pwd
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from hangdoctor.model import Exit, Frame, Gap, GapKind, Process, ProcessSample
from hangdoctor.observe.cpython import interpreter, pyspy, values, wakers
from hangdoctor.observe.cpython.line_numbers import line_of
from hangdoctor.observe.cpython.locks import LockReader, Python
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.cpython.semaphores import SemaphoreReader
from hangdoctor.observe.job.discovery import Member
from hangdoctor.observe.linux import control_groups, syscalls
from hangdoctor.observe.linux.descriptors import Descriptors
from hangdoctor.observe.linux.environment import allowed_environment, command_of, inline_program, maps_of
from hangdoctor.observe.linux.threads import ThreadReading, read_thread
from hangdoctor.observe.memory.reader import Maps, Memory, Unreadable
from hangdoctor.observe.native import perf
from hangdoctor.observe.native.unwind import Registers, Unwinder
from hangdoctor.observe.probe.loop_state import StateProbe
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Step

MEMORY, NATIVE, PYTHON, LOCKS = "command line and memory", "native stacks", "Python stacks", "lock holders"
STATE = "the state of its loops"
RUNNING_NATIVE = "the native stack of a running thread"
_NOTABLE = ("/libcuda.so", "/libnccl", "/libgomp", "/libiomp", "/libmpi", "/libtorch_cuda.", "/dev/nvidia")
_MOST_SAMPLED_RUNNERS = 3
_MOST_REACH_WALKS = 32


class Request(NamedTuple):
    member: Member
    number: int
    began: float
    in_job: bool
    skip: frozenset[str]
    py_spy: str | None
    salt: bytes
    compared: bool
    """Whether there will be another sample to compare this one with."""


@dataclass
class Reading:
    process: Process
    sample: ProcessSample
    threads: list[ThreadReading]
    gaps: list[Gap] = field(default_factory=list)


class _Probe:
    def __init__(self, member: Member) -> None:
        self.pid = self.task = member.pid
        self.process = Process(self.pid)
        self.threads: dict[int, ThreadReading] = {}
        self.own_tids: dict[int, int] = {}
        self.semaphores = SemaphoreReader()
        self.states = StateProbe(self.pid)
        self.thread_states: dict[int, int] = {}
        self.maps = Maps("")
        self.unwinder = Unwinder(self.maps)
        self.runtime: interpreter.Runtime | None = None
        self.program: tuple[str, str] | None = None
        self.readable = True
        self.python_tids: set[int] = set()
        self.awaited: set[wakers.Awaited] = set()
        self.gaps: list[Gap] = []

    def gap(self, kind: GapKind, what: str, why: str, remedy: str | None = None) -> None:
        self.gaps.append(Gap(kind, what, why, pid=self.pid, remedy=remedy))

    def read_proc(self, stat: procfs.Stat, request: Request) -> ProcessSample:
        status = procfs.fields(f"/proc/{self.pid}/status")
        tids = procfs.numbered_entries(f"/proc/{self.pid}/task")
        found = (read_thread(self.pid, tid, request.number, self.threads.get(tid)) for tid in tids)
        self.threads = {thread.tid: thread for thread in found if thread}
        if all(thread.sample.runs is None for thread in self.threads.values()) and not stat.ended:
            self.gap("unsupported", "scheduler counts", "this kernel has no schedstat, so any thread may have run")
        self.task = procfs.live_task(self.pid) if stat.state == "Z" else self.pid
        self.own_tids = {tid: tid for tid in self.threads}
        if len(status.get("NSpid", "").split()) > 1:
            levels = {tid: procfs.fields(f"/proc/{self.pid}/task/{tid}/status").get("NSpid") for tid in self.threads}
            self.own_tids = {int(ids.split()[-1]): tid for tid, ids in levels.items() if ids}
        self.process = replace(
            self.process,
            parent=stat.parent,
            name=stat.name,
            user=self.process.user or _user_name(status.get("Uid", "")),
            age_s=round(stat.age_s, 2),
            in_job=request.in_job,
            forked=stat.forked,
            exit=Exit(_exit_status(stat.wait_status), self.pid) if stat.ended else None,
            oom_kills=control_groups.oom_kills(self.pid) if request.number == 0 else self.process.oom_kills,
        )
        return ProcessSample(
            request.number,
            round(time.monotonic() - request.began, 3),
            stat.state,
            stat.resident_bytes,
            tracer=int(status.get("TracerPid", 0)) or None,
            frozen=control_groups.is_frozen(self.pid),
        )

    def read_memory(self, memory: Memory, sample: ProcessSample) -> ProcessSample:
        program = (procfs.link(f"/proc/{self.task}/exe"), self.process.name or "")
        if program != self.program:
            self.program = program
            self._identify(memory, program[0])
        elif (main := self.threads.get(self.pid)) and main.ran:
            self._read_maps()
        descriptors = Descriptors(self.task)
        for thread in self.threads.values():
            if thread.raw_call:
                seen = thread.sample
                call = syscalls.describe(thread.raw_call, memory, descriptors, seen.wchan or "", seen.asleep_s or 0)
                thread.sample = replace(seen, call=call)
        files = descriptors.all()
        self.process = replace(self.process, files=files)
        counts = [file.socket.received for file in files if file.socket and file.socket.received is not None]
        return replace(sample, socket_bytes=sum(counts) if counts else None)

    def _identify(self, memory: Memory, executable: str) -> None:
        self._read_maps()
        try:
            procfs.read_bytes(f"/proc/{self.task}/syscall")
        except PermissionError:
            self.readable = False
            self.gap("denied", "stacks and memory", "there is no right to trace it")
        except OSError:
            pass
        stack = next(iter(self.maps.containing("[stack]")), None)
        if self.readable and stack and (why := memory.refusal(stack.end - 1)):
            remedy = "allow that call: with Docker, --cap-add SYS_PTRACE"
            self.gap("denied", "its memory", f"process_vm_readv is refused ({why})", remedy)
        self.runtime = interpreter.find_runtime(memory, self.maps, executable)
        looks_like_python = "python" in os.path.basename(executable) or self.maps.containing("/libpython")
        self.process = replace(
            self.process,
            command=command_of(self.task),
            environment=allowed_environment(self.task, self.maps) if self.process.in_job else None,
            python=self.runtime.version if self.runtime else "unknown" if looks_like_python else None,
            libraries=tuple(sorted({os.path.basename(each.path) for each in self.maps.containing(*_NOTABLE)})),
        )

    def _read_maps(self) -> None:
        self.maps = maps_of(self.task)
        self.unwinder = Unwinder(self.maps)

    def read_native(self, memory: Memory) -> None:
        if platform.machine() != "x86_64":
            self.gap("unsupported", NATIVE, "they are read without a pause on x86-64 only", "add --pause")
            return
        runners = 0
        for thread in self.threads.values():
            if thread.ran and thread.raw_call:
                thread.native = self.unwinder.unwind(memory, Registers(thread.raw_call.sp, thread.raw_call.pc))
            elif thread.sample.state == "R" and self.process.python and runners < _MOST_SAMPLED_RUNNERS:
                runners += 1
                try:
                    registers = perf.sample_registers(thread.tid)
                except ProcessLookupError:
                    continue
                except OSError as error:
                    self.gap("unsupported", RUNNING_NATIVE, f"perf events: {error.strerror}")
                    continue
                thread.native = self.unwinder.unwind(memory, registers) if registers else None

    def _stays_native(self, thread: ThreadReading) -> bool:
        """Threads such as gloo's wake all the time and never enter Python, so they call for no new dump."""
        outside_python = bool(thread.native) and all("Py" not in frame.function for frame in thread.native or ())
        return outside_python and bool(self.python_tids) and thread.tid not in self.python_tids

    def _file(self, name: str) -> str:
        inline = inline_program(self.process.command) if name == "<string>" else None
        return inline[0] if inline else name

    def read_python(self, memory: Memory, request: Request) -> None:
        changed = [each for each in self.threads.values() if each.ran and not self._stays_native(each)]
        if not changed:
            return
        if request.py_spy is None:
            self.gap("failed", PYTHON, "py-spy was not found", pyspy.INSTALL)
            return
        try:
            dump = pyspy.dump(request.py_spy, self.task, any(each.sample.state == "R" for each in changed))
        except pyspy.PySpyFailed as error:
            self.gap("failed", PYTHON, str(error))
            return
        for spied in dump:
            spied.frames[:] = [replace(each, filename=self._file(each.filename)) for each in spied.frames]
            # py-spy 0.4.4 gives no tid before 3.11 without pausing, and in a PID namespace gives that namespace's.
            own_tid = spied.os_thread_id or interpreter.tid_of(memory, spied.thread_id)
            if own_tid not in self.own_tids and interpreter.uses_known_libc(self.maps):
                own_tid = interpreter.tid_of(memory, spied.thread_id)
            tid = self.own_tids.get(own_tid) or (self.pid if spied.thread_name == "MainThread" else 0)
            if (thread := self.threads.get(tid)) and spied.frames:
                thread.ident, thread.name, thread.python = spied.thread_id, spied.thread_name, spied.stack()
                found = pyspy.local_values(spied.frames, request.salt)
                thread.sample = replace(thread.sample, values=found, has_gil=spied.owns_gil)
                self.python_tids.add(tid)

    def read_locks(self, memory: Memory, python: Python | None, sample: ProcessSample) -> ProcessSample:
        if interpreter.uses_known_libc(self.maps):
            locks = LockReader(memory, self.maps, self.own_tids, self.runtime, python)
            for thread in self.threads.values():
                if thread.raw_call and (futex := thread.raw_call.futex()):
                    thread.sample = replace(thread.sample, lock=locks.awaited(thread.tid, futex))
        if python is None:
            return sample
        objects, lock_file, ended = python.objects, None, set(self.process.ended_children)
        for tid, frames in python.frames.items():
            thread = self.threads[tid]
            if thread.python is None:
                if thread.sample.state == "R" and tid in self.python_tids:
                    continue  # its frames change too fast for py-spy, and so for us
                thread.python = tuple(Frame(each.function, each.file, line_of(objects, each)) for each in frames[::-1])
            known = tuple(value for value in thread.sample.values if not value.shared)
            known += tuple(values.read_values(objects, frames, thread.python, known))
            if thread.sample.state == "R":
                known = values.reread_numbers(objects, frames, thread.python, known)
            thread.sample = replace(thread.sample, values=known)
            lock_file = lock_file or values.awaited_lock_file(objects, frames)
            if tid == self.pid and thread.ran:
                ended |= values.ended_children(objects, frames)
        self.process = replace(self.process, ended_children=tuple(sorted(ended, key=lambda each: each.pid or 0)))
        self._read_reach(python)
        return replace(
            sample,
            semaphores=self.semaphores.held(python, self.maps, self.own_tids),
            awaited_file=Descriptors(self.task).at_path(lock_file) if lock_file else None,
        )

    def read_frames(self, memory: Memory) -> Python | None:
        if self.runtime is None:
            return None
        try:
            objects = Objects(memory, interpreter.layout_for(self.runtime, self.maps))
        except interpreter.Unsupported as reason:
            self.gap("unsupported", LOCKS, f"{reason}, so they are inferred from the source")
            self.gap("unsupported", STATE, f"{reason}, so no loop can be shown to be stuck")
            return None
        frames = {}
        self.thread_states = interpreter.thread_states(objects, self.runtime)
        for ident in self.thread_states:
            if (tid := self.own_tids.get(interpreter.tid_of(memory, ident))) and (found := self.frames(objects, ident)):
                self.threads[tid].ident = ident
                frames[tid] = found
        return Python(objects, frames)

    def frames(self, objects: Objects, ident: int) -> list[interpreter.PythonFrame]:
        found = interpreter.frames_of_thread(objects, self.thread_states[ident]) if ident in self.thread_states else []
        return [each._replace(file=self._file(each.file)) for each in found]

    def _read_reach(self, python: Python) -> None:
        awaited = set()
        for tid, frames in python.frames.items():
            lock = self.threads[tid].sample.lock
            if found := wakers.awaited_object(python.objects, frames):
                awaited.add(found)
            elif lock and lock.kind == "lock" and not lock.holder and not frames[-1].file.endswith("threading.py"):
                awaited.add(wakers.Awaited(lock.address, frozenset()))
        for tid, frames in list(python.frames.items())[: _MOST_REACH_WALKS if awaited else 0]:
            thread = self.threads[tid]
            if thread.ran or awaited != self.awaited:
                with contextlib.suppress(Unreadable):
                    thread.sample = replace(thread.sample, serves=wakers.served(python.objects, frames, awaited))
        self.awaited = awaited


_probes: dict[Member, _Probe] = {}


def sample_process(request: Request) -> Iterator[Reading | Step]:
    """Sends nothing for a process that is gone, or whose PID now belongs to another."""
    member = request.member
    yield Step("/proc")
    if (stat := procfs.stat(member.pid)) is None or stat.started != member.started:
        return
    probe = _probes.setdefault(member, _Probe(member))
    probe.gaps = []
    sample = probe.read_proc(stat, request)

    def reading() -> Reading:
        return Reading(probe.process, sample, list(probe.threads.values()), probe.gaps)

    yield reading()
    if stat.ended or MEMORY in request.skip:
        return
    memory = Memory(probe.task)
    yield Step(MEMORY)
    sample = probe.read_memory(memory, sample)
    yield reading()
    if not probe.readable:
        return
    if NATIVE not in request.skip:
        yield Step(NATIVE)
        probe.read_native(memory)
        yield reading()
    if probe.process.python and PYTHON not in request.skip:
        yield Step(PYTHON)
        probe.read_python(memory, request)
        yield reading()
    if LOCKS not in request.skip:
        yield Step(LOCKS)
        memory = Memory(probe.task)
        python = probe.read_frames(memory)
        sample = probe.read_locks(memory, python, sample)
        yield reading()
        if python and request.compared and STATE not in request.skip:
            yield Step(STATE)
            changed = [probe.threads[tid] for tid in python.frames if probe.threads[tid].ran]
            probe.states.read(probe.task, python.objects, changed, probe.frames, request.salt)
            yield reading()


def _user_name(ids: str) -> str | None:
    if not ids:
        return None
    try:
        return pwd.getpwuid(int(ids.split()[0])).pw_name
    except KeyError:
        return ids.split()[0]


def _exit_status(wait_status: int) -> int:
    return -(wait_status & 0x7F) or wait_status >> 8 & 0xFF
