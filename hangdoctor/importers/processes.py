"""Tells which dumps are of the same process, and makes them its samples."""

import itertools
import re
from collections import Counter
from dataclasses import dataclass, field

from hangdoctor.formats.paste.pasted_lines import Origin
from hangdoctor.formats.ps import PsRow
from hangdoctor.formats.stacks.dumps import Dump, DumpedThread
from hangdoctor.formats.stacks.values import local_value
from hangdoctor.knowledge.names import SECRET
from hangdoctor.knowledge.paths import is_library
from hangdoctor.knowledge.ranks import standard
from hangdoctor.model import Exit, Frame, Process, ProcessSample, SourceLine, Stack, StackTable, Thread, ThreadSample

_OUTERMOST = ("<module>", "_run_module_as_main", "_shutdown", "_exit_function")
_STARTS_A_STACK = (*_OUTERMOST[:2], "_bootstrap", "spawn_main")
# In a library these wait, and call none of the job's code.
_ENDS_A_STACK = re.compile(
    r"_?(?:wait|acquire|select|poll|sleep|recv\w*|read|readinto|join|result|get|synchronize|barrier|broadcast\w*"
    r"|all_(?:reduce|gather|to_all)\w*|reduce_scatter\w*|send|try_wait|wait_for_tstate_lock)"
)
_LOCAL_RANK = re.compile(r"--local[-_]rank[= ](\d{1,5})")
_MOST_SAMPLES = 32
# So few rows of ps or top were picked by whoever pasted them.
_MOST_PICKED_ROWS = 4


@dataclass
class Subject:
    """One process, with each dump that shows it."""

    pid: int | None
    rank: int | None
    dumps: list[Dump] = field(default_factory=list)


def _depth(end: Frame, beside: Frame) -> int:
    """1 if a stack would end on this frame, -1 if it would start there, and 0 where the frame does not tell."""
    name, file = end.name, end.file or ""
    if name in _STARTS_A_STACK:
        return 0 if "importlib" in (beside.file or "") and name == "<module>" else -1
    return int(bool(_ENDS_A_STACK.fullmatch(name)) and (is_library(file) or "distributed_c10d" in file))


def _is_outermost_first(thread: DumpedThread) -> bool:
    """People turn stacks round, so the frames count for more than their form, except under Python's own header."""
    python = [each for each in thread.frames if each.kind == "python"]
    if len(python) < 2 or (python[0].outermost_first and thread.has_header):
        return bool(python) and python[0].outermost_first
    first, last = _depth(python[0].frame, python[1].frame), _depth(python[-1].frame, python[-2].frame)
    if first == last or (thread.has_header and (first >= 0 or python[-1].frame.function in _OUTERMOST)):
        return python[0].outermost_first
    return first < last


def _stacks(thread: DumpedThread) -> tuple[Stack, Stack, Stack, list[int]]:
    """Python, native and kernel frames, innermost first; and where each Python frame was written."""
    written = list(enumerate(thread.frames))
    if _is_outermost_first(thread):
        written.reverse()
    inner = itertools.takewhile(
        lambda each: each.kind == "native" and "PyEval_EvalFrame" not in each.frame.function,
        (each for _, each in written),
    )
    return (
        tuple(each.frame for _, each in written if each.kind == "python"),
        tuple(each.frame for each in inner),
        tuple(each.frame for each in thread.frames if each.kind == "kernel"),
        [at for at, each in written if each.kind == "python"],
    )


def _main_of(dump: Dump) -> DumpedThread | None:
    def is_main(thread: DumpedThread) -> bool:
        ends = (each.frame.function for each in (*thread.frames[:1], *thread.frames[-1:]))
        return (
            (dump.pid is not None and thread.header.tid == dump.pid)
            or thread.header.form == "traceback"
            or any(name in (*_OUTERMOST, "_start", "main") for name in ends)
        )

    return next((each for each in dump.threads if each.header.main), None) or next(filter(is_main, dump.threads), None)


def identify(name: str, origin: Origin, dump: Dump) -> tuple[object, int | None]:
    """What dumps of one process have in common, and its PID. Where in doubt, they are different processes."""
    main = _main_of(dump)
    pid = dump.pid or (main.header.tid if main else None) or origin.pid
    main = main or next(iter(dump.threads), None)
    if main and main.header.form == "traceback":
        return id(dump), None
    frames = tuple(each.frame for each in main.frames) if main else ()
    forked = any((frame.file or "").endswith("popen_fork.py") for frame in frames)
    if pid:
        # In containers, processes on different hosts have the same PID.
        return (pid, origin.rank, origin.writer, dump.command), pid
    if main and main.header.ident and not forked:
        return (name, origin, main.header.ident), None
    return (origin, frames), None


