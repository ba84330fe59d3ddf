"""What can be read of a Python process: its stacks, variables, lock holders and loops."""

import contextlib
import dataclasses
from collections.abc import Iterable

from msgspec.structs import replace

from hangdoctor.formats.stacks.pyspy_json import SpyThread
from hangdoctor.model import Frame, ProcessSample, Stack
from hangdoctor.observe.cpython import (
    children,
    exceptions,
    frame_waits,
    interpreter,
    modules,
    pyspy,
    stacks,
    values,
    wakers,
)
from hangdoctor.observe.cpython.line_numbers import line_of
from hangdoctor.observe.cpython.locks import LockReader, Python
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.cpython.semaphores import SemaphoreReader
from hangdoctor.observe.linux.descriptors import Descriptors
from hangdoctor.observe.linux.environment import inline_program
from hangdoctor.observe.linux.threads import ThreadReading, shared
from hangdoctor.observe.memory.reader import Memory, Unreadable
from hangdoctor.observe.native import glibc
from hangdoctor.observe.probe.loop_state import LoopStateReader
from hangdoctor.observe.probe.messages import LOCKS, PYTHON, STATE, Request, TaskReading
from hangdoctor.observe.probe.origins import Origins
from hangdoctor.observe.probe.process import ProcessProbe
from hangdoctor.observe.probe.tasks import TaskProbe
from hangdoctor.system import procfs

_MOST_WAKER_SEARCHES = 32
# Beyond this many threads, py-spy's speed outweighs its start-up time.
_FEW_THREADS = 64

# py-spy spends most of a dump on the interpreter's symbols, again for each process. So once it has confirmed our own
# reading of an interpreter, that reading serves for the interpreter's other processes. The keys are device and inode.
_confirmed: set[tuple[str, int]] = set()


def _any_running(threads: Iterable[ThreadReading]) -> bool:
    return any(thread.sample.state == "R" for thread in threads)


def _add_values(objects: Objects, thread: ThreadReading, frames: list[interpreter.PythonFrame], stack: Stack) -> None:
    """Add the values that py-spy does not show to the thread's sample, and the timeout of its wait."""
    known = tuple(value for value in thread.sample.values if not value.shared)
    known += tuple(values.read_values(objects, frames, stack, known))
    if thread.sample.state == "R":
        known = values.reread_numbers(objects, frames, stack, known)
    thread.sample = replace(thread.sample, values=known)
    if thread.ran and thread.sample.state == "S":
        with contextlib.suppress(Unreadable):
            thread.sample = replace(thread.sample, timeout_s=frame_waits.given_timeout_s(objects, frames))


def _read_frame_waits(probe: ProcessProbe, python: Python, locks: LockReader) -> None:
    """Read each sleeping thread's lock and timeout from its Python frames, because gVisor shows no system calls."""
    objects = python.objects
    for tid, frames in python.frames.items():
        if (thread := probe.threads[tid]).sample.state != "S":
            continue
        with contextlib.suppress(Unreadable):
            entering = frame_waits.lock_being_entered(objects, frames[-1])
            lock = locks.first_lock(objects, [entering]) if entering else None
            # A thread never waits for an RLock that it holds.
            if lock and (lock.kind, lock.holder) != ("rlock", tid):
                thread.sample = replace(thread.sample, lock=lock, timed=False)
            else:
                thread.sample = replace(thread.sample, timed=frame_waits.has_timeout(objects, frames[-1]))


