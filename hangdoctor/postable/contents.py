"""contents.txt: every text in a bundle's capture, once, for a person to read before posting it."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from hangdoctor.bundle.archive import CONTENTS_TITLE
from hangdoctor.formats.logs.log_shapes import MARK
from hangdoctor.model import Capture
from hangdoctor.phrases import counted
from hangdoctor.postable.fields import HEADINGS, Kind
from hangdoctor.postable.walking import texts_by_kind
from hangdoctor.report.render.shared_lines import NOT_FOR_POSTING, visible

_INTRODUCTION = """This list has all the text from your job that is in the bundle. Read it before you post.
A marker such as _cut_ or _cut12_ replaces text that was left out."""


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from value.split("\n")
    elif isinstance(value, dict):
        yield from (f"{name}={item}" if isinstance(item, str) else name for name, item in value.items())
    elif isinstance(value, tuple):
        yield from itertools.chain.from_iterable(map(_texts, value))


def _lines(kind: Kind | None, values: list[Any]) -> Iterable[str]:
    if kind == "command":
        return map(" ".join, values)
    if values and isinstance(values[0], str):
        values = list(dict.fromkeys(values))
    return itertools.chain.from_iterable(map(_texts, values))


def _numbers(capture: Capture) -> Iterator[str]:
    for process in (process for snapshot in capture.snapshots for process in snapshot.processes):
        owners: list[Any] = [*process.threads, *process.tasks]
        values = (value for owner in owners for sample in owner.samples for value in sample.values)
        yield from (f"{value.name} = {value.number}" for value in values if value.number is not None)


def _section(heading: str, lines: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(lines))
    shown = [f"  {visible(line)}\n" for line in distinct if line.strip() and not MARK.fullmatch(line)]
    if stand_ins := sum(bool(MARK.fullmatch(line)) for line in distinct):
        shown.append(f"  (and {counted(stand_ins, 'marker')} with no text)\n")
    return f"\n{heading}\n{''.join(shown)}" if shown else ""


def contents(capture: Capture, is_full: bool) -> str:
    found: dict[Kind | None, dict[str, None]] = defaultdict(dict)
    for kind, values in texts_by_kind([capture]):
        found[kind].update(dict.fromkeys(_lines(kind, values)))
    sections = [_section(heading, found[kind]) for kind, heading in HEADINGS.items()]
    sections.insert(list(HEADINGS).index("name"), _section("Numbers in variables", _numbers(capture)))
    warning = f"{NOT_FOR_POSTING}\n" if is_full else ""
    return f"{CONTENTS_TITLE}\n{warning}{_INTRODUCTION}\n{''.join(sections)}{_section('Other text', found[None])}"