def _sample(thread: DumpedThread, index: int, table: StackTable, state: str | None) -> ThreadSample:
    python, native, kernel, written_at = _stacks(thread)
    depths = {at: len(python) - 1 - position for position, at in enumerate(written_at)}
    values = tuple(
        local_value(depths[at], name, text)
        for at, name, text in thread.locals
        if at in depths and not SECRET.search(name)
    )
    stack, in_native, in_kernel = (table.add(each or None) for each in (python, native, kernel))
    return ThreadSample(
        index,
        state or thread.header.state,
        stack=stack,
        native=in_native,
        kernel=in_kernel,
        values=values,
        has_gil=thread.header.has_gil,
    )


def _threads(subject: Subject, table: StackTable, state: str | None) -> tuple[Thread, ...]:
    found: dict[object, list[tuple[int, DumpedThread]]] = {}
    for index, dump in enumerate(subject.dumps[-_MOST_SAMPLES:]):
        main = _main_of(dump)
        for position, thread in enumerate(dump.threads):
            if thread.frames:
                found.setdefault(
                    "main" if thread is main else thread.header.tid or thread.header.ident or (position,), []
                ).append((index, thread))
    threads = []
    for key, seen in found.items():
        # Two tools' views of one moment are not two moments.
        best = max(seen, key=lambda each: each[1].has("python"))[1].header
        samples = tuple(
            _sample(thread, index, table, state if key == "main" else None)
            for index, thread in seen
            if thread.header.form == best.form
        )
        threads.append(Thread(samples, best.tid, best.ident, best.name, main=key == "main"))
    return tuple(threads)


def _from_row(row: PsRow) -> Process:
    ended = Exit(0, row.pid) if row.state == "Z" else None
    return Process(
        row.pid,
        row.parent,
        command=tuple(row.command.split()),
        user=row.user,
        exit=ended,
        samples=(ProcessSample(state=row.state),),
    )


def _process(subject: Subject, row: PsRow | None, table: StackTable, local_rank: str | None) -> Process:
    last, state = subject.dumps[-1], row.state if row and row.state in ("D", "T", "t") else None
    header = last.threads[0].header if last.threads else None
    return Process(
        subject.pid,
        last.parent or (row.parent if row else header.parent if header else None),
        name=header.name if header and header.form == "dmesg" else None,
        command=tuple((last.command or (row.command if row else "")).split()),
        user=row.user if row else None,
        python=last.python,
        rank=subject.rank,
        environment={standard().local_rank: local_rank} if local_rank else None,
        samples=(ProcessSample(state=state),) if state else (),
        threads=_threads(subject, table, state),
    )


def processes(subjects: list[Subject], rows: list[PsRow], table: StackTable) -> list[Process]:
    by_pid = {row.pid: row for row in rows}
    local_ranks = [found[1] if (found := _LOCAL_RANK.search(each.dumps[-1].command)) else None for each in subjects]
    # Local ranks repeat from host to host, and then they number nothing.
    unique = all(count == 1 for rank, count in Counter(local_ranks).items() if rank)
    found_processes = [
        _process(each, by_pid.get(each.pid or 0), table, rank if unique else None)
        for each, rank in zip(subjects, local_ranks, strict=True)
    ]
    dumped = {each.pid for each in found_processes}
    kin = dumped | {each.parent for each in found_processes}
    is_picked = not subjects and len(by_pid) <= _MOST_PICKED_ROWS
    # Of a whole machine's table, only what is near the dumped processes, or amiss, concerns the job.
    return found_processes + [
        _from_row(row)
        for row in by_pid.values()
        if row.pid not in dumped
        and row.state in ("D", "T", "Z")
        and (is_picked or row.parent in kin - {None} or re.search(r"python|pt_|torch", row.command))
    ]


def sources(subjects: list[Subject]) -> tuple[SourceLine, ...]:
    texts = {
        frame: text
        for each in subjects
        for dump in each.dumps
        for thread in dump.threads
        for frame, text in thread.sources.items()
    }
    return tuple(
        dict.fromkeys(
            SourceLine(frame.file, frame.line, text) for frame, text in texts.items() if frame.file and frame.line
        )
    )
