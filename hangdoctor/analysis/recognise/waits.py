"""Recognises each thread's wait, from its system call and the `wait` rows."""

import functools
from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter

from msgspec.structs import replace

from hangdoctor.analysis.job import Host, Job, ProcessNode, ThreadNode
from hangdoctor.analysis.job.channels import is_listener
from hangdoctor.analysis.job.nodes import ProcessWaits
from hangdoctor.analysis.job.results import ThreadWaits, Wait
from hangdoctor.analysis.job.scheduler_roles import with_work_first
from hangdoctor.analysis.recognise.roles import RoleMatcher, Roles
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.catalog import WaitKind, basic_waits, gpu_driver
from hangdoctor.knowledge.line_search import is_found
from hangdoctor.knowledge.native_libraries import waiting_library
from hangdoctor.knowledge.paths import owner
from hangdoctor.knowledge.rows import Rules, WaitRow, native_text, pattern, type_of
from hangdoctor.model import Frame, LockWait, OpenFile, Stack, SystemCall, ThreadSample

_PROCESS_ROLES: Roles = frozenset({"launcher", "loader_worker", "pool_worker", "helper", "child_start"})
# The mechanisms in which a service thread polls. A lock, the driver or a collective is a real wait, even there.
_POLLS = frozenset({"running", "spin", "unseen", "futex", "sleep", "event_loop", "socket", "pipe_read", "gpu", "idle"})
_STARTS_A_PROGRAM = ("<module>", "_run_module_as_main", "_find_and_load")
# All that `Recogniser._wait` reads of a sample.
_SIGNS_OF_A_WAIT = attrgetter("state", "wchan", "call", "timed", "lock", "handover", "stack", "native", "kernel")
# All that `_commonest` chooses by. Among waits that are equal in these, it takes the last.
_SIGNS_OF_A_KIND = attrgetter("mechanism", "may_be_torn", "sample.state", "sample.stack", "sample.native")


def basic(name: str) -> WaitKind:
    """Return a wait of knowledge/basic_waits.toml."""
    return basic_waits().waits[name]


def relabelled(wait: Wait, name: str) -> Wait:
    """Return the wait with the mechanism and label of a basic wait."""
    return wait._replace(mechanism=basic(name).mechanism, label=basic(name).label)


def _by_file(call: SystemCall, file: OpenFile) -> WaitKind:
    if is_listener(file):
        return basic("request")
    if file.kind == "socket" and call.name == "connect":
        return basic("connect")
    if file.kind == "socket":
        return basic("send" if call.writing else "recv")
    if file.kind in ("pipe", "fifo"):
        return basic("pipe_write" if call.writing else "pipe_read")
    if file.kind == "terminal":
        return basic("pipe_write" if call.writing else "keyboard")
    if file.path.startswith(gpu_driver().device_prefix):
        return basic("gpu" if "poll" in call.name else "driver")
    return WaitKind("storage", call.name) if file.kind == "file" else basic("event")


def _by_system_call(sample: ThreadSample, is_busy: bool) -> WaitKind:
    call, sleeps_on_futex = sample.call, "futex" in (sample.wchan or "")
    if call is None:
        if sleeps_on_futex or sample.timed is not None:
            return basic("futex")
        return basic("running" if is_busy and sample.state == "R" else "unseen")
    if sleeps_on_futex and call.name.startswith("system call"):  # only its number is known
        return basic("futex")
    if name := basic_waits().system_calls.get(call.name):
        return basic(name)
    if call.name.startswith("epoll") or len(call.files) > 1:
        return basic("event")
    if call.files:
        return _by_file(call, call.files[0])
    if "poll" in call.name or "select" in call.name:
        return basic("sleep")
    return WaitKind("storage" if sample.state == "D" else "unseen", call.name)


def _by_lock(lock: LockWait, native: Stack) -> WaitKind:
    if lock.kind in ("mutex", "rwlock") and (library := waiting_library(native)):
        return replace(basic("library_lock"), label=basic("library_lock").label.format(library=library))
    return basic(lock.kind if lock.kind in ("join", "mutex", "rwlock") else "lock")


