"""What can be read of any process: /proc, its command line and files, its system calls and native stacks."""

import os
import pwd
import signal
import time

from msgspec.structs import replace

from hangdoctor.knowledge import libraries
from hangdoctor.model import UNTRACEABLE, Exit, Gap, GapKind, OpenFile, Process, ProcessSample
from hangdoctor.observe.arch import PROCESSOR
from hangdoctor.observe.arch.processor import Unwinding
from hangdoctor.observe.cpython import interpreter
from hangdoctor.observe.files.segments import segment_digest
from hangdoctor.observe.job.discovery import Member
from hangdoctor.observe.linux import control_groups, syscalls
from hangdoctor.observe.linux.descriptors import Descriptors
from hangdoctor.observe.linux.environment import all_variables, allowed, command_of, full_environment
from hangdoctor.observe.linux.threads import ThreadReading, read_thread, shared
from hangdoctor.observe.memory.reader import Maps, Memory, maps_of
from hangdoctor.observe.native import foreign, perf, spins
from hangdoctor.observe.native.unwind import Registers, Unwinder
from hangdoctor.observe.probe.messages import ADD_PAUSE, NATIVE, RUNNING_NATIVE, SCHEDULER, SYSTEM_CALLS, Request
from hangdoctor.system import procfs

# Sampling a running thread's registers takes up to 40 ms.
_MOST_SAMPLED_RUNNERS = 3


class ProcessProbe:
    """Reads one process. The probe lasts between samples, so a thread that has not run is not read again."""

    def __init__(self, member: Member) -> None:
        self.pid = self.task = member.pid
        """`task` is the thread through which memory is read: a live one, if the main thread has ended."""
        self.process = Process(self.pid)
        self.threads: dict[int, ThreadReading] = {}
        self.is_unchanged = False
        """No thread has run since the last sample, so the process's private memory has not changed."""
        self.own_tids: dict[int, int] = {}
        """Our id for each thread, by the id that it has in its own PID namespace."""
        self.maps = Maps("")
        self._unwinder: Unwinder | None = None
        self.runtime: interpreter.Runtime | None = None
        self._program: tuple[str, str] | None = None
        self.readable = True
        self.shows_calls = True
        self._is_foreign = False
        self.gaps: list[Gap] = []
        self.variables: set[tuple[str, str]] = set()

    def gap(self, kind: GapKind, what: str, why: str, remedy: str | None = None) -> None:
        self.gaps.append(Gap(kind, what, why, pid=self.pid, remedy=remedy))

    def read_proc(self, stat: procfs.Stat, request: Request) -> ProcessSample:
        status = procfs.fields(f"/proc/{self.pid}/status")
        tids = procfs.numbered_entries(f"/proc/{self.pid}/task")
        readings = (read_thread(self.pid, tid, request.number, self.threads.get(tid)) for tid in tids)
        threads = {thread.tid: thread for thread in readings if thread}
        self.is_unchanged = threads.keys() == self.threads.keys() and not any(thread.ran for thread in threads.values())
        self.threads = threads
        if all(thread.sample.runs is None for thread in self.threads.values()) and not stat.ended:
            self.gap("unsupported", SCHEDULER, "this kernel has no schedstat, so it is unknown which threads ran")
        self.task = procfs.live_task(self.pid) if stat.state == "Z" else self.pid
        self.own_tids = {tid: tid for tid in self.threads}
        inner_pids = status.get("NSpid", "").split()[1:]
        if inner_pids:
            levels = {tid: procfs.fields(f"/proc/{self.pid}/task/{tid}/status").get("NSpid") for tid in self.threads}
            self.own_tids = {int(ids.split()[-1]): tid for tid, ids in levels.items() if ids}
        self.process = replace(
            self.process,
            parent=stat.parent,
            name=stat.name,
            user=self.process.user or _user_name(status.get("Uid", "").partition("\t")[0]),
            age_s=round(stat.age_s, 2),
            in_job=request.in_job,
            forked=stat.forked,
            inner_pid=int(inner_pids[-1]) if inner_pids else None,
            exit=Exit(os.waitstatus_to_exitcode(stat.wait_status), self.pid) if stat.ended else None,
            oom_kills=control_groups.oom_kills(self.pid) if request.number == 0 else self.process.oom_kills,
        )
        return _sample(stat, status, request)

    def read_memory(self, memory: Memory, sample: ProcessSample) -> ProcessSample:
        program = (procfs.link(f"/proc/{self.task}/exe"), self.process.name or "")
        if program != self._program:
            self._program = program
            self._identify(memory, program[0])
        elif (main := self.threads.get(self.pid)) and main.ran:
            self._read_maps()
        descriptors = Descriptors(self.task)
        for thread in self.threads.values():
            if thread.raw_call and not self._is_foreign:
                seen = thread.sample
                call = syscalls.describe(thread.raw_call, memory, descriptors, seen.wchan or "", seen.asleep_s or 0)
                thread.sample = replace(seen, call=call)
        files = descriptors.all()
        self.process = replace(self.process, files=files)
        counts = [file.socket.received for file in files if file.socket and file.socket.received is not None]
        sample = replace(sample, segment_digest=segment_digest(self.task, self.maps))
        return replace(sample, socket_bytes=sum(counts) if counts else None, served_bytes=_served_bytes(files))

    def _identify(self, memory: Memory, executable: str) -> None:
        self._read_maps()
        self.readable = not memory.refusal()
        try:
            self.shows_calls = bool(procfs.read_bytes(f"/proc/{self.task}/syscall"))
        except FileNotFoundError:
            self.shows_calls = False
        except PermissionError:
            self.readable = False
        except OSError:
            pass
        foreign_processor = foreign.built_for(memory, self.maps, executable)
        self._is_foreign = foreign_processor is not None
        if not self.readable:
            self.gap("denied", UNTRACEABLE, "permission to trace it (ptrace) was denied")
        elif foreign_processor:
            self.readable = False
            self.gap("failed", UNTRACEABLE, f"it is built for {foreign_processor}, unlike this machine")
        elif not self.shows_calls:
            self.gap("unsupported", SYSTEM_CALLS, "this kernel hides them, so waits are inferred from Python stacks")
        self.runtime = None if foreign_processor else interpreter.find_runtime(memory, self.maps, executable)
        notable = libraries.texts(lambda library: library.mapped_files)
        environment = full_environment(self.task, self.maps) if self.process.in_job else None
        self.variables = all_variables(self.task, environment) if self.process.in_job else set()
        self.process = replace(
            self.process,
            command=command_of(self.task),
            environment=allowed(environment),
            python=self._python_version(executable),
            libraries=tuple(sorted({os.path.basename(mapping.path) for mapping in self.maps.containing(*notable)})),
        )

    def _python_version(self, executable: str) -> str | None:
        if self.runtime:
            return self.runtime.version
        return "unknown" if "python" in os.path.basename(executable) or self.maps.containing("/libpython") else None

    def _read_maps(self) -> None:
        self.maps = maps_of(self.task)
        self._unwinder = None

    def read_native(self, memory: Memory) -> None:
        if (cpu := PROCESSOR.unwinding) is None:
            self.gap("unsupported", NATIVE, "on this processor, reading them needs a pause of the job", ADD_PAUSE)
            return
        unwinder = self._unwinder = self._unwinder or Unwinder(self.maps, cpu)
        runners = 0
        for thread in self.threads.values():
            if thread.ran and thread.raw_call:
                thread.native = shared(unwinder.unwind(memory, Registers(thread.raw_call.sp, thread.raw_call.pc)))
            elif thread.sample.state == "R" and self.process.python and runners < _MOST_SAMPLED_RUNNERS:
                runners += 1
                try:
                    registers = perf.sample_registers(thread.tid, cpu)
                except ProcessLookupError:
                    continue
                except OSError as error:
                    self.gap("unsupported", RUNNING_NATIVE, f"perf events are not available ({error.strerror})")
                    registers = None
                if registers is None and thread.tid == self.pid:
                    registers = self._spinning_registers(memory, cpu)
                thread.native = unwinder.unwind(memory, registers) if registers else None

    def _spinning_registers(self, memory: Memory, cpu: Unwinding) -> Registers | None:
        """Return the main thread's registers, if it spins in a known library."""
        files = self.maps.containing(*libraries.texts(lambda library: library.spinning_files))
        code, stacks = [mapping for mapping in files if "x" in mapping.permissions], self.maps.containing("[stack]")
        return spins.spinning_registers(memory, stacks[0], code, cpu) if code and stacks else None


