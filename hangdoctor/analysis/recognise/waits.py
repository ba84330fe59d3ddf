"""Recognises each thread's wait and role, from its system call and the rule rows."""

import functools
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from hangdoctor.analysis.job import Host, Job, ProcessNode, ProcessWaits, ThreadNode
from hangdoctor.analysis.job.channels import is_listener
from hangdoctor.analysis.job.results import ThreadWaits, Wait
from hangdoctor.analysis.job.scheduler_roles import with_work_first
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.line_search import is_found
from hangdoctor.knowledge.mechanisms import Mechanism, Trait
from hangdoctor.knowledge.names import THREAD_START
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
# How a service thread polls. A lock, the driver or a collective is a real wait, even there.
_POLLS = frozenset({"running", "spin", "unseen", "futex", "sleep", "event_loop", "socket", "pipe_read", "gpu", "idle"})
_STARTS_A_PROGRAM = ("<module>", "_run_module_as_main", "_find_and_load")


class _Found(NamedTuple):
    mechanism: Mechanism
    label: str
    traits: tuple[Trait, ...] = ()
    operation: str = ""
    rules: tuple[str, ...] = ()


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
    if call is None and sample.timed is not None:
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


def _text(frame: Frame) -> str:
    return f"{frame.function} [{frame.library or ''}]"


def _called_on(line: str | None, row: WaitRow) -> str | None:
    """A function that is written in C has no frame, and only the line names it."""
    found = pattern(row.source).search(line) if line and row.source else None
    return found.groupdict().get("function") if found else None


def _has_users_code(stack: Stack) -> bool:
    return any(owner(frame.file or "") == "user" for frame in stack)


def _is_the_users(stack: Stack, position: int) -> bool:
    """A paste may give only a file's name, so a caller in the same file can yet show it to be a library's."""
    file = stack[position].file or ""
    is_undecided = "/" not in file and any(caller.file == file for caller in stack[position + 1 : position + 2])
    return owner(file) == "user" and not is_undecided


