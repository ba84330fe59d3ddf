"""Stacks that somebody has retyped for a bug report: in lists and tables, joined by arrows, with comments after them.

They are rewritten as py-spy prints them, innermost first.
"""

import functools
import itertools
import re
from typing import NamedTuple

from hangdoctor.formats.stacks.stack_lines import FrameLine, classify

_CALLS = r"-{1,2}>|=>|[→⇒⟶➜↳]"
_CALLED_BY = r"<-{1,2}|[←⟵]"
_ARROW = re.compile(rf" ?({_CALLS}|{_CALLED_BY}) ?")
_ARROW_SIGN = re.compile("[<>→⇒⟶➜↳←⟵]")
_BULLET = re.compile(
    rf"(?:(?:[-*+•]|#?\d{{1,3}}[.):]|#\d{{1,3}}|at|in"
    rf"|(?P<calls>{_CALLS}|[└├╰][─>]{{0,4}})|{_CALLED_BY}|│) {{1,40}}){{0,6}}"
)
_NAME = r"(?P<name><\w{1,20}>|[A-Za-z_][\w.<>]{0,200})(?:\(\))?"
_FILE = r"(?P<file>(?:[A-Z]:)?[\w./\\~…@+-]{1,400}\.py)"
_LINE = r"(?::L?|, line | line | )(?P<line>\d{1,7})"
_AS_PY_SPY = re.compile(rf"{_NAME} ?\({_FILE}(?:{_LINE})?\)")
_NATIVE = re.compile(r"(?P<name>[\w:~<>.]{1,300}) \((?P<file>[\w.+-]{1,120}\.so[\d.]{0,24})(?P<line>)\)")
_OTHER_ORDERS = (
    re.compile(rf"{_NAME} (?:(?:at|in|@|-) )?\[?{_FILE}{_LINE}\]?"),
    re.compile(rf"{_FILE}(?:{_LINE}|\((?P<called>\d{{1,7}})\))[,:]? (?:in |- )?\(?{_NAME}\)?"),
    re.compile(rf"{_FILE}::?{_NAME}(?:{_LINE})?"),
)
_COMMENT = re.compile(rf" ?(?:$|#|//|<[-=<]|{_CALLED_BY}|{_CALLS}|--? |[\u2013—⬅👈]|[\[(]|[,;.]$)")
_RANKS = r"[Rr]anks? ?\d[\d, \u2013-]{0,60}"
_LABEL = re.compile(rf"({_RANKS}|[A-Za-z][\w ()-]{{0,60}}): ")
# A frame's file, but not in a logger's [file.py:12] or [file.py:12:function].
_PLACE = re.compile(r"\.py\b(?!:\d{1,7}(?::\w{1,80})?\] )|\.so[\d.]{0,24}\)")
_MOST_CHARACTERS = 2000


class _Row(NamedTuple):
    """The frames on one line."""

    frames: tuple[str, ...]
    is_sure: bool
    """False if the line could be a log's. Then it counts only next to another frame."""
    is_called: bool = False
    """An arrow or a tree's branch says that the line above calls this one."""
    label: str | None = None


def _frame(text: str) -> _Row | None:
    """Return the one frame with which the text begins."""
    for pattern in (_AS_PY_SPY, _NATIVE, *_OTHER_ORDERS):
        if not (match := pattern.match(text)):
            continue
        rest, line = text[match.end() :], match["line"] or match.groupdict().get("called")
        ends_here = bool(_COMMENT.match(rest))
        if ends_here or (pattern is _AS_PY_SPY and rest[0] in " :"):
            place = f"{match['file']}:{line}" if line else match["file"]
            return _Row((f"{match['name']} ({place})",), ends_here and pattern not in _OTHER_ORDERS)
    return None


def _chain(text: str) -> _Row | None:
    """Return several frames that are joined by arrows, or one frame behind a label of ranks."""
    label = _LABEL.match(text)
    if not (label or _ARROW_SIGN.search(text)):
        return None
    parts = _ARROW.split(text[label.end() :] if label else text)
    rows = [row for part in parts[::2] if (row := _frame(part.strip()))]
    if len(rows) > 1:
        if re.fullmatch(_CALLS, parts[1]):
            rows.reverse()
        return _Row(tuple(row.frames[0] for row in rows), True, label=label[1] if label else "Stack")
    if rows and label and re.fullmatch(_RANKS, label[1]):
        return rows[0]._replace(label=label[1])
    return None


def _from_table(text: str, rank_column: int | None) -> tuple[str, str | None]:
    """Return the text of the frames in a table's row, and a label for its ranks."""
    cells = [cell.strip() for cell in text.strip("|").split("|")]
    label = None
    if rank_column is not None and rank_column < len(cells):
        label = "rank " + cells.pop(rank_column).lower().lstrip("ranks ")
    cells = list(itertools.dropwhile(str.isdecimal, cells))
    # The frame may fill up to three cells, and the rest is comment.
    for count, start in itertools.product((3, 2, 1), range(min(3, len(cells)))):
        joined = " ".join(cells[start : start + count])
        if ".py" in joined and (_chain(joined) or _frame(joined)):
            return joined, label
    return "", label


@functools.lru_cache(maxsize=8192)
def _row(line: str, rank_column: int | None) -> _Row | None:
    text = re.sub(r"\*\*(init|call|next|iter|getitem|enter|exit|del)\*\*", r"__\1__", line)
    text = text.replace("**", "").replace("`", "").strip()
    text, label = _from_table(text, rank_column) if text.startswith("|") else (text, None)
    bullet = _BULLET.match(text)
    assert bullet
    text = text[bullet.end() :]
    if text.startswith(('File "', "#")):
        return _Row((text,), True) if isinstance(classify(text), FrameLine) else None
    text = " ".join(text.split())
    if chain := _chain(text):
        return chain._replace(label=label or chain.label)
    row = _frame(text)
    return row._replace(is_called=bool(bullet["calls"]), label=label) if row else None


def _runs(lines: list[str]) -> dict[int, list[_Row]]:
    """Return each run of consecutive lines with frames, by the index of its first line."""
    runs: dict[int, list[_Row]] = {}
    rank_column, start, end = None, 0, -1
    for index, line in enumerate(lines):
        if len(line) > _MOST_CHARACTERS:
            continue
        if not line.lstrip().startswith("|"):
            rank_column = None
        elif heading := re.search(r"\| {0,40}\**ranks?(?:\(s\))?\** {0,40}\|", line, re.I):
            rank_column = line.count("|", 0, heading.start())
        if _PLACE.search(line) and (row := _row(line, rank_column)):
            if index != end:
                start = index
            runs.setdefault(start, []).append(row)
            end = index + 1
    return runs


def _is_a_stack(run: list[_Row]) -> bool:
    return any(row.is_sure for row in run) or len({row.frames[0].partition(" ")[0] for row in run}) > 1


def as_printed(lines: list[str]) -> list[str]:
    """Return as many lines as were given, though one may now hold several."""
    result = list(lines)
    for start, run in _runs(lines).items():
        if not _is_a_stack(run):
            continue
        if all(row.is_called and not row.label for row in run[1:]):
            run.reverse()
        label_above = None
        for index, row in enumerate(run, start):
            result[index] = "\n".join(row.frames)
            if row.label and (len(row.frames) > 1 or row.label != label_above):
                result[index] = f"{row.label}:\n{result[index]}"
            label_above = row.label
    return result
