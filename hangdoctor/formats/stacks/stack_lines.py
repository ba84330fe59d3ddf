"""Classifies one line of a stack dump: py-spy, pystack, faulthandler, tracebacks, gdb, lldb and dmesg."""

import functools
import re
from typing import Literal, NamedTuple

from hangdoctor.formats.logs.kernel import kernel_frame
from hangdoctor.model import Frame


class ProcessLine(NamedTuple):
    pid: int
    command: str = ""


class ThreadLine(NamedTuple):
    form: str
    tid: int | None = None
    ident: int | None = None
    name: str | None = None
    state: str | None = None
    has_gil: bool | None = None
    main: bool = False
    parent: int | None = None

    @property
    def number(self) -> int | None:
        return self.tid or self.ident


class FrameLine(NamedTuple):
    form: str
    kind: Literal["python", "native", "kernel"]
    frame: Frame
    outermost_first: bool = False
    first: bool = False
    """A debugger's frame #0."""


_OtherKind = Literal[
    "parent", "version", "locals", "library", "unreadable", "exception", "chained", "restart", "rank", "filler"
]


class OtherLine(NamedTuple):
    kind: _OtherKind
    text: str


Line = ProcessLine | ThreadLine | FrameLine | OtherLine

_ID = r"0[xX][0-9a-fA-F]{1,16}|\d{1,18}"
_PROCESS = re.compile(r"(?:Process|Attaching to process|PID) (\d{1,8})(?::\s*(.*)| - process| stopped)?$")
_SPY_THREAD = re.compile(rf"Thread(?: ({_ID})| \S{{1,20}})? \((active|idle)(\+gil)?\):?(?: +\"?([^\"]{{0,200}})\"?)?")
_HANDLER_THREAD = re.compile(
    r"(?:Current thread|Thread|Stack)(?: (0x[0-9a-fA-F]{1,16}))?(?: \[([^\]]{0,80})\])? \(most recent call first\)"
)
_GDB_THREAD = re.compile(
    r"Thread (?:\d{1,4}\.)?(\d{1,6}) \((?:Thread (0x[0-9a-f]{1,16}) \()?(?:LWP|process) (\d{1,8})\)?(?: \""
    r"([^\"]{0,80})\")?"
)
_LLDB_THREAD = re.compile(r"(?:\* )?thread #(\d{1,6})\b")
_PYSTACK_THREAD = re.compile(r"Traceback for thread (\d{1,8}) ")
_PRINTED_THREAD = re.compile(
    rf"(?:[~+=-]{{2,200}} )?Stack of (.{{1,120}}?) \(({_ID})\)"
    rf"|# ?Thread(?:ID)?:? ?([^(\d][^(]{{0,120}})?\(?({_ID})|TID (\d{{1,8}}):"
)
_KERNEL_TASK = re.compile(
    r"task:(.{1,20}?) +state:(\w)\b.{0,60}? pid: {0,6}(\d{1,8})\b(?:.{0,30}?ppid: {0,6}(\d{1,8}))?"
    r"|(\S{1,16}) +([DR]) +(?:[0-9a-f]{16} +)?\d{1,8} +(\d{1,8}) +(\d{1,8}) 0x[0-9a-f]{8}"
)

