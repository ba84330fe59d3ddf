"""Undoes what rich does to one writer's lines: its boxed tracebacks, its log columns and its word wrap (rich 10 to 14).

Each function returns as many lines as it was given. A line that has become part of another is left empty.
"""

import itertools
import keyword
import re

from hangdoctor.formats.stacks.stack_lines import FrameLine, classify
from hangdoctor.formats.text import MOST_LINE_CHARACTERS

_BOX_TOP = re.compile(r"[╭┌+][─-]{1,400} Traceback \(most")
_BOX_BOTTOM = re.compile(r"[╰└+][─-]{3}")
_CODE = re.compile(r"(?:([❱>]|\\u2771) {0,8})?(\d{1,7})(?: |$)[ │|]{0,200}(.*)")
# A frame's heading without its spaces, since a break may or may not stand for one.
# rich 14 names no file that it cannot find.
_BOXED_FRAME = re.compile(r"(.{1,500}):(\d{1,7})in([\w.<>]{1,200})|in([\w.<>]{1,200}):(\d{1,7})")
_RECORD = re.compile(r" {0,40}(DEBUG   |INFO    |WARNING |ERROR   |CRITICAL) (.{1,400}) [\w.-]{1,80}\.py:\d{1,6}$")
_LEVEL_COLUMN = 9
_FRAME_START = re.compile(r"(?:\(Python\) )?File(?: \"|$)|[\w.<>]{1,200}(?: \([^\s()]{0,400})?$")
_WRAPPED_FILE = re.compile(r"(\(Python\))?File\"([^\"]{1,500})\",line(\d{1,7})(,?)in([\w.<>]{1,200})")
_WRAPPED_SHORT = re.compile(r"([\w.<>]{1,200})(\([^()]{1,400}\.py:\d{1,7}\))")
_MOST_PIECES = 16


class _Box:
    """Reads the inside of a boxed traceback, a line at a time."""

    def __init__(self) -> None:
        self._heading = ""  # as much of a frame's heading as has been read
        self._in_code = False

    def read(self, cell: str) -> str:
        """Return the line of Python's own traceback that this line completes, or an empty one."""
        content = cell.strip()
        if not content or content.startswith((*"╭│╰┌└+|", "... ")):
            self._heading, self._in_code = "", False
        elif not self._heading and (code := _CODE.match(content)):
            self._in_code = True
            return f"    {code[3]}" if code[1] and code[3] else ""
        elif not (self._in_code and cell.startswith("  ")):
            self._heading = (self._heading + content.replace(" ", ""))[-1000:]
            if frame := _BOXED_FRAME.fullmatch(self._heading):
                self._heading = ""
                return f'  File "{frame[1] or "<string>"}", line {frame[2] or frame[5]}, in {frame[3] or frame[4]}'
        return ""


def unboxed(lines: list[str]) -> list[str]:
    """Return the lines with each boxed traceback turned into Python's own."""
    result = list(lines)
    box: _Box | None = None
    # An excerpt may begin below the top of its box.
    may_lack_top = any("│ ❱" in line for line in lines)
    for index, line in enumerate(lines):
        text = line.strip()
        sides = ("│", "|") if box else ("│",)
        if _BOX_TOP.search(text[:600]):
            result[index], box = "Traceback (most recent call last):", _Box()
        elif box and _BOX_BOTTOM.match(text):
            result[index], box, may_lack_top = "", None, False
        elif (box or may_lack_top) and text.startswith(sides):
            box = box or _Box()
            result[index] = box.read(text[1:].rstrip("│|").rstrip()[:MOST_LINE_CHARACTERS])
    return result


def _continues(above: str, piece: str, width: int) -> bool:
    """Return whether a piece goes on from the one above, because its first word did not fit there."""
    if piece.startswith((*" ╭│╰|", "+-", "Traceback ", "Thread ", "KeyboardInterrupt")) or above.endswith(("╯", "-+")):
        return False
    return len(above) + 1 + len(piece.partition(" ")[0]) > width


def _unwrapped_message(pieces: list[str], width: int) -> list[str]:
    result, start = list(pieces), 0
    for index, (above, piece) in enumerate(itertools.pairwise(pieces), 1):
        if _continues(above, piece, width) and len(result[start]) < MOST_LINE_CHARACTERS:
            is_in_mid_word = len(above) == width and " " not in above and not above.endswith('",')
            result[start] += piece if is_in_mid_word else f" {piece}"
            result[index] = ""
        else:
            start = index
    return result


def without_columns(lines: list[str]) -> list[str]:
    """Return the lines with RichHandler's messages whole. It wraps each between the level and the place of the call."""
    result = list(lines)
    for index, line in enumerate(lines):
        if not (record := _RECORD.match(line)):
            continue
        level, column = record.groups()
        end = index + 1
        while end < len(lines) and lines[end].startswith(" " * _LEVEL_COLUMN) and not _RECORD.match(lines[end]):
            end += 1
        below = lines[index + 1 : end]
        margin = min((len(piece) - len(piece.lstrip()) for piece in below), default=0)
        result[index:end] = _unwrapped_message([column.rstrip(), *(piece[margin:] for piece in below)], len(column))
        if not classify(result[index].strip()[:MOST_LINE_CHARACTERS]):
            result[index] = f"{level.strip()} {result[index]}"
    return result


def _frame_of(pieces: list[str]) -> str | None:
    text = "".join(pieces).replace(" ", "")
    if match := _WRAPPED_FILE.fullmatch(text):
        language, file, line, comma, name = match.groups("")
        if not keyword.iskeyword(name) and name != "KeyboardInterrupt":
            return f'{language} File "{file}", line {line}{comma} in {name}'
    match = _WRAPPED_SHORT.fullmatch(text)
    # The bracket follows the name, on its line or at the start of the next.
    return f"{match[1]} {match[2]}" if match and ("(" in pieces[0] or pieces[1].lstrip()[:1] == "(") else None


def _is_start_of_a_frame(text: str, below: str) -> bool:
    """Return whether a line may be the first piece of a broken frame."""
    if len(text) > MOST_LINE_CHARACTERS or not _FRAME_START.match(text):
        return False
    is_whole = isinstance(classify(text), FrameLine) and not re.search(r"(?:line \d{1,7},?| in)$", text)
    return not is_whole and (text.startswith("File") or "(" in text + below)


def rejoined_frames(lines: list[str]) -> list[str]:
    """Return the lines with the frames whole that were broken between words, at any width."""
    result = list(lines)
    for start, (line, below) in enumerate(itertools.pairwise(lines)):
        if not result[start] or not _is_start_of_a_frame(line.strip(), below):
            continue
        for end in range(start + 2, min(start + _MOST_PIECES, len(lines)) + 1):
            if len(lines[end - 1]) > 400 or lines[end - 1].lstrip().startswith("File"):
                break
            if frame := _frame_of(lines[start:end]):
                result[start:end] = [frame, *[""] * (end - start - 1)]
                break
    return result