def _sample(stat: procfs.Stat, status: dict[str, str], request: Request) -> ProcessSample:
    caught, ignored = (int(status.get(name, "0"), 16) for name in ("SigCgt", "SigIgn"))
    is_stopped, in_background = stat.state == "T", stat.foreground_group not in (-1, stat.group)
    return ProcessSample(
        request.number,
        round(time.monotonic() - request.began, 3),
        stat.state,
        stat.resident_bytes,
        tracer=int(status.get("TracerPid", 0)) or None,
        frozen=control_groups.is_frozen(stat.pid),
        catches_alarm=_handles(caught, signal.SIGALRM),
        catches_user_signal=_handles(caught, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2),
        survives_term=bool((caught | ignored) >> (signal.SIGTERM - 1) & 1),
        stop_signal=stat.wait_status if is_stopped and stat.wait_status else None,
        background_group=stat.group if is_stopped and in_background else None,
    )


def _served_bytes(files: tuple[OpenFile, ...]) -> dict[int, int]:
    sockets = [file.socket for file in files if file.socket and file.socket.protocol == "tcp"]
    listening = {socket.local_port for socket in sockets if socket.state == "listening"}
    served: dict[int, int] = {}
    for socket in sockets:
        if socket.received and socket.local_port and socket.local_port in listening:
            served[socket.local_port] = served.get(socket.local_port, 0) + socket.received
    return served


def _handles(caught: int, *signals: int) -> bool:
    """Return whether a mask of caught signals shows a handler that was set for one of these in particular.

    Go's runtime, and bash with a trap on EXIT, catch every signal that would end them. SIGVTALRM tells those apart.
    """
    virtual_alarm, *asked = (caught >> (number - 1) & 1 for number in (signal.SIGVTALRM, *signals))
    return any(asked) and not virtual_alarm


def _user_name(uid: str) -> str | None:
    try:
        return pwd.getpwuid(int(uid)).pw_name if uid else None
    except KeyError:
        return uid
