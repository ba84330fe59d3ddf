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
    """From a header, or failing that from the shape of a row, as after `ps aux | grep`."""
    if "PID" in words and words[-1] in _COMMANDS:
        return words
    if (
        len(words) > 10
        and words[1].isdecimal()
        and words[4].isdecimal()
        and words[7][0] in "RSDTZI"
        and ":" in words[9]
    ):
        return ["USER", "PID", "%CPU", "%MEM", "VSZ", "RSS", "TTY", "STAT", "START", "TIME", "COMMAND"]
    if len(words) > 7 and all(word.isdecimal() for word in words[1:4]) and words[6].count(":") == 2:
        return ["UID", "PID", "PPID", "C", "STIME", "TTY", "TIME", "CMD"]
    return None


def parse_ps(lines: list[str]) -> list[PsRow]:
    columns: list[str] | None = None
    rows = []
    for line in lines:
        if len(words := line.split(None, 24)) > 1:
            columns = _columns(words) or columns
        if columns and len(words) >= len(columns) and (pid := _integer(words[columns.index("PID")])):
            cells = dict(zip(columns, words, strict=False))
            command = " ".join(words[len(columns) - 1 :]).lstrip("|\\_ ")
            state = "Z" if "<defunct>" in command else (cells.get("STAT") or cells.get("S") or "")[:1]
            if state in "RSDTtZI":
                rows.append(
                    PsRow(
                        pid,
                        _integer(cells.get("PPID", "")),
                        state or None,
                        cells.get("USER") or cells.get("UID"),
                        command,
                    )
                )
    return rows
