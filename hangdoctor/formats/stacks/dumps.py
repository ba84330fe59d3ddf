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
_RUNS_A_MODULE = re.compile(r"^<|importlib|runpy|compile_tasks|exec|load|_run_|run_code")
_SOURCE_INDENT = 4
MOST_FRAMES = 1000
_MOST_RANKS, _MOST_COPIES = 1024, 16384


@dataclass(slots=True)
class DumpedThread:
    header: ThreadLine
    frames: list[FrameLine] = field(default_factory=list)
    """In the order in which they were written."""
    sources: dict[Frame, str] = field(default_factory=dict)
    locals: list[tuple[int, str, str]] = field(default_factory=list)
    """The position in `frames`, the name and the value's text."""
    ended_by: str | None = None
    """The exception below a traceback."""
    has_header: bool = True

    def has(self, kind: str) -> bool:
        return any(line.kind == kind for line in self.frames)

    @property
    def shows_a_wait(self) -> bool:
        return bool(self.frames) and (self.ended_by is None or bool(_INTERRUPTED.search(self.ended_by)))


@dataclass(slots=True)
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

    @property
    def has_content(self) -> bool:
        return bool(self.unreadable) or any(thread.frames for thread in self.threads)

    def can_take(self, header: ThreadLine) -> bool:
        """Return whether a thread may be of this dump. Tracebacks and kernel stacks are each a dump by themselves."""
        if not self.threads:
            return True
        if header.form in ("traceback", "dmesg", "py-bt") or self.threads[0].header.form in ("traceback", "dmesg"):
            return False
        return not (header.main and self.has_main) and header.number not in self.by_id

    def add(self, thread: DumpedThread) -> None:
        self.threads.append(thread)
        self.has_main |= thread.header.main
        if number := thread.header.number:
            self.by_id[number] = thread


def _listed_ranks(caption: str) -> list[int]:
    if not (listing := _RANK_LIST.match(caption)):
        return []
    spans = re.findall(r"(\d+)(?: ?[\u2013-] ?(\d+))?", listing[1])
    ranges = [range(int(first), int(last or first) + 1) for first, last in spans]
    return [rank for ranks in ranges for rank in ranks] if sum(map(len, ranges)) <= _MOST_RANKS else []


def _may_be_a_caption(text: str) -> bool:
    is_marked = text.endswith((":", "*", "=", "-")) or text.startswith("#")
    return len(text) < 200 and (is_marked or "ank" in text)


def _begins_another_stack(thread: DumpedThread, line: FrameLine) -> bool:
    """Return whether a stack with no header has reached its outermost frame, and no import or runner lies beyond."""
    if thread.has_header or len(thread.frames) < 2:
        return False
    if line.kind != "python" or line.outermost_first:
        return False
    last = thread.frames[-1].frame
    if last.function != "<module>":
        return last.function.endswith("_bootstrap") and (last.file or "").endswith("threading.py")
    is_imported = "importlib" in (thread.frames[-2].frame.file or "")
    return not is_imported and not _RUNS_A_MODULE.search(f"{line.frame.file} {line.frame.function}")


def _can_continue(thread: DumpedThread, line: FrameLine) -> bool:
    """Return whether a frame may follow a thread's last one. A kernel stack is never mixed with another."""
    if thread.ended_by:
        return False
    return not thread.frames or (line.kind == "kernel") == (thread.frames[-1].kind == "kernel")


def _add_source(thread: DumpedThread, text: str, is_expected: bool) -> bool:
    """Keep a line as the source of the thread's last frame, if it is that. Return whether it is."""
    if thread.ended_by:
        return False
    last = thread.frames[-1]
    if arrow := _NOTEBOOK_ARROW.match(text):
        thread.frames[-1] = last._replace(frame=Frame(last.frame.function, last.frame.file, int(arrow[1])))
        thread.sources[thread.frames[-1].frame] = shortened(arrow[2].strip("│ "), 240)
        return True
    if is_expected and text and not text[0].isdigit():
        thread.sources[last.frame] = shortened(text, 240)
        return True
    return False


