"""Recognises each thread's wait and role, from its system call and the rule rows."""

import functools
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from hangdoctor.analysis.scene import Host, Proc, Scene, Task, Wait, bare_name
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.mechanisms import Mechanism, Trait
from hangdoctor.knowledge.paths import owner
from hangdoctor.knowledge.rules import Role, Rules, WaitRow, pattern, type_of
from hangdoctor.model import Frame, OpenFile, Stack, SystemCall, ThreadSample

_BY_CALL: dict[str, tuple[Mechanism, str]] = {
    "futex": ("futex", "something in native code"),
    "sched_yield": ("running", "running"),
    **dict.fromkeys(("nanosleep", "clock_nanosleep", "sleep"), ("sleep", "sleep")),
    **dict.fromkeys(("pause", "sigsuspend", "sigtimedwait"), ("sleep", "a signal")),
    **dict.fromkeys(("wait4", "waitid", "vfork", "clone"), ("child", "a child process")),
    **dict.fromkeys(("flock", "fcntl"), ("file_lock", "a file lock")),
    **dict.fromkeys(("accept", "accept4"), ("idle", "a connection")),
}
_BY_LOCK: dict[str, tuple[Mechanism, str]] = {
    "join": ("join", "a thread to end"),
    "mutex": ("lock", "a native mutex"),
    "rwlock": ("lock", "a native read-write lock"),
}
_PROCESS_ROLES: frozenset[Role] = frozenset({"launcher", "loader_worker", "pool_worker", "helper", "child_start"})
_STARTS_A_PROGRAM = ("<module>", "_run_module_as_main", "_find_and_load")


class _Found(NamedTuple):
    mechanism: Mechanism
    doing: str
    traits: tuple[Trait, ...] = ()
    operation: str = ""
    rules: tuple[str, ...] = ()


def is_listener(file: OpenFile) -> bool:
    socket = file.socket
    return socket is not None and (socket.state == "listening" or (socket.protocol == "udp" and not socket.peer))


def _by_file(call: SystemCall, file: OpenFile) -> tuple[Mechanism, str]:
    if is_listener(file):
        return "idle", "a request"
    if file.kind == "socket":
        return "socket", "connect" if call.name == "connect" else "send" if call.writing else "recv"
    if file.kind in ("pipe", "fifo") or (file.kind == "terminal" and call.writing):
        return ("pipe_write", "a write to a pipe") if call.writing else ("pipe_read", "a read from a pipe")
    if file.kind == "terminal":
        return "prompt", "the keyboard"
    if file.path.startswith("/dev/nvidia"):
        return ("gpu", "the GPU") if "poll" in call.name else ("driver", "a call into the NVIDIA driver")
    return ("storage", call.name) if file.kind == "file" else ("event_loop", "an event")


def _by_system_call(sample: ThreadSample, busy: bool) -> tuple[Mechanism, str]:
    call = sample.call
    if "futex" in (sample.wchan or "") and (call is None or call.name.startswith("system call")):
        return _BY_CALL["futex"]
    if call is None:
        return ("running", "running") if busy and sample.state == "R" else ("unseen", "not known")
    if call.name in _BY_CALL:
        return _BY_CALL[call.name]
    if call.name.startswith("epoll") or len(call.files) > 1:
        return "event_loop", "an event"
    if call.files:
        return _by_file(call, call.files[0])
    if "poll" in call.name or "select" in call.name:
        return "sleep", "sleep"
    return ("storage" if sample.state == "D" else "unseen"), call.name


def _start(mechanism: Mechanism, doing: str) -> _Found:
    traits: dict[Mechanism, tuple[Trait, ...]] = {"gpu": ("cuda", "hidden"), "idle": ("listens",)}
    return _Found(mechanism, doing, traits.get(mechanism, ()))


