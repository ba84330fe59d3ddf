"""What one line of a pasted stack dump is: py-spy, pystack, faulthandler, tracebacks, gdb, lldb and dmesg."""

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


class FrameLine(NamedTuple):
    form: str
    kind: Literal["python", "native", "kernel"]
    frame: Frame
    outermost_first: bool = False
    first: bool = False


class OtherLine(NamedTuple):
    kind: Literal[
        "parent", "version", "locals", "library", "unreadable", "exception", "chained", "restart", "rank", "filler"
    ]
    text: str = ""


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

_OTHERS: tuple[tuple[re.Pattern[str], OtherLine], ...] = tuple(
    (re.compile(pattern), OtherLine(kind))  # type: ignore[arg-type]
    for kind, pattern in (
        ("parent", r"Parent Process (\d{1,8})"),
        ("version", r"Python v(\d[\w.+]{1,16})"),
        ("locals", r"(Arguments|Locals):{1,2}$"),
        ("library", r"from (\S{1,500})"),
        (
            "unreadable",
            r"Error: ((?:Failed to|Permission|Operation not).{0,160})|(Permission Denied).{0,3} Try running again",
        ),
        ("chained", r"(During handling of the above|The above exception was the direct)"),
        ("restart", r"(Timeout \(\d|Fatal Python error|Process [\w:-]{1,60}:$|\(gdb\) (?:attach|c$|continue))"),
        ("exception", r"((?:[\w.]{1,120}(?:Error|Exception|Exit|Timeout|Empty)|KeyboardInterrupt|Failed)(?::.*)?)$"),
        (
            "rank",
            r"[\W_]{0,80}(?:(?:on|for|from|of|py-spy|dump|stack|trace|global)\W){0,4}[Rr](?:ank|ANK)[ _=:-]{0,2}"
            r"(\d{1,7})(?:\W[^\d]{0,80}|\W{1,3}(?:pid|PID)\W{1,2}\d{1,8}\W{0,80})?$",
        ),
        (
            "filler",
            r"(No locals|No symbol table|<built-in |<no Python frame>|[~^]{1,400}$|at \S{1,500}$|</?TASK>"
            r"|\? \w{1,120}[.+])",
        ),
    )
)


def _number(text: str | None) -> int | None:
    return None if not text or not text[0].isdigit() else int(text, 16) if text[:2] in ("0x", "0X") else int(text)


def _thread(line: str) -> ThreadLine | None:
    if found := _SPY_THREAD.match(line):
        number, hexadecimal = _number(found[1]), (found[1] or "")[1:2] in ("x", "X")
        is_tid = not hexadecimal and (number or 0) < 1 << 23
        state = "R" if found[2] == "active" else "S"
        return ThreadLine(
            "py-spy",
            number if is_tid else None,
            None if is_tid else number,
            found[4],
            state,
            bool(found[3]),
            found[4] == "MainThread",
        )
    if found := _HANDLER_THREAD.match(line):
        return ThreadLine("faulthandler", ident=_number(found[1]), name=found[2])
    if found := _GDB_THREAD.match(line):
        return ThreadLine("gdb", int(found[3]), _number(found[2]), found[4], main=found[1] == "1")
    if found := _LLDB_THREAD.match(line):
        return ThreadLine("lldb", main=found[1] == "1")
    if found := _PYSTACK_THREAD.match(line):
        return ThreadLine("pystack", int(found[1]), has_gil="Has the GIL" in line)
    if found := _PRINTED_THREAD.match(line):
        name = (found[1] or found[3] or "").strip() or None
        return ThreadLine("stacks", _number(found[5]), _number(found[2] or found[4]), name, main=name == "MainThread")
    if found := _KERNEL_TASK.match(line):
        name, state, pid, parent = found.groups()[:4] if found[1] else found.groups()[4:]
        return ThreadLine("dmesg", int(pid), name=name, state=state, main=True, parent=_number(parent))
    if "Traceback (most recent call" in line:
        return ThreadLine("py-bt" if "call first" in line else "traceback")
    return None


def _symbol(text: str) -> str:
    return re.split(r"@| ?\((?!anonymous)| from | at ", text[:400], maxsplit=1)[0].strip() or "??"


def _library(path: str) -> str:
    return path.rstrip(")").rpartition("/")[2]


def _python(function: str | None, file: str, line: str | None) -> Frame:
    """Markdown swallows <module>, and turns __init__ into bold."""
    name = re.sub(r"^\*\*(\w+)\*\*$", r"__\1__", (function or "").strip()[:200]) or "<module>"
    path = re.sub(r"^(?:\.\.\.|\u2026)/", "", re.sub(r"\\+", "/", file))
    return Frame(name, path.replace("**init**", "__init__"), _number(line))


def _frame(line: str) -> FrameLine | None:
    if found := _FILE.match(line):
        if found[1] == "C":
            return FrameLine(
                "pystack",
                "native",
                Frame(_symbol(found[5] or ""), library=_library((found[5] or "").rpartition(" (")[2])),
                True,
            )
        return FrameLine(
            "traceback" if found[4] else "faulthandler",
            "python",
            _python((found[5] or "").partition(" ")[0], found[2], found[3]),
            bool(found[4]),
        )
    if found := _GDB_PYTHON.match(line):
        return FrameLine("py-bt", "python", _python(found[3], found[1], found[2]))
    if found := _LLDB_FRAME.match(line):
        return FrameLine("lldb", "native", Frame(found[3], library=found[2]), first=found[1] == "0")
    if (found := _GDB_FRAME.match(line)) and ("0x" in line or " (" in line):
        _, named, library = found[2].rpartition(" from ")
        return FrameLine(
            "gdb",
            "native",
            Frame(_symbol(found[2]), library=_library(library.partition(" ")[0]) if named else None),
            first=found[1] == "0",
        )
    if "+0x" in line and (frame := kernel_frame(line.removeprefix("RIP: 0010:"))):
        return FrameLine("dmesg", "kernel", frame)
    if found := _NOTEBOOK_FRAME.match(line):
        return FrameLine("traceback", "python", _python(found[3], found[1] or found[4], found[2] or found[5]), True)
    if found := _SPY_TOP.match(line):
        # Its rows are sorted innermost first, and those that are in every sample make one stack.
        line = line[found.end() :] if int(found[1]) >= _ALWAYS_PERCENT else ""
    head, _, place = line.rpartition("(")
    if place.endswith(")") and (not head or head[-1] in " \t") and (found := _SPY_PLACE.fullmatch(place[:-1])):
        if found[3]:
            return FrameLine("py-spy", "native", Frame(_symbol(head), library=_library(found[3])))
        if " " not in head.strip():
            return FrameLine("py-spy", "python", _python(head, found[1], found[2]))
    return None


@functools.lru_cache(maxsize=8192)
def classify(line: str) -> Line | None:
    """`line` has no prefix or indentation, and is of bounded length."""
    if found := _PROCESS.match(line):
        return ProcessLine(int(found[1]), found[2] or "")
    if known := _thread(line) or _frame(line):
        return known
    for pattern, other in _OTHERS:
        if found := pattern.match(line):
            return other._replace(text=found[found.lastindex or 0])
    return None