def _begins_a_dump(text: str) -> bool:
    line = classify(text[:MOST_LINE_CHARACTERS].strip())
    if isinstance(line, OtherLine):
        return line.kind in ("parent", "version", "unreadable")
    if isinstance(line, ThreadLine):
        return line.form != "traceback"
    return isinstance(line, FrameLine)


def false_headings(lines: Iterable[tuple[Hashable, str]]) -> set[int]:
    """Return the places of lines such as "Process 2: done" that head no dump. Each line comes with its writer."""
    places: set[int] = set()
    unconfirmed: dict[Hashable, int] = {}
    for place, (writer, line) in enumerate(lines):
        if writer in unconfirmed:
            heading = unconfirmed.pop(writer)
            if _begins_a_dump(line):
                places.remove(heading)
        if line.startswith("Process "):
            unconfirmed[writer] = place
            places.add(place)
    return places


class DumpReader:
    def __init__(self) -> None:
        self.forms: dict[str, None] = {}
        self._dumps: list[tuple[Dump, list[int]]] = []  # each with the other ranks that its caption lists
        self._dump: Dump | None = None
        self._thread: DumpedThread | None = None
        self._rank: int | None = None
        self._other_ranks: list[int] = []
        self._caption: str | None = None
        self._in_locals = self._in_source = self._after_frame = self._chained = False
        self._locals_indent = 0

    def dumps(self) -> list[Dump]:
        """Return the dumps so far. One under "Ranks 1-7:" is copied for each further rank, without its ids."""
        dumps = []
        for dump, other_ranks in self._dumps:
            dumps.append(dump)
            if len(dumps) < _MOST_COPIES:
                for rank in other_ranks:
                    threads = [replace(thread, header=thread.header._replace(tid=None)) for thread in dump.threads]
                    dumps.append(replace(dump, pid=None, rank=rank, threads=threads))
        return [dump for dump in dumps if dump.has_content]

    def feed(self, text: str) -> bool:
        """Take the writer's next line. Return False if it is no part of a dump, and so belongs to the log."""
        indent = len(text) - len(text.lstrip())
        text = text[:MOST_LINE_CHARACTERS].strip()
        line = classify(text)
        caption, self._caption = self._caption, None
        after_frame, self._after_frame = self._after_frame, False
        if isinstance(line, FrameLine):
            self._in_source = line.form == "traceback"
        elif indent < _SOURCE_INDENT:
            self._in_source = False
        if line is None:
            # Python 3.13 prints every line of a frame's statement.
            return self._add_text(text, indent, after_frame) or self._in_source
        if caption and not isinstance(line, OtherLine):
            self._read_caption(caption, isinstance(line, FrameLine))
        if isinstance(line, ThreadLine):
            self._add_thread(line)
            return line.form != "traceback"
        if isinstance(line, ProcessLine):
            self._begin(line.pid).command = line.command
            return True
        if self._in_locals and self._add_local(text):
            return True
        if isinstance(line, FrameLine):
            self._add_frame(line)
            return True
        return self._add_other(line, indent)

    def _add_text(self, text: str, indent: int, after_frame: bool) -> bool:
        """Take a line of no known form. Return whether it is a variable or a frame's source."""
        # The log goes on further left, below the last frame's variables.
        if indent < self._locals_indent:
            self._in_locals = False
        if self._in_locals and self._add_local(text):
            return True
        thread = self._thread
        last = thread.frames[-1] if thread and thread.frames else None
        form_above = last.form if last and after_frame else None
        if not self._in_locals and form_above not in ("traceback", "py-bt", "pystack") and _may_be_a_caption(text):
            self._caption = text
        if thread and last and last.kind == "python":
            return _add_source(thread, text, form_above in ("traceback", "py-bt")) or self._in_locals
        return self._in_locals

    def _add_local(self, text: str) -> bool:
        if not self._thread or not (local := _LOCAL.match(text)):
            return False
        self._thread.locals.append((len(self._thread.frames) - 1, local[1], local[2]))
        return True

    def _read_caption(self, caption: str, before_a_frame: bool) -> None:
        thread = self._thread
        ends_a_bare_stack = thread and thread.frames and not thread.has_header
        if ranks := _listed_ranks(caption):
            self._rank, *self._other_ranks = ranks
            self._dump = self._thread = None
        elif before_a_frame and ends_a_bare_stack and _CAPTION.match(caption):
            self._thread = None
            if "thread" not in caption.lower():
                self._dump, self._rank, self._other_ranks = None, None, []

    def _begin(self, pid: int | None = None) -> Dump:
        self._dump, self._thread, self._in_locals = Dump(pid, rank=self._rank), None, False
        self._dumps.append((self._dump, self._other_ranks))
        self._other_ranks = []
        return self._dump

    def _resume_thread(self, header: ThreadLine) -> bool:
        """Go on with a thread that the debugger has shown already, if the header is of one. Return whether it is."""
        thread = self._thread
        if header.form == "py-bt" and thread and thread.header.form in ("gdb", "lldb"):
            if not thread.has("python"):
                thread.header = thread.header._replace(form="py-bt")
                return True
        elif header.form == "gdb" and self._dump and not header.main:
            # `thread apply all py-bt` goes over the same threads again; a second `bt` starts anew at its #0.
            earlier = self._dump.by_id.get(header.number or 0)
            if earlier and not earlier.has("python"):
                self._thread = earlier
                return True
        return False

    def _add_thread(self, header: ThreadLine) -> None:
        self._in_locals = False
        self.forms[header.form] = None
        if self._resume_thread(header):
            return
        dump, previous, thread = self._dump, self._thread, DumpedThread(header)
        is_chained = header.form == "traceback" and self._chained
        if is_chained and previous and previous.shows_a_wait:
            self._thread = thread  # of no dump: the wait is in the first traceback, and this one is its handler's
            return
        if dump is None or not dump.can_take(header):
            dump = self._begin()
            # Several main threads' headers above one stack all have that stack.
            follows_a_header = previous is not None and previous.header.main and not previous.frames
            if previous and follows_a_header and header.main:
                thread.frames = previous.frames
        self._thread, self._chained = thread, False
        dump.add(thread)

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
        elif thread is None or not _can_continue(thread, line):
            self._add_bare_thread(line)
        assert self._thread
        if self._thread.header.form == "py-bt":
            line = line._replace(form="py-bt", outermost_first=False)
        if len(self._thread.frames) < MOST_FRAMES:
            self._thread.frames.append(line)
        self._in_locals, self._after_frame = False, True

    def _add_other(self, line: OtherLine, indent: int) -> bool:
        dump, thread = self._dump, self._thread
        match line.kind:
            case "locals":
                self._in_locals, self._locals_indent = True, indent
            case "library" if thread and thread.frames and thread.frames[-1].kind == "native":
                last, library = thread.frames[-1], line.text.rpartition("/")[2]
                thread.frames[-1] = last._replace(frame=Frame(last.frame.function, library=library))
            case "parent" if dump:
                dump.parent = int(line.text)
            case "version" if dump:
                dump.python = line.text
            case "unreadable" if dump and not dump.threads:
                dump.unreadable = line.text
                self.forms["py-spy"] = None
            case "exception" if thread and thread.header.form == "traceback" and thread.frames:
                thread.ended_by = thread.ended_by or line.text
            case "chained":
                self._chained = True
            case "restart":
                self._dump, self._thread, self._in_locals = None, None, False
            case "rank":
                self._dump, self._thread, self._in_locals = None, None, False
                self._rank = int(line.text)
        return line.kind in ("locals", "parent", "version", "filler")
