"""Puts one writer's lines together into dumps: a process's threads at one moment."""

import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace

from hangdoctor.formats.stacks.stack_lines import FrameLine, OtherLine, ProcessLine, ThreadLine, classify
from hangdoctor.formats.text import MOST_LINE_CHARACTERS
from hangdoctor.model import Frame
from hangdoctor.phrases import shortened

_LOCAL = re.compile(r"(\w{1,80}): (.*)")
_NOTEBOOK_ARROW = re.compile(r"(?:-{1,6}>|│ \u2771) +(\d{1,7}) (.*)")
# A traceback shows a wait only if it was interrupted or timed out. Any other is a crash.
_INTERRUPTED = re.compile(r"KeyboardInterrupt|SignalException|SystemExit|[Tt]ime[d ]{0,2}out")
# What people write above a stack that has no header: "Ranks 1-7:", "**The other workers**".
_CAPTION = re.compile(r".{1,200}:\W{0,4}$|(?:#{1,6} |\*\*|[=-]{2,40} )[^:]{1,200}$")
_RANK_LIST = re.compile(
    r"[\W_]{0,12}(?:[A-Za-z]{1,12} ){0,3}[Rr]anks? ?"
    r"(\d{1,5}(?:(?:[,/&\u2013-]| ?, | and | [&-] )\d{1,5}){0,64})(?![\d/])\D{0,80}$"
)
_SOURCE_INDENT = 4
_MOST_FRAMES, _MOST_RANKS, _MOST_COPIES = 1000, 1024, 16384


@dataclass
class DumpedThread:
    header: ThreadLine
    frames: list[FrameLine] = field(default_factory=list)
    """As they were written."""
    sources: dict[Frame, str] = field(default_factory=dict)
    locals: list[tuple[int, str, str]] = field(default_factory=list)
    """The position in `frames`, the name and the value's text."""
    ended_by: str | None = None
    has_header: bool = True

    def has(self, kind: str) -> bool:
        return any(each.kind == kind for each in self.frames)

    @property
    def shows_a_wait(self) -> bool:
        return bool(self.frames) and (self.ended_by is None or bool(_INTERRUPTED.search(self.ended_by)))


@dataclass
class Dump:
    pid: int | None = None
    command: str = ""
    parent: int | None = None
    python: str | None = None
    rank: int | None = None
    unreadable: str | None = None
    threads: list[DumpedThread] = field(default_factory=list)
    by_id: dict[int, DumpedThread] = field(default_factory=dict)
    has_main: bool = False


def _listed_ranks(caption: str) -> list[int]:
    if not (found := _RANK_LIST.match(caption)):
        return []
    spans = re.findall(r"(\d+)(?: ?[\u2013-] ?(\d+))?", found[1])
    ranges = [range(int(first), int(last or first) + 1) for first, last in spans]
    return [rank for each in ranges for rank in each] if sum(map(len, ranges)) <= _MOST_RANKS else []


def _begins_another_stack(thread: DumpedThread, line: FrameLine) -> bool:
    """Where no header says so: the stack has reached its outermost frame, and no import or runner lies beyond."""
    if thread.has_header or len(thread.frames) < 2 or line.kind != "python" or line.outermost_first:
        return False
    last = thread.frames[-1].frame
    return (
        last.function == "<module>"
        and not re.search(
            r"^<|importlib|runpy|compile_tasks|exec|load|_run_|run_code", f"{line.frame.file} {line.frame.function}"
        )
        and "importlib" not in (thread.frames[-2].frame.file or "")
    ) or (last.function.endswith("_bootstrap") and (last.file or "").endswith("threading.py"))


def _begins_a_dump(text: str) -> bool:
    line = classify(text[:MOST_LINE_CHARACTERS].strip())
    if isinstance(line, OtherLine):
        return line.kind in ("parent", "version", "unreadable")
    if isinstance(line, ThreadLine):
        return line.form != "traceback"
    return isinstance(line, FrameLine)