class PythonProbe:
    """Adds what the interpreter knows to the threads that `probe` has read."""

    def __init__(self, probe: ProcessProbe) -> None:
        self._probe = probe
        self._semaphores = SemaphoreReader()
        self._loop_states = LoopStateReader(probe.pid)
        self.tasks = TaskProbe(probe, self._loop_states)
        self._origins = Origins(probe.pid)
        self._thread_states: dict[int, int] = {}
        self._python_tids: set[int] = set()
        self._awaited: set[wakers.Awaited] = set()
        self._sample_objects: Objects | None = None
        self._dumped = self._has_variables = False
        self._lock_file: str | None = None
        self._read_without_py_spy: interpreter.Runtime | None = None

    def _stays_native(self, thread: ThreadReading) -> bool:
        """Return whether the thread never enters Python. gloo's threads wake all the time, and need no new dump."""
        outside_python = bool(thread.native) and all("Py" not in frame.function for frame in thread.native or ())
        return outside_python and bool(self._python_tids) and thread.tid not in self._python_tids

    def _file(self, name: str) -> str:
        inline = inline_program(self._probe.process.command) if name == "<string>" else None
        return inline[0] if inline else name

    def read_stacks(self, memory: Memory, request: Request) -> None:
        changed = [thread for thread in self._probe.threads.values() if thread.ran and not self._stays_native(thread)]
        if not changed:
            return
        runtime = self._probe.runtime
        # The two readers' digests differ, so a process keeps the reader that it began with.
        suits_own_reader = not (self._dumped or _any_running(changed)) and len(changed) <= _FEW_THREADS
        if runtime and suits_own_reader and runtime.module.key in _confirmed:
            self._read_without_py_spy = runtime
        # py-spy 0.4.4 fails on 3.13t. On 3.14t it overlooks that each thread runs a copy of the bytecode.
        if runtime and (runtime.free_threaded or runtime is self._read_without_py_spy):
            self._read_own_stacks(runtime, changed, request.salt)
        elif not self._read_with_py_spy(memory, changed, request):
            return
        elif runtime and suits_own_reader and self._own_stacks_agree(runtime, changed):
            _confirmed.add(runtime.module.key)

    def _read_with_py_spy(self, memory: Memory, changed: list[ThreadReading], request: Request) -> bool:
        """Return whether py-spy gave a dump. If it fails on a CPython that is too new for it, our reader takes over."""
        if request.py_spy is None:
            self._probe.gap("failed", PYTHON, "py-spy was not found", pyspy.INSTALL)
            return False
        runtime, self._dumped = self._probe.runtime, True
        try:
            self._add_dump(memory, pyspy.dump(request.py_spy, self._probe.task, _any_running(changed)), request.salt)
        except pyspy.PySpyFailed as error:
            if runtime and runtime.minor > pyspy.NEWEST_MINOR:
                has_layout = self._read_own_stacks(runtime, changed, request.salt)
                self._read_without_py_spy = runtime if has_layout else None
            else:
                self._probe.gap("failed", PYTHON, str(error))
            return False
        return True

    def _objects(self, runtime: interpreter.Runtime) -> Objects:
        """Return the reader that one sample's operations share. While a thread runs, only its names stay cached."""
        if self._sample_objects is None:
            self._sample_objects = Objects(Memory(self._probe.task), interpreter.layout_for(runtime, self._probe.maps))
        elif _any_running(self._probe.threads.values()):
            self._sample_objects.memory.forget()
        return self._sample_objects

    def forget(self) -> None:
        """Drop the cached pages after a sample. All processes' pages together would be most of a worker's memory."""
        if self._sample_objects:
            self._sample_objects.memory.forget()
        self._sample_objects = None

    def _own_stacks_agree(self, runtime: interpreter.Runtime, dumped: list[ThreadReading]) -> bool:
        blank = [dataclasses.replace(thread, python=None) for thread in dumped]
        with contextlib.suppress(interpreter.Unsupported):
            objects = self._objects(runtime)
            states = interpreter.thread_states(objects, runtime).values()
            if stacks.finds_the_gil(objects, runtime, states) and self._read_own_stacks(runtime, blank, b""):
                return all(ours.python == theirs.python for ours, theirs in zip(blank, dumped, strict=True))
        return False

    def _read_own_stacks(self, runtime: interpreter.Runtime, threads: list[ThreadReading], salt: bytes) -> bool:
        """Read the threads' stacks without py-spy, and return whether this build has a layout."""
        try:
            objects = self._objects(runtime)
        except interpreter.Unsupported as reason:
            self._probe.gap("failed", PYTHON, str(reason))
            return False
        states, names = interpreter.thread_states(objects, runtime), stacks.thread_names(objects, runtime)
        if not states:
            self._probe.gap("failed", PYTHON, "no threads were found in the interpreter")
        idents = {self._tid(objects, ident, state): ident for ident, state in states.items()}
        for thread in threads:
            ident = idents.get(thread.tid)
            if ident and (reading := stacks.read_thread(objects, runtime, states[ident], salt)):
                stack = tuple(replace(frame, file=self._file(frame.file or "")) for frame in reading.stack)
                thread.ident, thread.name, thread.python = ident, names.get(ident), self._origins.renamed(stack)
                thread.sample = replace(thread.sample, values=reading.values, has_gil=reading.attached)
                self._python_tids.add(thread.tid)
        return True

    def _tid(self, objects: Objects, ident: int, state: int) -> int | None:
        """Return our id for a thread. glibc's record is preferred, because it is cleared when the thread ends."""
        if glibc.is_known(self._probe.maps):
            return self._probe.own_tids.get(glibc.tid_of(objects.memory, ident))
        with contextlib.suppress(Unreadable):
            return self._probe.own_tids.get(objects.field(state, "thread_tid"))
        return None

    def _tid_by_stack(self, ident: int) -> int:
        """Return the thread whose stack's mapping `ident` points into, or 0. This is for a libc other than glibc."""
        mapping = None if glibc.is_known(self._probe.maps) else self._probe.maps.at(ident)
        calls = ((tid, thread.raw_call) for tid, thread in self._probe.threads.items())
        tids = [tid for tid, call in calls if mapping and call and mapping.start <= call.sp < ident]
        return tids[0] if len(tids) == 1 else 0

    def _tid_of_dumped(self, memory: Memory, spied: SpyThread) -> int:
        # py-spy 0.4.4 gives no tid before 3.11 without pausing, and in a PID namespace gives that namespace's.
        own_tid = spied.os_thread_id or glibc.tid_of(memory, spied.thread_id)
        if own_tid not in self._probe.own_tids and glibc.is_known(self._probe.maps):
            own_tid = glibc.tid_of(memory, spied.thread_id)
        if tid := self._probe.own_tids.get(own_tid):
            return tid
        return self._probe.pid if spied.thread_name == "MainThread" else self._tid_by_stack(spied.thread_id)

    def _add_dump(self, memory: Memory, dump: list[SpyThread], salt: bytes) -> None:
        for spied in dump:
            spied.frames[:] = [replace(frame, filename=self._file(frame.filename)) for frame in spied.frames]
            tid = self._tid_of_dumped(memory, spied)
            if (thread := self._probe.threads.get(tid)) and spied.frames:
                thread.ident, thread.name = spied.thread_id, spied.thread_name
                thread.python = shared(self._origins.renamed(spied.stack()))
                local_values = pyspy.local_values(spied.frames, salt)
                thread.sample = replace(thread.sample, values=local_values, has_gil=spied.owns_gil)
                self._python_tids.add(tid)

    def read_locks(self, python: Python | None, sample: ProcessSample) -> ProcessSample:
        """Read the native locks of any process, and the variables, wakers and semaphores of a Python process."""
        probe, with_glibc = self._probe, glibc.is_known(self._probe.maps)
        memory = python.objects.memory if python else Memory(probe.task)
        locks = LockReader(memory, probe.maps, probe.own_tids, probe.runtime, python)
        if python and not probe.shows_calls:
            _read_frame_waits(probe, python, locks)
        if with_glibc:
            for thread in probe.threads.values():
                lock = thread.sample.lock
                is_known = probe.is_unchanged and lock and lock.kind in ("lock", "rlock")
                if thread.raw_call and not is_known and (futex := thread.raw_call.futex()):
                    thread.sample = replace(thread.sample, lock=locks.awaited(thread.tid, futex))
        elif python:
            probe.gap("unsupported", LOCKS, "only glibc's locks can be read, so holders are inferred from the source")
        if python is None:
            return sample
        if not (probe.is_unchanged and self._has_variables):
            self._read_variables(python)
        self._read_wakers(python)
        return replace(
            sample,
            semaphores=self._semaphores.held(python, probe.maps, probe.own_tids) if with_glibc else (),
            awaited_file=Descriptors(probe.task).at_path(self._lock_file) if self._lock_file else None,
        )

    def _read_variables(self, python: Python) -> None:
        probe, objects, lock_file = self._probe, python.objects, None
        for tid, frames in python.frames.items():
            thread = probe.threads[tid]
            if thread.python is None:
                if thread.sample.state == "R" and tid in self._python_tids:
                    continue  # its frames change too fast for py-spy, and so for us
                stack = [Frame(frame.function, frame.file, line_of(objects, frame)) for frame in frames]
                thread.python = tuple(reversed(stack))
            thread.python = self._origins.renamed(thread.python)
            _add_values(objects, thread, frames, thread.python)
            lock_file = lock_file or values.awaited_lock_file(objects, frames)
        if probe.runtime and probe.process.in_job and not probe.process.rank_state:
            rank_state = modules.read_rank_state(objects, probe.runtime, probe.maps)
            probe.process = replace(probe.process, rank_state=rank_state)
        self._read_main_thread(python)
        self._lock_file, self._has_variables = lock_file, True

    def _read_main_thread(self, python: Python) -> None:
        """Read the main thread's exception, and the children that it may wait for."""
        probe, objects, frames = self._probe, python.objects, python.frames.get(self._probe.pid, [])
        if probe.runtime is None or (main := probe.threads.get(probe.pid)) is None:
            return
        raised = exceptions.raised_in_main(objects, probe.runtime, self._thread_states.get(main.ident or 0, 0), frames)
        has_crashed = raised is not None and raised.stage == "uncaught"
        ended = set(probe.process.ended_children)
        if main.ran and not procfs.never_had_children(probe.pid):
            left = exceptions.crashed_frames(objects, probe.runtime) if has_crashed else []
            ended |= children.ended_children(objects, left + frames)
        probe.process = replace(
            probe.process,
            raised=raised,
            main_raised=has_crashed and any(frame.function == "_shutdown" for frame in frames[:1]),
            ended_children=tuple(sorted(ended, key=lambda child: child.pid or 0)),
            expected_children=tuple(children.uncollected_children(objects, frames)),
        )

    def read_frames(self) -> Python | None:
        if self._probe.runtime is None:
            return None
        try:
            objects = self._objects(self._probe.runtime)
        except interpreter.Unsupported as reason:
            self._probe.gap("unsupported", LOCKS, f"{reason}, so holders are inferred from the source")
            self._probe.gap("unsupported", STATE, f"{reason}, so a stuck loop looks like a working one")
            return None
        frames_by_tid = {}
        self._thread_states = interpreter.thread_states(objects, self._probe.runtime)
        for ident, state in self._thread_states.items():
            if (tid := self._tid(objects, ident, state)) and (frames := self._frames(objects, ident)):
                self._probe.threads[tid].ident = ident
                frames_by_tid[tid] = frames
        return Python(objects, frames_by_tid)

    def _frames(self, objects: Objects, ident: int) -> list[interpreter.PythonFrame]:
        if ident not in self._thread_states:
            return []
        frames = interpreter.frames_of_thread(objects, self._thread_states[ident])
        return [self._origins.located(objects, frame._replace(file=self._file(frame.file))) for frame in frames]

    def _read_wakers(self, python: Python) -> None:
        awaited = set(self.tasks.awaited)
        for tid, frames in python.frames.items():
            lock = self._probe.threads[tid].sample.lock
            is_unheld = lock and lock.kind == "lock" and not lock.holder
            if target := wakers.awaited_object(python.objects, frames):
                awaited.add(target)
            elif lock and is_unheld and not frames[-1].file.endswith("threading.py"):
                awaited.add(wakers.Awaited(lock.address, frozenset()))
        for tid, frames in list(python.frames.items())[:_MOST_WAKER_SEARCHES]:
            thread = self._probe.threads[tid]
            if awaited and (thread.ran or awaited != self._awaited):
                with contextlib.suppress(Unreadable):
                    thread.sample = replace(thread.sample, serves=wakers.can_wake(python.objects, frames, awaited))
        self._awaited = awaited

    def read_tasks(self, python: Python, request: Request) -> list[TaskReading] | None:
        before, tasks = self.tasks.awaited, self.tasks.read(python, request, self._awaited - self.tasks.awaited)
        if self.tasks.awaited != before:
            self._read_wakers(python)
        return tasks

    def read_loop_states(self, python: Python, request: Request) -> None:
        threads = [self._probe.threads[tid] for tid in python.frames]
        self._loop_states.read(self._probe.task, python.objects, threads, self._frames, request)