class Recogniser:
    """Remembers its answers, since thousands of ranks share a few stacks."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self._rows = functools.cache(self._rows_for)
        self._fold = functools.cache(self._fold_rows)
        self._frame_roles = functools.cache(self._roles_of_frame)
        self._named_roles = functools.cache(self._roles_of_name)
        self._own_part = functools.cache(self._split_at_fork)
        self._numbered = functools.cache(self._by_numbers)

    def _rows_for(self, key: str, subject: Frame | str) -> list[WaitRow]:
        if isinstance(subject, Frame):
            return [row for row in self.rules.wait if row.matches(subject)]
        return [row for row in self.rules.wait if (text := getattr(row, key)) and pattern(text).search(subject)]

    def _roles_of_frame(self, frame: Frame) -> frozenset[Role]:
        return frozenset(row.role for row in self.rules.role if row.matches(frame))

    def _roles_of_name(self, key: str, name: str) -> frozenset[Role]:
        return frozenset(
            row.role for row in self.rules.role if (text := getattr(row, key)) and pattern(text).search(name)
        )

    def _split_at_fork(self, host: Host, number: int | None) -> tuple[Stack, frozenset[Role]]:
        stack = host.stack(number)
        start = next((at for at, frame in enumerate(stack) if "child_start" in self._frame_roles(frame)), len(stack))
        own = stack[: start + 1]
        roles = frozenset[Role]().union(*map(self._frame_roles, own))
        # The user's own loop may pass through a monitor's code, as when it logs to one.
        if any(owner(frame.file or "") == "user" and not self._frame_roles(frame) for frame in own):
            roles -= {"background"}
        return own, roles

    def _fold_rows(self, found: _Found, kernel: Stack, native: Stack, stack: Stack, line: str | None) -> _Found:
        def apply(rows: Iterable[WaitRow], frame: Frame, outer: bool = False) -> bool:
            nonlocal found
            for row in rows:
                if (not row.over or found.mechanism in row.over) and not (row.innermost if outer else row.enclosing):
                    kind = type_of(frame)
                    doing = row.doing.replace("{function}", bare_name(frame))
                    doing = (
                        doing.replace("{type}", kind)
                        if kind
                        else doing.replace("{type}.", "").replace("{type}", "wait")
                    )
                    operation = "" if "hidden" in row.traits else row.operation.replace("{function}", bare_name(frame))
                    found = _Found(row.mechanism, doing, row.traits, operation, (*found.rules, row.name))
                    return True
            return False

        for key, frames in (("kernel", kernel), ("native", native)):
            for frame in frames:
                apply(self._rows(key, f"{frame.function} [{frame.library or ''}]"), frame)
        for position, frame in enumerate(stack):
            if not apply(self._rows("file", frame), frame, position > 0) and position == 0 and line:
                apply(self._rows("source", line), frame)
            if owner(frame.file or "") == "user":
                break
        return found

    def _by_numbers(
        self,
        host: Host,
        start: tuple[Mechanism, str],
        wchan: str | None,
        kernel: int | None,
        native: int | None,
        python: int | None,
    ) -> _Found:
        stack = self._own_part(host, python)[0]
        source = host.source(stack[0]) if stack else None
        in_kernel = host.stack(kernel) or ((Frame(wchan),) if wchan else ())
        found = self._fold(_start(*start), in_kernel, host.stack(native), stack, source.text if source else None)
        return (
            _Found("lock", "a lock", rules=found.rules)
            if found.mechanism == "futex" and source and source.takes
            else found
        )

    def wait(self, proc: Proc, sample: ThreadSample, halted: tuple[Mechanism, str] | None, busy: bool) -> Wait:
        host, lock = proc.host, sample.lock
        stack = self._own_part(host, sample.stack)[0]
        start = _by_system_call(sample, busy)
        found = self._numbered(host, start, sample.wchan, sample.kernel, sample.native, sample.stack)
        rules = found.rules
        if halted or sample.state in ("Z", "X"):
            found = _Found(*halted or ("dead", "ended"))
        elif lock and lock.kind == "gil":
            found = _Found("gil", "the GIL")
        elif lock and found.mechanism == "futex":
            found = _Found(*_BY_LOCK.get(lock.kind, ("lock", "a lock")))
        elif "from_source" in found.traits and proc.live and not proc.uses_cuda:
            found = _start(*start)
        if found.mechanism == "unseen" and sample.state == "R":
            found = _Found("running", "running")
        inherited = len(host.stack(sample.stack)) - len(stack)
        return Wait(found.mechanism, found.doing, sample, stack, inherited, rules, None, found.traits, found.operation)

    def describe(self, proc: Proc) -> None:
        halted = _halted(proc)
        for task in proc.tasks:
            # A thread that uses little CPU and is caught running has only just woken, so its frames tell more.
            # In a paste, "active" is py-spy's opinion, which it also holds of some blocked reads.
            busy = proc.live and (task.cpu_share is None or task.cpu_share >= thresholds.BUSY_SHARE)
            task.waits = [self.wait(proc, sample, halted, busy) for sample in task.record.samples]
            task.wait = _commonest(task)
            task.roles = self._own_part(proc.host, task.wait.sample.stack)[1]
            task.roles |= self._named_roles("thread", task.record.name or "")
            if any("computing" in self._own_part(proc.host, sample.stack)[1] for sample in task.record.samples):
                task.roles |= {"computing"}
        if not proc.live and not proc.main.record.main:
            # A paste without its main thread: the one whose wait is known stands for the process.
            proc.tasks.sort(
                key=lambda task: (
                    not task.has("communicates"),
                    task.parked,
                    task.mechanism in ("unseen", "futex"),
                )
            )
        proc.main.roles -= {"background"}
        if _runs_an_exit_handler(proc):
            proc.main.roles |= {"exiting"}
        proc.roles = set(proc.main.roles & _PROCESS_ROLES)
        for name in (proc.record.name or "", " ".join(proc.record.command)):
            proc.roles |= self._named_roles("command", name)


def _runs_an_exit_handler(proc: Proc) -> bool:
    """atexit calls it from C, so no module is at the bottom of the main thread's stack. A running one may be cut."""
    wait, program = proc.main.wait, "".join(proc.record.command[:1]).rpartition("/")[2]
    whole = proc.live and program.startswith("python") and not proc.record.forked and wait.sample.state == "S"
    return whole and bool(wait.stack) and not any(bare_name(frame) in _STARTS_A_PROGRAM for frame in wait.stack)


def _halted(proc: Proc) -> tuple[Mechanism, str] | None:
    samples = proc.record.samples[-2:]
    if proc.dead:
        return "dead", "ended"
    if samples and all(sample.frozen for sample in samples):
        return "stopped", "frozen"
    return ("stopped", "stopped") if samples and all(sample.state in ("T", "t") for sample in samples) else None


def _commonest(task: Task) -> Wait:
    if len(task.waits) == 1:
        return task.waits[0]
    # A thread that uses next to no CPU and is caught awake is only queued for one, between two sleeps.
    asleep = [wait for wait in task.waits if wait.sample.state != "R"]
    waits = asleep if asleep and (task.share("cpu_s") or 1) < thresholds.ASLEEP_SHARE else task.waits
    counts = Counter(wait.mechanism for wait in waits)
    return max(reversed(waits), key=lambda wait: (counts[wait.mechanism], bool(wait.stack)))


def recognise(scene: Scene) -> None:
    recogniser = Recogniser(scene.rules)
    for proc in scene.procs:
        recogniser.describe(proc)