class Recogniser:
    """Remembers its answers, since thousands of ranks share a few stacks."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self._rows = functools.cache(self._rows_for)
        self._fold = functools.cache(self._fold_rows)
        self._frame_roles = functools.cache(self._roles_of_frame)
        self._named_roles = functools.cache(self._roles_of_name)
        self._start_roles = functools.cache(self._roles_of_start)
        self._stack_roles = functools.cache(self._roles_of_native_stack)
        self._own_part = functools.cache(self._split_at_fork)
        self._numbered = functools.cache(self._by_numbers)

    def _rows_for(self, key: str, subject: Frame | str) -> list[WaitRow]:
        if isinstance(subject, Frame):
            return [row for row in self.rules.wait if row.matches(subject)]
        return [row for row in self.rules.wait if (text := getattr(row, key)) and is_found(text, subject)]

    def _roles_of_frame(self, frame: Frame) -> frozenset[Role]:
        return frozenset(row.role for row in self.rules.role if row.matches(frame))

    def _roles_of_name(self, key: str, name: str) -> frozenset[Role]:
        return frozenset(row.role for row in self.rules.role if (text := getattr(row, key)) and is_found(text, name))

    def _roles_of_start(self, host: Host, number: int | None) -> frozenset[Role]:
        """A stack that was cut short does not show where its thread began."""
        texts = [_text(frame) for frame in reversed(host.stack(number))]
        own = next((at for at, text in enumerate(texts) if not THREAD_START.search(text)), 0)
        return self._named_roles("started_in", texts[own]) if own else frozenset()

    def _roles_of_native_stack(self, host: Host, number: int | None) -> frozenset[Role]:
        return frozenset[Role]().union(*(self._named_roles("native", _text(each)) for each in host.stack(number)))

    def _native_roles(self, thread: ThreadNode) -> frozenset[Role]:
        record, host = thread.record, thread.proc.host
        named = self._named_roles("thread", record.name or record.os_name or "")
        return named.union(*(self._start_roles(host, sample.native) for sample in record.samples))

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
        def apply(rows: Iterable[WaitRow], frame: Frame) -> bool:
            nonlocal found
            for row in rows:
                if not row.over or found.mechanism in row.over:
                    kind, function = type_of(frame), _called_on(line, row) or frame.name
                    doing = row.doing.replace("{function}", function).replace("{inner}", found.label)
                    doing = (
                        doing.replace("{type}", kind)
                        if kind
                        else doing.replace("{type}.", "").replace("{type}", "wait")
                    )
                    operation = "" if "hidden" in row.traits else row.operation.replace("{function}", function)
                    found = _Found(row.mechanism, doing, row.traits, operation, (*found.rules, row.name))
                    return True
            return False

        for key, frames in (("kernel", kernel), ("native", native)):
            for frame in frames:
                apply((row for row in self._rows(key, _text(frame)) if stack or not row.enclosing), frame)
        for position, frame in enumerate(stack):
            rows = (row for row in self._rows("file", frame) if not (row.innermost if position else row.enclosing))
            if not apply(rows, frame) and position == 0 and line:
                apply((row for row in self._rows("source", line) if not row.enclosing), frame)
            # What lies beyond a task is the loop that fetched it, which has no say in what the task waits for.
            if _is_the_users(stack, position) or "task" in self._frame_roles(frame):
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

    def wait(self, proc: ProcessNode, sample: ThreadSample, halted: tuple[Mechanism, str] | None, busy: bool) -> Wait:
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
        elif "from_source" in found.traits and proc.coverage.threads and not proc.uses_cuda:
            found = _start(*start)
        if found.mechanism == "unseen" and sample.state == "R":
            found = _Found("running", "running")
        elif found.mechanism == "unseen" and not proc.coverage.threads and _interrupts_itself(stack):
            found = _Found("lock", "a lock")
        inherited = len(host.stack(sample.stack)) - len(stack)
        return Wait(found.mechanism, found.label, sample, stack, inherited, found.traits, found.operation, rules)

    def awaiting(self, host: Host, sample: ThreadSample, start: tuple[Mechanism, str]) -> Wait:
        """Of a task, which has only its Python frames to go by."""
        found = self._numbered(host, start, None, None, None, sample.stack)
        return Wait(found.mechanism, found.label, sample, host.stack(sample.stack), 0, found.traits, "", found.rules)

    def roles_of_task(self, host: Host, stack: int | None, name: str) -> frozenset[Role]:
        frames, roles = self._own_part(host, stack)
        named = frozenset[Role]() if name.startswith("Task-") else self._named_roles("thread", name)
        if _has_users_code(frames):
            named -= {"background"}
        return roles | named

    def _describe_thread(self, thread: ThreadNode, halted: tuple[Mechanism, str] | None) -> ThreadWaits:
        proc, samples = thread.proc, thread.record.samples
        # A thread that uses little CPU and is caught running has only just woken, so its frames tell more.
        # In a paste, "active" is py-spy's opinion, which it also holds of some blocked reads.
        busy = proc.coverage.clock and (thread.cpu_share is None or thread.cpu_share >= thresholds.BUSY_SHARE)
        waits = [self.wait(proc, sample, halted, busy) for sample in samples]
        waits = _filled_in(proc, waits)
        # A thread inherits the name of the one that started it, so a library's name means nothing on the job's code.
        if thread.record.main or any(wait.stack for wait in waits):
            roles = self._named_roles("thread", thread.record.name or "") - {"service", "store"}
            # Nor does it make a thread of the job's a library's monitor.
            if proc.coverage.threads and any(_has_users_code(wait.stack) for wait in waits):
                roles -= {"background"}
        else:
            roles = self._native_roles(thread)
        if "service" in roles:
            waits = [_serving(wait) for wait in waits]
        usual = _commonest(thread, waits)
        roles |= self._own_part(proc.host, usual.sample.stack)[1] | self._stack_roles(proc.host, usual.sample.native)
        if any("computing" in self._own_part(proc.host, sample.stack)[1] for sample in samples):
            roles |= {"computing"}
        return ThreadWaits(waits, usual, roles)

    def describe(self, proc: ProcessNode) -> ProcessWaits:
        halted = _halted(proc)
        threads = {thread: self._describe_thread(thread, halted) for thread in proc.threads}
        if not any("event_loop" in each.roles for each in threads.values()):
            threads = {thread: _unrelayed(found) for thread, found in threads.items()}
        if not proc.coverage.threads and not proc.main.record.main:
            threads = dict(sorted(threads.items(), key=lambda found: _obscurity(found[1])))
        main, found = next(iter(threads.items()))
        roles = found.roles - {"background"}
        if "service" in roles and found.usual.mechanism == "idle":
            # A paste of nothing but service threads does not show that the process is idle.
            found = found._replace(usual=found.usual._replace(mechanism="unseen", label="not known"))
        if found.usual.has("leaves") or _runs_an_exit_handler(proc, found.usual):
            roles |= {"exiting"}
        names = (proc.record.name or "", " ".join(proc.record.command))
        own = (roles & _PROCESS_ROLES).union(*(self._named_roles("command", name) for name in names))
        return ProcessWaits(threads | {main: found._replace(roles=roles)}, own)


def _interrupts_itself(stack: Stack) -> bool:
    """A finalizer has called the function that it interrupted, which then stands only if it takes a lock."""
    places = [(frame.file, frame.function) for frame in stack]
    between = stack[1 : places.index(places[0], 1)] if places and places[0] in places[1:] else ()
    return any(frame.name == "__del__" or (frame.file or "").endswith("weakref.py") for frame in between)


def _serving(wait: Wait) -> Wait:
    if wait.mechanism not in _POLLS:
        return wait
    return wait._replace(mechanism="idle", label="a service thread", traits=(), operation="")


def _unrelayed(found: ThreadWaits) -> ThreadWaits:
    """With no thread to pass the call on, as after a fork, its future is all that it waits for."""
    if not found.usual.has("relayed"):
        return found
    return found._replace(usual=found.usual._replace(mechanism="future", label="a future", traits=()))


def _filled_in(proc: ProcessNode, waits: list[Wait]) -> list[Wait]:
    """A spinner with only a share of a core is often off it when its native stack is asked for.

    Where every stack that was read shows the same wait, on the one line that it stands on, so do the samples between.
    """
    seen = [wait for wait in waits if wait.sample.native is not None]
    if not seen or len(seen) == len(waits):
        return waits
    # In MPI a miss may also be a long copy, unless its shared memory is there to show that.
    shows_traffic = any(sample.segment_digest is not None for sample in proc.record.samples)
    spins = seen[-1].has("leaves") or (
        seen[-1].has("communicates")
        and (shows_traffic or not seen[-1].has("spins"))
        and all(wait.sample.state == "R" and not wait.sample.has_gil for wait in waits)
    )
    if not spins or len({wait.stack for wait in waits}) > 1 or len({wait.mechanism for wait in seen}) > 1:
        return waits
    return [seen[-1]._replace(sample=wait.sample) if wait.sample.native is None else wait for wait in waits]


def _obscurity(thread: ThreadWaits) -> tuple[bool, ...]:
    """In a paste without its main thread, the one whose wait says most stands for the process."""
    wait = thread.usual
    is_idle = "background" in thread.roles or wait.mechanism == "idle"
    was_started = bool(wait.stack) and wait.stack[-1].name == "_bootstrap"
    return not wait.has("communicates"), is_idle, was_started, wait.mechanism in ("unseen", "futex")


def _runs_an_exit_handler(proc: ProcessNode, wait: Wait) -> bool:
    """atexit calls it from C, so no module is at the bottom of the main thread's stack. A running one may be cut."""
    is_python = "".join(proc.record.command[:1]).rpartition("/")[2].startswith("python")
    whole = proc.coverage.threads and is_python and not proc.record.forked and wait.sample.state == "S"
    return whole and bool(wait.stack) and not any(frame.name in _STARTS_A_PROGRAM for frame in wait.stack)


