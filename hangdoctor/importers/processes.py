"""Tells which dumps are of the same process, and makes them its samples."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from hangdoctor.formats.paste.pasted_lines import Origin
from hangdoctor.formats.ps import PsRow
from hangdoctor.formats.stacks.dumps import Dump, DumpedThread
from hangdoctor.formats.stacks.stack_lines import FrameLine, ThreadLine
from hangdoctor.formats.stacks.values import local_value
from hangdoctor.knowledge.names import SECRET
from hangdoctor.knowledge.paths import is_library
from hangdoctor.knowledge.ranks import standard
from hangdoctor.model import (
    Exit,
    Frame,
    Process,
    ProcessSample,
    SourceLine,
    Stack,
    StackTable,
    Thread,
    ThreadSample,
    Value,
)

_OUTERMOST = ("<module>", "_run_module_as_main", "_shutdown", "_exit_function")
_STARTS_A_STACK = (*_OUTERMOST[:2], "_bootstrap", "spawn_main")
# In a library, functions of these names wait, and call none of the job's code.
_ENDS_A_STACK = re.compile(
    r"_?(?:wait|acquire|select|poll|sleep|recv\w*|read|readinto|join|result|get|synchronize|barrier|broadcast\w*"
    r"|all_(?:reduce|gather|to_all)\w*|reduce_scatter\w*|send|try_wait|wait_for_tstate_lock)"
)
_LOCAL_RANK = re.compile(r"--local[-_]rank[= ](\d{1,5})")
_OF_A_JOB = re.compile(r"python|pt_|torch")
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
    """Return 1 if a stack would end on this frame, -1 if it would start there, and 0 where the frame does not tell."""
    name, file = end.name, end.file or ""
    if name in _STARTS_A_STACK:
        return 0 if "importlib" in (beside.file or "") and name == "<module>" else -1
    return int(bool(_ENDS_A_STACK.fullmatch(name)) and (is_library(file) or "distributed_c10d" in file))


def _is_outermost_first(python: list[FrameLine], has_header: bool) -> bool:
    """Return whether the frames come outermost first. People turn stacks round, so the form alone does not tell."""
    by_form = bool(python) and python[0].outermost_first
    # Under Python's own header, a traceback is as Python wrote it.
    if len(python) < 2 or (by_form and has_header):
        return by_form
    if has_header and python[-1].frame.function in _OUTERMOST:
        return by_form
    first, last = _depth(python[0].frame, python[1].frame), _depth(python[-1].frame, python[-2].frame)
    if first == last or (has_header and first >= 0):
        return by_form
    return first < last


def _native_stack(lines: list[FrameLine]) -> Stack:
    """Return the native frames inside the innermost Python frame. The lines come innermost first."""
    frames = []
    for line in lines:
        if line.kind != "native" or "PyEval_EvalFrame" in line.frame.function:
            break
        frames.append(line.frame)
    return tuple(frames)


def _values(thread: DumpedThread, is_outermost_first: bool) -> tuple[Value, ...]:
    positions = [position for position, line in enumerate(thread.frames) if line.kind == "python"]
    depths = {position: depth for depth, position in enumerate(positions if is_outermost_first else positions[::-1])}
    return tuple(
        local_value(depths[position], name, text)
        for position, name, text in thread.locals
        if position in depths and not SECRET.search(name)
    )


def _sample(thread: DumpedThread, index: int, table: StackTable, state: str | None) -> ThreadSample:
    python = [line for line in thread.frames if line.kind == "python"]
    is_outermost_first = _is_outermost_first(python, thread.has_header)
    direction = -1 if is_outermost_first else 1
    return ThreadSample(
        index,
        state or thread.header.state,
        stack=table.add(tuple([line.frame for line in python[::direction]]) or None),
        native=table.add(_native_stack(thread.frames[::direction]) or None),
        kernel=table.add(tuple([line.frame for line in thread.frames if line.kind == "kernel"]) or None),
        values=_values(thread, is_outermost_first) if thread.locals else (),
        has_gil=thread.header.has_gil,
    )


def _main_of(dump: Dump) -> DumpedThread | None:
    for thread in dump.threads:
        if thread.header.main:
            return thread
    for thread in dump.threads:
        has_the_pid = dump.pid is not None and thread.header.tid == dump.pid
        ends = {line.frame.function for line in (*thread.frames[:1], *thread.frames[-1:])}
        if has_the_pid or thread.header.form == "traceback" or ends & {*_OUTERMOST, "_start", "main"}:
            return thread
    return None


def identify(name: str, origin: Origin, dump: Dump) -> tuple[object, int | None]:
    """Return a key that the dumps of one process share, and its PID. Where in doubt, dumps get different keys."""
    main = _main_of(dump)
    pid = dump.pid or (main.header.tid if main else None) or origin.pid
    main = main or next(iter(dump.threads), None)
    if main and main.header.form == "traceback":
        return id(dump), None
    if pid:
        # In containers, processes on different hosts have the same PID.
        return (pid, origin.rank, origin.writer, dump.command), pid
    frames = tuple(line.frame for line in main.frames) if main else ()
    # A forked child has its parent's thread id.
    is_forked = any((frame.file or "").endswith("popen_fork.py") for frame in frames)
    if main and main.header.ident and not is_forked:
        return (name, origin, main.header.ident), None
    return (origin, frames), None


def _sightings(subject: Subject) -> dict[object, list[tuple[int, DumpedThread]]]:
    """Return each thread as the dumps show it, with each dump's index. The main thread has the key "main"."""
    sightings: dict[object, list[tuple[int, DumpedThread]]] = defaultdict(list)
    for index, dump in enumerate(subject.dumps[-_MOST_SAMPLES:]):
        main = _main_of(dump)
        for position, thread in enumerate(dump.threads):
            if thread.frames:
                key = "main" if thread is main else thread.header.number or (position,)
                sightings[key].append((index, thread))
    return sightings


