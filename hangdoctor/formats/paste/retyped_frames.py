"""Stacks that somebody has retyped for a bug report: in lists and tables, joined by arrows, with comments after them.

They are rewritten as py-spy prints them, innermost first.
"""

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
# Not a logger's [file.py:12] or [file.py:12:function].
_PLACE = re.compile(r"\.py\b(?!:\d{1,7}(?::\w{1,80})?\] )|\.so[\d.]{0,24}\)")
_MOST_CHARACTERS = 2000


class _Row(NamedTuple):
    frames: list[str]
    is_sure: bool
    """Or else it could be a log line, and counts only next to another frame."""
    is_called: bool = False
    label: str | None = None


def _frame(text: str) -> tuple[str, bool] | None:
    for pattern in (_AS_PY_SPY, _NATIVE, *_OTHER_ORDERS):
        if found := pattern.match(text):
            rest, line = text[found.end() :], found["line"] or found.groupdict().get("called")
            ends = bool(_COMMENT.match(rest))
            if ends or (pattern is _AS_PY_SPY and rest[0] in " :"):
                place = f"{found['file']}:{line}" if line else found["file"]
                return f"{found['name']} ({place})", ends and pattern not in _OTHER_ORDERS
    return None


def _chain(text: str) -> _Row | None:
    label = _LABEL.match(text)
    if not (label or _ARROW_SIGN.search(text)):
        return None
    parts = _ARROW.split(text[label.end() :] if label else text)
    frames = [found for part in parts[::2] if (found := _frame(part.strip()))]
    if len(frames) > 1:
        written = [frame for frame, _ in frames]
        return _Row(
            written[::-1] if re.fullmatch(_CALLS, parts[1]) else written, True, label=label[1] if label else "Stack"
        )
    if frames and label and re.fullmatch(_RANKS, label[1]):
        return _Row([frames[0][0]], frames[0][1], label=label[1])
    return None


def _row(line: str, rank_column: int | None) -> _Row | None:
    text = re.sub(r"\*\*(init|call|next|iter|getitem|enter|exit|del)\*\*", r"__\1__", line)
    text = text.replace("**", "").replace("`", "").strip()
    label = None
    if text.startswith("|"):
        cells = [cell.strip() for cell in text.strip("|").split("|")]
        if rank_column is not None and rank_column < len(cells):
            label = "rank " + cells.pop(rank_column).lower().lstrip("ranks ")
        cells = list(itertools.dropwhile(str.isdecimal, cells))
        # The frame may fill up to three cells, and the rest is comment.
        joined = (" ".join(cells[start : start + count]) for count in (3, 2, 1) for start in range(min(3, len(cells))))
        text = next((each for each in joined if ".py" in each and (_chain(each) or _frame(each))), "")
    bullet = _BULLET.match(text)
    assert bullet
    text = text[bullet.end() :]
    if text.startswith(('File "', "#")):
        return _Row([text], True) if isinstance(classify(text), FrameLine) else None
    text = " ".join(text.split())
    if chain := _chain(text):
        return chain._replace(label=label or chain.label)
    found = _frame(text)
    return _Row([found[0]], found[1], bool(bullet["calls"]), label) if found else None


def _rows(lines: list[str]) -> dict[int, _Row]:
    rows, rank_column = {}, None
    for at, line in enumerate(lines):
        if len(line) > _MOST_CHARACTERS:
            continue
        if not line.lstrip().startswith("|"):
            rank_column = None
        elif found := re.search(r"\| {0,40}\**ranks?(?:\(s\))?\** {0,40}\|", line, re.I):
            rank_column = line.count("|", 0, found.start())
        if _PLACE.search(line) and (row := _row(line, rank_column)):
            rows[at] = row
    return rows


def as_printed(lines: list[str]) -> list[str]:
    """As many lines as were given, though one may now hold several."""
    rows, result = _rows(lines), list(lines)
    for _, group in itertools.groupby(enumerate(rows), lambda each: each[1] - each[0]):
        places = [at for _, at in group]
        run = [rows[at] for at in places]
        if not any(row.is_sure for row in run) and len({row.frames[0].partition(" ")[0] for row in run}) < 2:
            continue
        if len(run) > 1 and all(row.is_called and not row.label for row in run[1:]):
            run.reverse()
        for at, row, before in zip(places, run, (None, *run), strict=False):
            is_new = row.label and (len(row.frames) > 1 or not before or before.label != row.label)
            result[at] = "\n".join([f"{row.label}:"] * bool(is_new) + row.frames)
    return result