def _halted(proc: ProcessNode) -> tuple[Mechanism, str] | None:
    samples = proc.record.samples[-2:]
    if proc.dead:
        return "dead", "ended"
    if samples and all(sample.frozen for sample in samples):
        return "stopped", "frozen"
    return ("stopped", "stopped") if samples and all(sample.state in ("T", "t") for sample in samples) else None


def _runs_python(host: Host, wait: Wait) -> bool:
    """Its native stack was read up to the interpreter, and has no wait in it."""
    frames = host.stack(wait.sample.native)
    return wait.mechanism == "running" and bool(frames) and "PyEval_EvalFrame" in frames[-1].function


def _commonest(thread: ThreadNode, waits: list[Wait]) -> Wait:
    if len(waits) == 1:
        return waits[0]
    # A spin that was seen to end is no stall, however much of the time it takes. No wake-up would show that.
    if any(wait.has("spins") for wait in waits):
        waits = [wait for wait in waits[1:] if _runs_python(thread.proc.host, wait)] or waits
    # A thread that uses next to no CPU and is caught awake is only queued for one, between two sleeps.
    asleep = [wait for wait in waits if wait.sample.state != "R"]
    waits = asleep if asleep and (thread.share("cpu_s") or 1) < thresholds.ASLEEP_SHARE else waits
    counts = Counter(wait.mechanism for wait in waits)
    return max(reversed(waits), key=lambda wait: (counts[wait.mechanism], bool(wait.stack)))


def _tools_of(helper: ProcessNode) -> list[ProcessNode]:
    """The programs that it has started. A profiler is a helper too, and the Python below it is the job itself."""
    trees = ([child, *child.descendants()] for child in helper.children)
    return [proc for tree in trees if not any(each.record.python for each in tree) for proc in tree]


def recognise(job: Job) -> dict[ProcessNode, ProcessWaits]:
    recogniser = Recogniser(job.rules)
    found = {proc: with_work_first(proc, recogniser.describe(proc)) for proc in job.procs}
    helpers = (proc for proc in job.procs if "helper" in found[proc].roles and proc.parent and proc.coverage.family)
    for tool in [each for helper in helpers for each in _tools_of(helper)]:
        found[tool] = found[tool]._replace(roles=found[tool].roles | {"helper"})
    return found
