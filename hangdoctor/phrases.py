"""Durations, sizes, lists and sets of ranks, as people write them."""

from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")
K = TypeVar("K")

MIB = 1 << 20
GIB = 1 << 30
# Linux's numbers, from 1. The system that reads a bundle may number its signals differently.
_SIGNALS = (
    "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP TTIN TTOU URG "
    "XCPU XFSZ VTALRM PROF WINCH IO PWR SYS"
)


def duration(seconds: float) -> str:
    whole = int(seconds + 0.05)
    if whole < 1:
        return f"{seconds:.1f} s"
    if whole < 60:
        return f"{whole} s"
    if whole < 3600:
        return f"{whole // 60}m {whole % 60:02d}s"
    if whole < 86400:
        return f"{whole // 3600}h {whole % 3600 // 60:02d}m"
    return f"{whole // 86400}d {whole % 86400 // 3600}h"


def size(count: int) -> str:
    if count >= GIB:
        return f"{count / GIB:.{0 if count >= 10 * GIB else 1}f} GiB"
    if count >= MIB:
        return f"{count // MIB} MiB"
    return f"{count >> 10} KiB" if count >= 10240 else f"{count} bytes"


def ranges(numbers: Iterable[int], most: int = 6) -> str:
    """Return a text such as 0,2-7. Past `most` runs the rest are only counted, so that a report fits one screen."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    text = ",".join(str(low) if low == high else f"{low}-{high}" for low, high in runs[:most])
    rest = sum(high - low + 1 for low, high in runs[most:])
    return f"{text} and {rest} more" if rest else text


def numbered(noun: str, numbers: Iterable[int]) -> str:
    distinct = set(numbers)
    return f"{noun}{'' if len(distinct) == 1 else 's'} {ranges(distinct)}"


def counted(count: int, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{count} {noun if count == 1 else plural}"


def listed(names: Iterable[str], most: int = 4) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:most]) + (f" and {len(distinct) - most} more" if len(distinct) > most else "")


def joined(separator: str, *parts: str | None) -> str:
    """Return the parts that are not empty, as one text."""
    return separator.join(filter(None, parts))


def grouped(pairs: Iterable[tuple[K, T]]) -> dict[K, list[T]]:
    """Return the second of each pair, listed under the first, in order."""
    groups: dict[K, list[T]] = {}
    for key, thing in pairs:
        groups.setdefault(key, []).append(thing)
    return groups


def shortened(text: str, most: int) -> str:
    """Return at most `most` characters, cut after a word; failing that, between the parts of a path, or anywhere."""
    if len(text) <= most:
        return text
    start = text[: most - 2]
    end = start.rfind(" ")
    if end < most // 2:
        end = max((index for index, char in enumerate(start) if not (char.isalnum() or char == "_")), default=0)
    return (start[:end].rstrip() or start[:-1]) + "..."


def signal_number(name: str) -> int:
    """Return the number that a signal, such as SIGHUP, has in a capture."""
    return _SIGNALS.split().index(name.removeprefix("SIG")) + 1


def signal_name(number: int) -> str:
    names = _SIGNALS.split()
    return f"SIG{names[number - 1]}" if 0 < number <= len(names) else f"signal {number}"


def ending(status: int) -> str:
    return f"exited with status {status}" if status >= 0 else f"was killed by {signal_name(-status)}"
