"""The tables of ps and top."""

from typing import NamedTuple

_COMMANDS = ("COMMAND", "CMD")


class PsRow(NamedTuple):
    pid: int
    parent: int | None
    state: str | None
    user: str | None
    command: str


def _integer(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) < 9 else None


def _columns(words: list[str]) -> list[str] | None:
    """Return the columns that a header names, or that a row has the shape of, as after `ps aux | grep`."""
    if "PID" in words and words[-1] in _COMMANDS:
        return words
    if len(words) < 8 or not words[1].isdecimal():
        return None
    has_state_and_time = len(words) > 10 and words[7][0] in "RSDTZI" and ":" in words[9]
    if has_state_and_time and words[4].isdecimal():
        return ["USER", "PID", "%CPU", "%MEM", "VSZ", "RSS", "TTY", "STAT", "START", "TIME", "COMMAND"]
    if words[2].isdecimal() and words[3].isdecimal() and words[6].count(":") == 2:
        return ["UID", "PID", "PPID", "C", "STIME", "TTY", "TIME", "CMD"]
    return None


def _row(columns: list[str], words: list[str]) -> PsRow | None:
    if len(words) < len(columns) or not (pid := _integer(words[columns.index("PID")])):
        return None
    cells = dict(zip(columns, words, strict=False))
    command = " ".join(words[len(columns) - 1 :]).lstrip("|\\_ ")
    state = "Z" if "<defunct>" in command else (cells.get("STAT") or cells.get("S") or "")[:1]
    if state not in "RSDTtZI":
        return None
    return PsRow(pid, _integer(cells.get("PPID", "")), state or None, cells.get("USER") or cells.get("UID"), command)


def parse_ps(lines: list[str]) -> list[PsRow]:
    columns: list[str] | None = None
    rows = []
    for line in lines:
        words = line.split(None, 24)
        if len(words) > 1:
            columns = _columns(words) or columns
        if columns and (row := _row(columns, words)):
            rows.append(row)
    return rows