def _thread(sightings: list[tuple[int, DumpedThread]], is_main: bool, table: StackTable, state: str | None) -> Thread:
    """Return a thread as one tool shows it, since two tools' views of one moment are not two samples."""
    _, best = max(sightings, key=lambda sighting: sighting[1].has("python"))
    header, state = best.header, state if is_main else None
    samples = [_sample(thread, index, table, state) for index, thread in sightings if thread.header.form == header.form]
    return Thread(tuple(samples), header.tid, header.ident, header.name, main=is_main)


def _from_row(row: PsRow) -> Process:
    return Process(
        row.pid,
        row.parent,
        command=tuple(row.command.split()),
        user=row.user,
        exit=Exit(0, row.pid) if row.state == "Z" else None,
        samples=(ProcessSample(state=row.state),),
    )


def _process(subject: Subject, row: PsRow | None, table: StackTable, local_rank: str | None) -> Process:
    last = subject.dumps[-1]
    header = last.threads[0].header if last.threads else ThreadLine("")
    row = row or PsRow(0, header.parent, None, None, "")
    state = row.state if row.state in ("D", "T", "t") else None
    return Process(
        subject.pid,
        last.parent or row.parent,
        name=header.name if header.form == "dmesg" else None,
        command=tuple((last.command or row.command).split()),
        user=row.user,
        python=last.python,
        rank=subject.rank,
        environment={standard().local_rank: local_rank} if local_rank else None,
        samples=(ProcessSample(state=state),) if state else (),
        threads=tuple([_thread(seen, key == "main", table, state) for key, seen in _sightings(subject).items()]),
    )


def _local_ranks(subjects: list[Subject]) -> list[str | None]:
    """Return each command's --local-rank. Local ranks repeat from host to host, and then they number nothing."""
    matches = [_LOCAL_RANK.search(subject.dumps[-1].command) for subject in subjects]
    ranks = [match[1] for match in matches if match]
    are_unique = len(set(ranks)) == len(ranks)
    return [match[1] if match and are_unique else None for match in matches]


def processes(subjects: list[Subject], rows: list[PsRow], table: StackTable) -> list[Process]:
    """Return the dumped processes, and then those in the rows of ps that are amiss and may be of the job."""
    by_pid = {row.pid: row for row in rows}
    dumped = [
        _process(subject, by_pid.get(subject.pid or 0), table, local_rank)
        for subject, local_rank in zip(subjects, _local_ranks(subjects), strict=True)
    ]
    pids = {process.pid for process in dumped}
    amiss = [row for row in by_pid.values() if row.pid not in pids and row.state in ("D", "T", "Z")]
    is_whole_machine = subjects or len(by_pid) > _MOST_PICKED_ROWS
    if is_whole_machine:
        kin = (pids | {process.parent for process in dumped}) - {None}
        amiss = [row for row in amiss if row.parent in kin or _OF_A_JOB.search(row.command)]
    return dumped + [_from_row(row) for row in amiss]


def sources(subjects: list[Subject]) -> tuple[SourceLine, ...]:
    texts: dict[Frame, str] = {}
    for subject in subjects:
        for dump in subject.dumps:
            for thread in dump.threads:
                texts |= thread.sources
    lines = (SourceLine(frame.file, frame.line, text) for frame, text in texts.items() if frame.file and frame.line)
    return tuple(dict.fromkeys(lines))