_FILE = re.compile(r"(?:\((Python|C)\) )?File:? \"([^\"]{1,500})\", line (\d{1,7}|\?\?\?)(,?)(?: in ?(.*))?$")
_GDB_PYTHON = re.compile(r"#\d{1,5} +Frame 0x[0-9a-f]{1,16}, for file (\S{1,500}), line (\d{1,7}), in (\S{1,200})")
_GDB_FRAME = re.compile(r"(?:#|(?=\d{1,5} +0x[0-9a-f]{8,16} in ))(\d{1,5}) +(?:0x[0-9a-f]{1,16} (?:in )?)?([^\s<].*)")
_LLDB_FRAME = re.compile(r"(?:\* )?frame #(\d{1,5}): (?:0x[0-9a-f]{1,16} )?([^`\s]{1,200})`([^(\s]{1,300})")
_SPY_PLACE = re.compile(
    r"((?:[A-Z]:)?[^():]{0,400}\.pyx?|<[^>]{1,80}>)(?::(\d{1,7}))?"
    r"|([\w.+/\\-]{1,300}\.(?:so[\w.]{0,24}|dylib|dll|DLL|pyd|exe|[ch]|cc|cpp|hpp|cu|S|rs)|python[\d.]{0,6})(?::\d{1,7})?"
)
_SPY_TOP = re.compile(r"[\d.]{1,7}% +(\d{1,3})\.\d\d% +[\d.]{1,9}s +[\d.]{1,9}s +")
_ALWAYS_PERCENT = 95
_NOTEBOOK_FRAME = re.compile(
    r"(?:File |│ )?((?:[~/]|[A-Z]:\\)\S{1,400}\.py|<ipython-input[\w-]{1,40}>)(?::(\d{1,7}),?)? in "
    r"([\w.<>]{1,200})|(Cell In ?\[\d{1,6}\]), line (\d{1,7})"
)

_OTHERS: dict[_OtherKind, re.Pattern[str]] = {
    "parent": re.compile(r"Parent Process (\d{1,8})"),
    "version": re.compile(r"Python v(\d[\w.+]{1,16})"),
    "locals": re.compile(r"(Arguments|Locals):{1,2}$"),
    "library": re.compile(r"from (\S{1,500})"),
    "unreadable": re.compile(
        r"Error: ((?:Failed to|Permission|Operation not).{0,160})|(Permission Denied).{0,3} Try running again"
    ),
    "chained": re.compile(r"During handling of the above|The above exception was the direct"),
    "restart": re.compile(r"Timeout \(\d|Fatal Python error|Process [\w:-]{1,60}:$|\(gdb\) (?:attach|c$|continue)"),
    "exception": re.compile(
        r"(?:[\w.]{1,120}(?:Error|Exception|Exit|Timeout|Empty)|KeyboardInterrupt|Failed)(?::.*)?$"
    ),
    "rank": re.compile(
        r"[\W_]{0,80}(?:(?:on|for|from|of|py-spy|dump|stack|trace|global)\W){0,4}[Rr](?:ank|ANK)[ _=:-]{0,2}"
        r"(\d{1,7})(?:\W[^\d]{0,80}|\W{1,3}(?:pid|PID)\W{1,2}\d{1,8}\W{0,80})?$"
    ),
    "filler": re.compile(
        r"No locals|No symbol table|<built-in |<no Python frame>|[~^]{1,400}$|at \S{1,500}$|</?TASK>|\? \w{1,120}[.+]"
    ),
}


def _number(text: str | None) -> int | None:
    if not text or not text[0].isdigit():
        return None
    return int(text, 16 if text[:2] in ("0x", "0X") else 10)


def spy_thread(written_id: str | None, activity: str, gil: str | None, name: str | None) -> ThreadLine:
    """Return py-spy's header of a thread. Its id is the kernel's, or else the far larger one of pthreads."""
    number = _number(written_id)
    is_hexadecimal = (written_id or "")[1:2] in ("x", "X")
    tid, ident = (None, number) if is_hexadecimal or (number or 0) >= 1 << 23 else (number, None)
    return ThreadLine("py-spy", tid, ident, name, "R" if activity == "active" else "S", bool(gil), name == "MainThread")


def _thread(line: str) -> ThreadLine | None:
    if match := _SPY_THREAD.match(line):
        return spy_thread(*match.groups())
    if match := _HANDLER_THREAD.match(line):
        return ThreadLine("faulthandler", ident=_number(match[1]), name=match[2])
    if match := _GDB_THREAD.match(line):
        return ThreadLine("gdb", int(match[3]), _number(match[2]), match[4], main=match[1] == "1")
    if match := _LLDB_THREAD.match(line):
        return ThreadLine("lldb", main=match[1] == "1")
    if match := _PYSTACK_THREAD.match(line):
        return ThreadLine("pystack", int(match[1]), has_gil="Has the GIL" in line)
    if match := _PRINTED_THREAD.match(line):
        name = (match[1] or match[3] or "").strip() or None
        return ThreadLine("stacks", _number(match[5]), _number(match[2] or match[4]), name, main=name == "MainThread")
    if match := _KERNEL_TASK.match(line):
        name, state, pid, parent = match.groups()[:4] if match[1] else match.groups()[4:]
        return ThreadLine("dmesg", int(pid), name=name, state=state, main=True, parent=_number(parent))
    if "Traceback (most recent call" in line:
        return ThreadLine("py-bt" if "call first" in line else "traceback")
    return None