def _apply_first(rows: Iterable[WaitRow], inner: WaitKind, frame: Frame, line: str | None) -> WaitKind | None:
    """Return the wait of the first of these rows that may replace the inner wait."""
    row = next((row for row in rows if not row.over or inner.mechanism in row.over), None)
    if row is None:
        return None
    # A function that is written in C has no frame, and only the source line names it.
    match = pattern(row.source).search(line) if line and row.source else None
    function = (match and match.groupdict().get("function")) or frame.name
    label = row.doing.replace("{function}", function).replace("{inner}", inner.label)
    if not type_of(frame):
        label = label.replace("{type}.", "")
    label = label.replace("{type}", type_of(frame) or "wait")
    operation = "" if "hidden" in row.traits else row.operation.replace("{function}", function)
    return WaitKind(row.mechanism, label, row.traits, operation, (*inner.rules, row.name))


def _is_the_users(stack: Stack, position: int) -> bool:
    """Return whether a frame is the user's. If a paste gives only the file's name, a caller in that file decides."""
    file = stack[position].file or ""
    is_undecided = "/" not in file and any(caller.file == file for caller in stack[position + 1 : position + 2])
    return owner(file) == "user" and not is_undecided


class Recogniser:
    """Caches its answers, since thousands of ranks share a few stacks."""

    def __init__(self, rules: Rules) -> None:
        self._rows = rules.wait
        self.roles = RoleMatcher(rules.role)
        self.rows_for = functools.cache(self._rows_for)
        self.by_stacks = functools.cache(self._by_stacks)
        self.by_stack_numbers = functools.cache(self._by_stack_numbers)

    def _rows_for(self, key: str, subject: Frame | str) -> list[WaitRow]:
        if isinstance(subject, Frame):
            return [row for row in self._rows if row.matches(subject)]
        return [row for row in self._rows if (text := getattr(row, key)) and is_found(text, subject)]

    def _by_stacks(self, kind: WaitKind, kernel: Stack, native: Stack, python: Stack, line: str | None) -> WaitKind:
        """Apply the rows to each frame, from the innermost out to the user's code. `WaitRow` describes the order."""
        for key, frames in (("kernel", kernel), ("native", native)):
            for frame in frames:
                rows = (row for row in self.rows_for(key, native_text(frame)) if python or not row.enclosing)
                kind = _apply_first(rows, kind, frame, line) or kind
        for position, frame in enumerate(python):
            if position == 0:
                candidates = [*self.rows_for("file", frame), *(self.rows_for("source", line) if line else ())]
                rows = (row for row in candidates if not row.enclosing)
            else:
                rows = (row for row in self.rows_for("file", frame) if not row.innermost)
            kind = _apply_first(rows, kind, frame, line) or kind
            # What lies beyond a task is the loop that fetched it, which has no say in what the task waits for.
            if _is_the_users(python, position) or "task" in self.roles.of_frame(frame):
                break
        return kind

    def _by_stack_numbers(
        self, host: Host, start: WaitKind, wchan: str | None, kernel: int | None, native: int | None, python: int | None
    ) -> WaitKind:
        stack = self.roles.own_stack(host, python)
        source = host.source(stack[0]) if stack else None
        in_kernel = host.stack(kernel) or ((Frame(wchan),) if wchan else ())
        kind = self.by_stacks(start, in_kernel, host.stack(native), stack, source.text if source else None)
        if kind.mechanism == "futex" and source and source.takes:
            return replace(basic("lock"), rules=kind.rules)
        return kind

    def _wait(self, proc: ProcessNode, sample: ThreadSample, halted: WaitKind | None, is_busy: bool) -> Wait:
        host, lock = proc.host, sample.lock
        stack = self.roles.own_stack(host, sample.stack)
        start = _by_system_call(sample, is_busy)
        kind = self.by_stack_numbers(host, start, sample.wchan, sample.kernel, sample.native, sample.stack)
        rules = kind.rules
        if halted or sample.state in ("Z", "X"):
            kind = halted or basic("ended")
        elif lock and lock.kind == "gil":
            kind = basic("gil")
        elif lock and kind.mechanism == "futex":
            kind = _by_lock(lock, host.stack(sample.native))
        elif sample.handover and kind.mechanism == "queue":
            kind = basic("coroutine")
        elif "from_source" in kind.traits and proc.coverage.threads and not proc.uses_cuda:
            kind = start
        if kind.mechanism == "unseen" and sample.state == "R":
            kind = basic("running")
        elif kind.mechanism == "unseen" and not proc.coverage.threads and _interrupts_itself(stack):
            kind = basic("lock")
        inherited = len(host.stack(sample.stack)) - len(stack)
        return Wait(kind.mechanism, kind.label, sample, stack, inherited, kind.traits, kind.operation, rules)

    def _waits(self, thread: ThreadNode, halted: WaitKind | None, is_busy: bool) -> list[Wait]:
        """Return the wait in each sample. Most samples show the same as the one before, and need no second thought."""
        waits: list[Wait] = []
        for _, alike in groupby(thread.record.samples, _SIGNS_OF_A_WAIT):
            samples = list(alike)
            waits += self._wait(thread.proc, samples[0], halted, is_busy).in_samples(samples)
        return waits

    def _describe_thread(self, thread: ThreadNode, halted: WaitKind | None) -> ThreadWaits:
        proc, host, samples = thread.proc, thread.proc.host, thread.record.samples
        # A thread that uses little CPU and is caught running has only just woken, so its frames tell more.
        # In a paste, "active" is py-spy's opinion, which it also holds of some blocked reads.
        is_busy = proc.coverage.clock and (thread.cpu_share is None or thread.cpu_share >= thresholds.BUSY_SHARE)
        waits = _filled_in(proc, _with_torn_marked(self._waits(thread, halted, is_busy)))
        roles = self.roles.of_thread(thread, waits)
        if "service" in roles:
            for index, wait in enumerate(waits):
                if wait.mechanism in _POLLS:
                    waits[index] = relabelled(wait, "service")._replace(traits=(), operation="")
        usual = _commonest(thread, waits)
        roles |= self.roles.of_python_stack(host, usual.sample.stack)
        roles |= self.roles.of_native_stack(host, usual.sample.native)
        if any(
            "computing" in self.roles.of_python_stack(host, stack) for stack in {sample.stack for sample in samples}
        ):
            roles |= {"computing"}
        return ThreadWaits(waits, usual, roles)

    def describe(self, proc: ProcessNode) -> ProcessWaits:
        """Return the waits of a process's threads, with the thread that stands for the process first."""
        halted = _halted(proc)
        threads = {thread: self._describe_thread(thread, halted) for thread in proc.threads}
        if not any("event_loop" in waits.roles for waits in threads.values()):
            threads = {thread: _unrelayed(waits) for thread, waits in threads.items()}
        if not proc.coverage.threads and not proc.main.record.main:
            threads = dict(sorted(threads.items(), key=lambda pair: _main_thread_order(pair[1])))
        main, waits = next(iter(threads.items()))
        usual, roles = waits.usual, waits.roles - {"background"}
        if "service" in roles and usual.mechanism == "idle":
            # A paste of nothing but service threads does not show that the process is idle.
            usual = relabelled(usual, "unseen")
        if usual.has("leaves") or _runs_an_exit_handler(proc, usual):
            roles |= {"exiting"}
        names = (proc.record.name or "", " ".join(proc.record.command))
        process_roles = (roles & _PROCESS_ROLES).union(*(self.roles.of_text("command", name) for name in names))
        return ProcessWaits(threads | {main: waits._replace(usual=usual, roles=roles)}, process_roles)


