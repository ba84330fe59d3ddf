"""Undoes what rich does to one writer's lines: its boxed tracebacks, its log columns and its word wrap (rich 10 to 14).

Each function returns as many lines as it was given. One that has become part of another is empty.
"""

import keyword
import re

from hangdoctor.formats.stacks.stack_lines import FrameLine, classify
from hangdoctor.formats.text import MOST_LINE_CHARACTERS

_BOX_TOP = re.compile(r"[╭┌+][─-]{1,400} Traceback \(most")
_BOX_BOTTOM = re.compile(r"[╰└+][─-]{3}")
_CODE = re.compile(r"(?:([❱>]|\\u2771) {0,8})?(\d{1,7})(?: |$)[ │|]{0,200}(.*)")
# Without its spaces, since a break may or may not stand for one. rich 14 names no file that it cannot find.
_BOXED_FRAME = re.compile(r"(.{1,500}):(\d{1,7})in([\w.<>]{1,200})|in([\w.<>]{1,200}):(\d{1,7})")
_RECORD = re.compile(r" {0,40}(DEBUG   |INFO    |WARNING |ERROR   |CRITICAL) (.{1,400}) [\w.-]{1,80}\.py:\d{1,6}$")
_LEVEL_COLUMN = 9
_FRAME_START = re.compile(r"(?:\(Python\) )?File(?: \"|$)|[\w.<>]{1,200}(?: \([^\s()]{0,400})?$")
_WRAPPED_FILE = re.compile(r"(\(Python\))?File\"([^\"]{1,500})\",line(\d{1,7})(,?)in([\w.<>]{1,200})")
_WRAPPED_SHORT = re.compile(r"([\w.<>]{1,200})(\([^()]{1,400}\.py:\d{1,7}\))")
_MOST_PIECES = 16


def unboxed(lines: list[str]) -> list[str]:
    """A boxed traceback becomes Python's own."""
    result, inside, heading, in_code = list(lines), False, "", False
    # An excerpt may begin below the top of its box.
    marked = any("│ ❱" in line for line in lines)
    for at, line in enumerate(lines):
        text = line.strip()
        if _BOX_TOP.search(text[:600]):
            result[at], inside, heading, in_code = "Traceback (most recent call last):", True, "", False
        elif inside and _BOX_BOTTOM.match(text):
            result[at], inside, marked = "", False, False
        elif text[:1] in (("│", "|") if inside else ("│",) if marked else ()):
            inside, result[at], cell = True, "", text[1:].rstrip("│|").rstrip()[:MOST_LINE_CHARACTERS]
            content = cell.strip()
            if not content or content[0] in "╭│╰┌└+|" or content.startswith("... "):
                heading, in_code = "", False
            elif not heading and (code := _CODE.match(content)):
                result[at], in_code = f"    {code[3]}" if code[1] and code[3] else "", True
            elif not (in_code and cell.startswith("  ")):
                heading = (heading + content.replace(" ", ""))[-1000:]
                if found := _BOXED_FRAME.fullmatch(heading):
                    file, number, name = found[1] or "<string>", found[2] or found[5], found[3] or found[4]
                    result[at], heading = f'  File "{file}", line {number}, in {name}', ""
    return result


def without_columns(lines: list[str]) -> list[str]:
    """RichHandler wraps a message in a column, between the level and the place of the call."""
    result = list(lines)
    for at, line in enumerate(lines):
        if not (record := _RECORD.match(line)):
            continue
        end = at + 1
        while end < len(lines) and lines[end].startswith(" " * _LEVEL_COLUMN) and not _RECORD.match(lines[end]):
            end += 1
        margin = min((len(each) - len(each.lstrip()) for each in lines[at + 1 : end]), default=0)
        width, start, last = len(record[2]), at, record[2].rstrip()
        result[at] = last
        for index in range(at + 1, end):
            piece = lines[index][margin:]
            is_cut = len(last) == width and " " not in last and not last.endswith('",')
            did_not_fit = len(last) + 1 + len(piece.partition(" ")[0]) > width
            begins_anew = piece[0] in " ╭│╰|" or piece.startswith(("+-", "Traceback ", "Thread ", "KeyboardInterrupt"))
            if (
                did_not_fit
                and not begins_anew
                and not last.endswith(("╯", "-+"))
                and len(result[start]) < MOST_LINE_CHARACTERS
            ):
                result[start], result[index] = result[start] + ("" if is_cut else " ") + piece, ""
            else:
                result[index], start = piece, index
            last = piece
        if not classify(result[at].strip()[:MOST_LINE_CHARACTERS]):
            result[at] = f"{record[1].strip()} {result[at]}"
    return result


def _frame_of(pieces: list[str]) -> str | None:
    text = "".join(pieces).replace(" ", "")
    if (found := _WRAPPED_FILE.fullmatch(text)) and not keyword.iskeyword(found[5]) and found[5] != "KeyboardInterrupt":
        return f'{found[1] or ""} File "{found[2]}", line {found[3]}{found[4]} in {found[5]}'
    found = _WRAPPED_SHORT.fullmatch(text)
    # The bracket follows the name, on its line or at the start of the next.
    return f"{found[1]} {found[2]}" if found and ("(" in pieces[0] or pieces[1].lstrip()[:1] == "(") else None


def rejoined_frames(lines: list[str]) -> list[str]:
    """Frames that were broken between words, at any width."""
    result = list(lines)
    for at, line in enumerate(lines):
        text = line.strip()
        if not result[at] or len(text) > MOST_LINE_CHARACTERS or not _FRAME_START.match(text):
            continue
        if isinstance(classify(text), FrameLine) and not re.search(r"(?:line \d{1,7},?| in)$", text):
            continue
        for end in range(at + 2, min(at + _MOST_PIECES, len(lines)) + 1):
            if len(lines[end - 1]) > 400 or not (text.startswith(("File", "(")) or "(" in text + lines[at + 1]):
                break
            if lines[end - 1].lstrip().startswith("File"):
                break
            if frame := _frame_of(lines[at:end]):
                result[at:end] = [frame, *[""] * (end - at - 1)]
                break
    return result