def false_headings(lines: Iterable[tuple[Hashable, str]]) -> set[int]:
    """Return where a line such as "Process 2: done" heads no dump. Each line comes with its writer."""
    found: set[int] = set()
    awaiting: dict[Hashable, int] = {}
    for at, (writer, line) in enumerate(lines):
        if writer in awaiting:
            heading = awaiting.pop(writer)
            if _begins_a_dump(line):
                found.remove(heading)
        if line.startswith("Process "):
            awaiting[writer] = at
            found.add(at)
    return found


class DumpReader:
    def __init__(self) -> None:
        self._dumps: list[tuple[Dump, list[int]]] = []
        self.forms: dict[str, None] = {}
        self._dump: Dump | None = None
        self._thread: DumpedThread | None = None
        self._rank: int | None = None
        self._other_ranks: list[int] = []
        self._caption: str | None = None
        self._in_locals = self._after_frame = self._chained = False
        self._in_source = False
        self._locals_indent = 0

    @property
    def dumps(self) -> list[Dump]:
        """One stack under "Ranks 1-7:" is a dump of each, though its ids are those of one."""
        found = []
        for dump, other_ranks in self._dumps:
            found.append(dump)
            for rank in other_ranks if len(found) < _MOST_COPIES else ():
                threads = [replace(each, header=each.header._replace(tid=None)) for each in dump.threads]
                found.append(replace(dump, pid=None, rank=rank, threads=threads))
        return found

    def feed(self, text: str) -> bool:
        """False for a line that is not part of a dump, and so belongs to the log."""
        indent = len(text) - len(text.lstrip())
        text = text[:MOST_LINE_CHARACTERS].strip()
        line = classify(text)
        # Python 3.13 prints every line of a frame's statement.
        is_source = line is None and self._in_source and indent >= _SOURCE_INDENT
        if isinstance(line, FrameLine):
            self._in_source = line.form == "traceback"
        elif indent < _SOURCE_INDENT:
            self._in_source = False
        if isinstance(line, OtherLine) and line.kind == "locals":
            self._locals_indent = indent
        # The log goes on further left, below the last frame's variables.
        if line is None and self._in_locals and indent < self._locals_indent:
            self._in_locals = False
        return self._read(text) or is_source

    def _read(self, text: str) -> bool:
        line, after_frame, thread = classify(text), self._after_frame, self._thread
        caption, self._caption, self._after_frame = self._caption, None, False
        if caption and isinstance(line, FrameLine | ThreadLine | ProcessLine):
            self._read_caption(caption, isinstance(line, FrameLine))
        elif (
            line is None
            and not self._in_locals
            and len(text) < 200
            and (text[-1:] in ":*=-" or text[0] == "#" or "ank" in text)
        ):
            is_source = after_frame and thread and thread.frames[-1].form in ("traceback", "py-bt", "pystack")
            self._caption = None if is_source else text
        if (
            self._in_locals
            and thread
            and not isinstance(line, ProcessLine | ThreadLine)
            and (local := _LOCAL.match(text))
        ):
            thread.locals.append((len(thread.frames) - 1, local[1], local[2]))
        elif isinstance(line, FrameLine):
            self._add_frame(line)
        elif isinstance(line, ThreadLine):
            self._add_thread(line)
            return line.form != "traceback"
        elif isinstance(line, ProcessLine):
            self._begin(line.pid).command = line.command
        elif isinstance(line, OtherLine):
            return self._add_other(line)
        elif thread and thread.frames and thread.frames[-1].kind == "python" and not thread.ended_by:
            return self._add_source(thread, text, after_frame)
        else:
            return self._in_locals
        return True

    def _read_caption(self, caption: str, before_a_frame: bool) -> None:
        thread = self._thread
        if ranks := _listed_ranks(caption):
            self._rank, *self._other_ranks = ranks
            self._dump = self._thread = None
        elif before_a_frame and thread and thread.frames and not thread.has_header and _CAPTION.match(caption):
            self._thread = None
            if "thread" not in caption.lower():
                self._dump, self._rank, self._other_ranks = None, None, []

    def _begin(self, pid: int | None = None) -> Dump:
        self._dump, self._thread, self._in_locals = Dump(pid, rank=self._rank), None, False
        self._dumps.append((self._dump, self._other_ranks))
        self._other_ranks = []
        return self._dump

    def _add_source(self, thread: DumpedThread, text: str, after_frame: bool) -> bool:
        last = thread.frames[-1]
        if arrow := _NOTEBOOK_ARROW.match(text):
            thread.frames[-1] = last._replace(frame=Frame(last.frame.function, last.frame.file, int(arrow[1])))
            thread.sources[thread.frames[-1].frame] = shortened(arrow[2].strip("│ "), 240)
        elif after_frame and last.form in ("traceback", "py-bt") and text and not text[0].isdigit():
            thread.sources[last.frame] = shortened(text, 240)
        else:
            return self._in_locals
        return True

    def _add_thread(self, header: ThreadLine) -> None:
        dump, current, number = self._dump, self._thread, header.tid or header.ident
        self._in_locals = False
        self.forms[header.form] = None
        if header.form == "py-bt" and current and current.header.form in ("gdb", "lldb") and not current.has("python"):
            current.header = current.header._replace(form="py-bt")
            return
        if (
            header.form == "gdb"
            and dump
            and (earlier := dump.by_id.get(number or 0))
            and not earlier.has("python")
            and not header.main
        ):
            # `thread apply all py-bt` goes over the same threads again; a second `bt` starts anew at its #0.
            self._thread = earlier
            return
        if header.form == "traceback" and self._chained and current and current.shows_a_wait:
            self._thread = DumpedThread(header)
            return
        self._chained = False
        alone = header.form in ("traceback", "dmesg", "py-bt")
        other_kind = dump and dump.threads and dump.threads[0].header.form in ("traceback", "dmesg")
        if (
            dump is None
            or (alone and dump.threads)
            or other_kind
            or (header.main and dump.has_main)
            or number in dump.by_id
        ):
            shared = current.frames if current and not current.frames and current.header.main and header.main else None
            dump = self._begin()
            self._thread = DumpedThread(header) if shared is None else DumpedThread(header, shared)
        else:
            self._thread = DumpedThread(header)
        dump.threads.append(self._thread)
        dump.has_main |= header.main
        if number:
            dump.by_id[number] = self._thread

    def _add_bare_thread(self, first: FrameLine) -> None:
        self._add_thread(ThreadLine(first.form))
        assert self._thread
        self._thread.has_header = False

    def _add_frame(self, line: FrameLine) -> None:
        thread = self._thread
        if thread and line.first and thread.has("native"):
            self._begin()
            self._add_thread(thread.header._replace(form=line.form))
        elif thread and _begins_another_stack(thread, line):
            if thread.frames[-1].frame.function == "<module>":
                self._dump, self._rank = None, None
            self._add_bare_thread(line)
        elif (
            thread is None
            or thread.ended_by
            or (thread.frames and (line.kind == "kernel") != (thread.frames[-1].kind == "kernel"))
        ):
            self._add_bare_thread(line)
        assert self._thread
        form = self._thread.header.form
        if len(self._thread.frames) < _MOST_FRAMES:
            self._thread.frames.append(line._replace(form=form, outermost_first=False) if form == "py-bt" else line)
        self._in_locals, self._after_frame = False, True

    def _add_other(self, line: OtherLine) -> bool:
        dump, thread = self._dump, self._thread
        if line.kind == "locals":
            self._in_locals = True
        elif line.kind == "library" and thread and thread.frames and (last := thread.frames[-1]).kind == "native":
            thread.frames[-1] = last._replace(frame=Frame(last.frame.function, library=line.text.rpartition("/")[2]))
        elif line.kind == "parent" and dump:
            dump.parent = int(line.text)
        elif line.kind == "version" and dump:
            dump.python = line.text
        elif line.kind == "unreadable" and dump and not dump.threads:
            dump.unreadable = line.text
            self.forms["py-spy"] = None
        elif line.kind == "exception" and thread and thread.header.form == "traceback" and thread.frames:
            thread.ended_by = thread.ended_by or line.text
        elif line.kind == "chained":
            self._chained = True
        elif line.kind in ("restart", "rank"):
            self._rank = int(line.text) if line.kind == "rank" else self._rank
            self._dump, self._thread, self._in_locals = None, None, False
        return line.kind in ("locals", "parent", "version", "filler")
