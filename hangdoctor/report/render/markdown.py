"""report.md, ready to paste in an issue. All of the job's text is inside fences, where nothing is markup."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator

import msgspec

from hangdoctor.formats.logs.log_shapes import MARK
from hangdoctor.model import Capture, StackGroup, Verdict
from hangdoctor.phrases import counted, ranges, shortened
from hangdoctor.report.parts import environment
from hangdoctor.report.render import screen
from hangdoctor.report.render.shared_lines import NOT_FOR_POSTING, has_a_cause_to_show, visible
from hangdoctor.report.render.stacks import stack_lines
from hangdoctor.report.render.terminal import PIPED_WIDTH

# A GitHub issue takes 65,536 characters. These limits leave room for the fences and the sender's own words.
_REPORT_ROOM, _TABLE_ROOM, _LOG_ROOM, _STACK_ROOM = 12_000, 3_000, 7_000, 26_000
_SHORT_ROOM, _VERSIONS_ROOM = 2_000, 5_000
_MOST_LOGS, _LOG_LINES, _MOST_STACKS = 8, 30, 500
_KEYS_ROOM = 4_000
_KEYS = ("format", "state", "proven", "certificate", "stalled_s", "waits_in", "cause", "confidence", "culprit")


def _fenced(text: str, room: int) -> str:
    if len(text) > room:
        text = text[:room].rpartition("\n")[0] + "\n... cut here; the bundle has the rest\n"
    text = re.sub("`{9,}", "`" * 8, text)
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{text}{fence}\n"


def _folded(title: str, lines: Iterable[str], room: int) -> str:
    text = "".join(visible(line) + "\n" for line in lines)
    return f"<details><summary>{title}</summary>\n\n{_fenced(text, room)}\n</details>\n" if text else ""


def _table(rows: dict[str, str]) -> list[str]:
    room = max(map(len, rows), default=0)
    return [f"{name:{room}}  {shortened(value, 200)}" for name, value in rows.items()]


def _with_stand_ins_counted(lines: tuple[str, ...]) -> Iterator[str]:
    for is_stand_in, run in itertools.groupby(lines, key=lambda line: bool(MARK.fullmatch(line))):
        alike = list(run)
        yield from [f"({counted(len(alike), 'line')} left out)"] if is_stand_in else alike


def _log_tails(capture: Capture) -> Iterator[str]:
    for log in [log for snapshot in capture.snapshots for log in snapshot.logs if log.lines][:_MOST_LOGS]:
        tail = list(_with_stand_ins_counted(log.lines))[-_LOG_LINES:]
        yield from (shortened(line, 300) for line in (f"==> {log.name} <==", *tail))


def _excerpt(verdict: Verdict, capture: Capture) -> list[str]:
    place = verdict.culprit.file, verdict.culprit.line
    sources = (line for snapshot in capture.snapshots for line in snapshot.sources if (line.file, line.line) == place)
    excerpt = next((line.excerpt for line in sources if line.excerpt), ())
    return [f"{'>' if number == place[1] else ' '} {number:4}  {code}".rstrip() for number, code in excerpt]


def _keys(verdict: Verdict) -> str:
    """Return the verdict's main keys as JSON, so that `hangdoctor analyze report.md` can give the same verdict."""
    keys = {name: msgspec.to_builtins(getattr(verdict, name)) for name in _KEYS}
    if verdict.from_text:
        keys["from_text"] = True
    return json.dumps(keys | {"summary": shortened(verdict.summary, 600)})


def markdown(verdict: Verdict, capture: Capture, groups: list[StackGroup], is_full: bool = False) -> str:
    cause = f" (`{verdict.cause}`)" if has_a_cause_to_show(verdict) else ""
    ranks = {ranges(group.ranks): f"{group.doing}  {group.place or ''}" for group in verdict.ranks}
    parts = (
        f"**{NOT_FOR_POSTING}**\n" if is_full else "",
        f"## hangdoctor: {verdict.state}{cause}\n",
        _fenced(screen.plain(screen.report(verdict, capture, PIPED_WIDTH)), _REPORT_ROOM),
        _folded("The verdict, for tools", [_keys(verdict)], _KEYS_ROOM),
        _folded("Ranks", _table(ranks), _TABLE_ROOM),
        _folded("Source around the culprit's line", _excerpt(verdict, capture), _SHORT_ROOM),
        _folded("Commands", (shortened(command, 600) for command in environment.commands(capture)), _SHORT_ROOM),
        _folded("Versions", _table(environment.versions(capture)), _VERSIONS_ROOM),
        _folded("NCCL, CUDA and torch settings", _table(environment.settings(capture)), _TABLE_ROOM),
        _folded("Stacks", screen.plain(stack_lines(groups[:_MOST_STACKS])).splitlines(), _STACK_ROOM),
        _folded("The end of the logs", _log_tails(capture), _LOG_ROOM),
    )
    return "\n".join(filter(None, parts))