def _interrupts_itself(stack: Stack) -> bool:
    """Return whether a finalizer has called the function that it interrupted. If that blocks, it is on a lock."""
    places = [(frame.file, frame.function) for frame in stack]
    if not places or places[0] not in places[1:]:
        return False
    between = stack[1 : places.index(places[0], 1)]
    return any(frame.name == "__del__" or (frame.file or "").endswith("weakref.py") for frame in between)


def _with_torn_marked(waits: list[Wait]) -> list[Wait]:
    """Mark each sample in which the thread woke, unless another sample has the same wait with the same stack."""
    if not any(wait.sample.woke for wait in waits):
        return waits
    pairs = Counter((wait.mechanism, wait.stack) for wait in waits)
    return [wait._replace(may_be_torn=wait.sample.woke and pairs[wait.mechanism, wait.stack] == 1) for wait in waits]


def _unrelayed(waits: ThreadWaits) -> ThreadWaits:
    """Turn a relayed call into a wait for its future, where no event loop can pass the call on, as after a fork."""
    if not waits.usual.has("relayed"):
        return waits
    return waits._replace(usual=relabelled(waits.usual, "future")._replace(traits=()))


def _spins_throughout(proc: ProcessNode, seen: Wait, waits: list[Wait]) -> bool:
    """Return whether a thread that was seen in a wait for other ranks also spun there in its other samples."""
    # In MPI a running sample may also be a long copy, unless the shared memory was read and would show that.
    shows_traffic = any(sample.segment_digest is not None for sample in proc.record.samples)
    if not seen.has("communicates") or (seen.has("spins") and not shows_traffic):
        return False
    return all(wait.sample.state == "R" and not wait.sample.has_gil for wait in waits)