def _native(text: str, path: str | None) -> Frame:
    """Return the frame of the symbol with which the text begins, in the library at that path."""
    symbol = re.split(r"@| ?\((?!anonymous)| from | at ", text[:400], maxsplit=1)[0].strip()
    return Frame(symbol or "??", library=path and path.rstrip(")").rpartition("/")[2])


def _python(function: str | None, file: str, line: str | None) -> Frame:
    """Return a Python frame as it was before Markdown, which swallows <module> and turns __init__ into bold."""
    name = re.sub(r"^\*\*(\w+)\*\*$", r"__\1__", (function or "").strip()[:200]) or "<module>"
    path = re.sub(r"^(?:\.\.\.|\u2026)/", "", re.sub(r"\\+", "/", file))
    return Frame(name, path.replace("**init**", "__init__"), _number(line))


def _file_frame(line: str) -> FrameLine | None:
    """Return the frame on a line that begins with "File". Only a traceback has a comma after the line's number."""
    if not (match := _FILE.match(line)):
        return None
    language, file, number, comma, function = match.groups("")
    if language == "C":
        return FrameLine("pystack", "native", _native(function, function.rpartition(" (")[2]), outermost_first=True)
    frame = _python(function.partition(" ")[0], file, number)
    return FrameLine("traceback" if comma else "faulthandler", "python", frame, outermost_first=bool(comma))


def _debugger_frame(line: str) -> FrameLine | None:
    if match := _GDB_PYTHON.match(line):
        return FrameLine("py-bt", "python", _python(match[3], match[1], match[2]))
    if match := _LLDB_FRAME.match(line):
        return FrameLine("lldb", "native", Frame(match[3], library=match[2]), first=match[1] == "0")
    if (match := _GDB_FRAME.match(line)) and ("0x" in line or " (" in line):
        _, has_library, rest = match[2].rpartition(" from ")
        frame = _native(match[2], rest.partition(" ")[0] if has_library else None)
        return FrameLine("gdb", "native", frame, first=match[1] == "0")
    return None


def _spy_frame(line: str) -> FrameLine | None:
    if row := _SPY_TOP.match(line):
        # The rows of `py-spy top` are sorted innermost first, and those that are in every sample make one stack.
        if int(row[1]) < _ALWAYS_PERCENT:
            return None
        line = line[row.end() :]
    head, _, place = line.rpartition("(")
    if not place.endswith(")") or head[-1:] not in ("", " ", "\t"):
        return None
    if not (match := _SPY_PLACE.fullmatch(place[:-1])):
        return None
    if match[3]:
        return FrameLine("py-spy", "native", _native(head, match[3]))
    return None if " " in head.strip() else FrameLine("py-spy", "python", _python(head, match[1], match[2]))


def _frame(line: str) -> FrameLine | None:
    if frame_line := _file_frame(line) or _debugger_frame(line):
        return frame_line
    if "+0x" in line and (frame := kernel_frame(line.removeprefix("RIP: 0010:"))):
        return FrameLine("dmesg", "kernel", frame)
    if match := _NOTEBOOK_FRAME.match(line):
        frame = _python(match[3], match[1] or match[4], match[2] or match[5])
        return FrameLine("traceback", "python", frame, outermost_first=True)
    return _spy_frame(line)


@functools.lru_cache(maxsize=8192)
def classify(line: str) -> Line | None:
    """Return what a line is in a dump, if anything. The line has no prefix or indentation, and a bounded length."""
    if match := _PROCESS.match(line):
        return ProcessLine(int(match[1]), match[2] or "")
    if known := _thread(line) or _frame(line):
        return known
    for kind, pattern in _OTHERS.items():
        if match := pattern.match(line):
            return OtherLine(kind, match[match.lastindex or 0])
    return None