def _filled_in(proc: ProcessNode, waits: list[Wait]) -> list[Wait]:
    """Give the samples without a native stack the wait that all the others show, if the Python stack has not changed.

    A spinning thread with only a share of a core is often off the core when its native stack is asked for.
    """
    seen = [wait for wait in waits if wait.sample.native is not None]
    if not seen or len(seen) == len(waits):
        return waits
    last = seen[-1]
    if not (last.has("leaves") or _spins_throughout(proc, last, waits)):
        return waits
    if len({wait.stack for wait in waits}) > 1 or len({wait.mechanism for wait in seen}) > 1:
        return waits
    return [last._replace(sample=wait.sample) if wait.sample.native is None else wait for wait in waits]


def _main_thread_order(waits: ThreadWaits) -> tuple[bool, ...]:
    """Return a sort key. In a paste without its main thread, the thread that sorts first stands for the process."""
    wait = waits.usual
    is_idle = "background" in waits.roles or wait.mechanism == "idle"
    was_started_by_threading = bool(wait.stack) and wait.stack[-1].name == "_bootstrap"
    is_unexplained = wait.mechanism in ("unseen", "futex")
    return not wait.has("communicates"), is_idle, was_started_by_threading, is_unexplained


def _runs_an_exit_handler(proc: ProcessNode, wait: Wait) -> bool:
    """Return whether the main thread is in an exit handler: atexit calls it from C, so no module is on the stack."""
    is_python = "".join(proc.record.command[:1]).rpartition("/")[2].startswith("python")
    if not is_python or not proc.coverage.threads or proc.record.forked:
        return False
    is_whole = bool(wait.stack) and wait.sample.state == "S"  # a running thread's stack may be cut short
    return is_whole and not any(frame.name in _STARTS_A_PROGRAM for frame in wait.stack)


def _halted(proc: ProcessNode) -> WaitKind | None:
    """Return the wait of all the threads of a process that cannot run."""
    samples = proc.record.samples[-2:]
    if proc.dead:
        return basic("ended")
    if samples and all(sample.frozen for sample in samples):
        return basic("frozen")
    return basic("stopped") if samples and all(sample.state in ("T", "t") for sample in samples) else None


def _runs_python(host: Host, wait: Wait) -> bool:
    """Return whether the sample's native stack was read up to the interpreter, and shows no wait."""
    frames = host.stack(wait.sample.native)
    return wait.mechanism == "running" and bool(frames) and "PyEval_EvalFrame" in frames[-1].function


def _commonest(thread: ThreadNode, waits: list[Wait]) -> Wait:
    """Return the last wait with the thread's most frequent mechanism, preferring a sample with its own stack."""
    if len(set(map(_SIGNS_OF_A_KIND, waits))) == 1:
        return waits[-1]
    # A spin that was seen to end is no stall, however much of the time it takes. No wake-up would show that it ends.
    if any(wait.has("spins") for wait in waits):
        waits = [wait for wait in waits[1:] if _runs_python(thread.proc.host, wait)] or waits
    # A thread that uses next to no CPU and is caught awake is only queued for a CPU, between two sleeps.
    asleep = [wait for wait in waits if wait.sample.state != "R"]
    if asleep and (thread.share("cpu_s") or 1) < thresholds.ASLEEP_SHARE:
        waits = asleep
    counts = Counter(wait.mechanism for wait in waits)
    return max(reversed(waits), key=lambda wait: (counts[wait.mechanism], bool(wait.stack), not wait.may_be_torn))


def recognise(job: Job) -> dict[ProcessNode, ProcessWaits]:
    recogniser = Recogniser(job.rules)
    waits = {proc: with_work_first(proc, recogniser.describe(proc)) for proc in job.procs}
    helpers = [proc for proc in job.procs if "helper" in waits[proc].roles and proc.parent and proc.coverage.family]
    for helper in helpers:
        for tools in ([child, *child.descendants()] for child in helper.children):
            # What a helper has started is a helper too, but for Python: under a profiler, that is the job itself.
            if not any(tool.record.python for tool in tools):
                waits |= {tool: waits[tool]._replace(roles=waits[tool].roles | {"helper"}) for tool in tools}
    return waits
