"""Learns the prefix that some collector has put before each line, from the stacks and tables that stand behind it.

Only those can show where a prefix ends: the words that ordinary log lines have in common are their own.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

from hangdoctor.formats.stacks.stack_lines import FrameLine, classify

_Kind = Literal["frame", "short frame", "header", "table"]

_NUMBERED_FRAME = r"#\d{1,4}:? {1,3}(?:0x|[\w:]{1,80} \((?:\)|\w{1,80}=))"
# A literal, which is found quickly in a large log, and how a line that holds it begins.
_LANDMARKS: tuple[tuple[_Kind, re.Pattern[str], re.Pattern[str]], ...] = tuple(
    (kind, re.compile(literal), re.compile(start))  # type: ignore[misc]
    for kind, literal, start in (
        ("frame", r'File(?::? "|\n)', r'(?:\((?:Python|C)\) )?\bFile(?::? "|$)'),
        ("frame", _NUMBERED_FRAME, rf"(?:(?:\* )?frame )?{_NUMBERED_FRAME}"),
        ("frame", r"\+0x[0-9a-f]{1,6}/0x", r"(?:\[<\w{1,16}>\] |\? )?(?<![\w.])[\w.]{1,120}\+0x"),
        ("frame", "\u2771", "\u2502"),
        ("header", r"\(most recent", r"[\u256d\u250c]|Traceback |(?:Current t|T)hread 0x|Stack \("),
        ("header", r"Thread \w{1,18} \((?:active|idle|Thread|LWP)", r"Thread \w{1,18} \("),
        ("header", r"Process \d{1,8}: ", r"(?:Parent )?Process \d{1,8}: "),
        (
            "short frame",
            r"\.py:\d{1,7}\)",
            r"(?<![\w.])(?:<\w{1,20}>|[A-Za-z_][\w.<>]{0,200}) \([^()]{1,400}\.py:\d+\)$",
        ),
        ("table", r"\| NVIDIA-SMI \d", r"\| NVIDIA-SMI"),
        ("table", r"=NVSMI LOG=", r"={1,40}NVSMI"),
        ("table", r"Job summary", r"Job summary$"),
        ("table", r'"thread_id": \d', r'"thread_id": \d+,$'),
        ("table", r"PID [ A-Z%+]{1,100}(?:COMMAND|CMD)\n", r"\b(?:USER|UID|PID) "),
        (
            "table",
            r"utilization\.gpu(?: \[%\])?[,\n]",
            r"\b(?:timestamp|index|name|uuid|[a-z]{3,12}[._][a-z_.]{2,30})(?: \[\S+\])?, ",
        ),
    )
)
# Launchers' own, which a collector's prefix precedes on some lines only.
_LAUNCHER = re.compile(r"\[(?:rank|default)\d{1,7}\]:|\[\d{1,7},\d{1,7}\]<std|\([\w.:<> =-]{0,80}pid=\d")
_TOKEN = re.compile(r"[^\W_]+|\S")
# The two cannot match the same text, so that a line which fails late is not tried in every way.
_NUMBER = r"\d[^\W_]{0,240}|[a-f][0-9a-f]{5,240}"
_WORD_CLASSES = (
    "TRACE|DEBUG|INFO|WARN|WARNING|ERROR|CRITICAL|FATAL",
    "debug|info|warn|warning|error",
    "stdout|stderr",
    "Mon|Tue|Wed|Thu|Fri|Sat|Sun",
)
# Clocks and counters that say what they are.
_CLOCK = re.compile(
    r"(?:\d{2,4}[-/]\d\d[-/]\d{1,4}[T _])?\d\d?[-:]\d\d[-:]\d\d(?:[.,]\d{1,9})?|(?<![\d.])\d{1,10}\.\d{2,9}(?![\d.])"
    r"|\b\d{1,12}m?s\b|\b(?:t|ts|time|step|iter|epoch|batch|seq|line)\W{0,8}\d{1,20}",
    re.I,
)
_NAMED = re.compile(r"[^\W\d][-_=:\[(]? {0,4}$")
_RANK = re.compile(
    r"(?<![a-z_-])(?<!local )(?<!node )(?<!\b[tpde]p )(?:global[_ -]?|world[_ -]?)?rank[ =:_#-]{0,2}(\d{1,7})\b", re.I
)
_PID = re.compile(r"(?<![a-z])pid[ =:]{0,2}(\d{1,7})\b", re.I)
_ONLY_WORDS = re.compile(r"[A-Za-z :,.'-]*")
_BULLET = re.compile(r"[\s\d.)*+\u2022\u2190-\u21ff\u2500-\u257f<>=`\"-]*")
_MOST_CHARACTERS, _MOST_LANDMARKS, _MOST_SHAPES = 240, 5000, 64


class Writer(NamedTuple):
    """What a prefix says of who wrote the line."""

    name: str | None
    rank: int | None
    pid: int | None


class _Sighting(NamedTuple):
    line: int
    kind: _Kind
    prefix: str
    rest: str


def _sightings(lines: list[str]) -> list[_Sighting]:
    text, found = "\n".join(lines) + "\n", dict[int, _Sighting]()
    for kind, literal, start in _LANDMARKS:
        number = position = 0
        for match in itertools.islice(literal.finditer(text), _MOST_LANDMARKS):
            number, position = number + text.count("\n", position, match.start()), match.start()
            line = lines[number][: 4 * _MOST_CHARACTERS]
            if number in found or not (begins := start.search(line)) or begins.start() > _MOST_CHARACTERS:
                continue
            prefix = line[: begins.start()]
            if kind != "table" and line[-1] in "\u2502|" and line[-1] in prefix:  # what a box or a table's cell holds
                continue
            if launcher := _LAUNCHER.search(prefix):
                prefix = prefix[: launcher.start()]
            found[number] = _Sighting(number, kind, prefix.strip(), line[begins.start() :])
    return sorted(each for each in found.values() if not _BULLET.fullmatch(each.prefix) or each.prefix[:1].isdigit())


def _piece(token: str) -> str:
    if re.fullmatch(_NUMBER, token):
        return f"({_NUMBER})"
    if named := re.match(r"([^\W\d]+)\d", token):
        return rf"({named[1]}\d[^\W_]{{0,240}})"
    return next((f"(?:{each})" for each in _WORD_CLASSES if token in each.split("|")), re.escape(token))


def _shape(prefix: str) -> str:
    """A pattern for this prefix with any numbers in it, each as a group. Padding may come and go."""
    pieces = (_piece(token) + (r"(?![^\W_])" if token.isalnum() else "") for token in _TOKEN.findall(prefix))
    return "".join(rf"\s{{0,{_MOST_CHARACTERS}}}{piece}" for piece in pieces)


def _is_prefix(shape: re.Pattern[str], seen: list[_Sighting], others: list[_Sighting], lines: list[str]) -> bool:
    kinds, rests = {each.kind for each in seen}, {each.rest for each in seen}
    if "table" in kinds:
        return any(shape.match(line) for line in lines[seen[0].line + 1 : seen[0].line + 3])
    if len(rests) < 2 or kinds == {"header"}:
        return False
    if kinds != {"short frame"}:
        return True
    # Some loggers end each message with (file.py:12), and then its last word looks like a function.
    files = {rest.rpartition("(")[2].partition(":")[0] for rest in rests}
    may_be_prose = seen[0].prefix.split()[-1].rstrip(",.").isalpha() and (len(rests) < 3 or len(files) < 2)
    return not may_be_prose and 2 * len(seen) > sum(bool(shape.match(each.prefix)) for each in others)


def _tells_writers_apart(values: list[str], seen: list[_Sighting]) -> bool:
    """Or else this field is a counter or a clock, which changes in the middle of a stack."""
    behind: dict[str, list[_Sighting]] = defaultdict(list)
    for value, each in zip(values, seen, strict=True):
        behind[value].append(each)
    if any(each.kind in ("header", "table") for each in seen):
        whole = sum(each[0].kind in ("header", "table") for each in behind.values())
        comes_back = sum(1 for _ in itertools.groupby(values)) > len(behind)
        if all(each.kind == "table" for each in seen) or 2 * whole + comes_back <= len(behind):
            return False
    return sum(len({each.rest for each in group}) > 1 for group in behind.values()) * 2 > len(behind)


def _naming_groups(shape: re.Pattern[str], seen: list[_Sighting]) -> list[int]:
    matches = [found for each in seen if (found := shape.match(each.prefix))]
    first, clocks = matches[0], [range(*each.span()) for each in _CLOCK.finditer(seen[0].prefix)]
    groups = [
        group
        for group in range(1, shape.groups + 1)
        if not any(first.end(group) - 1 in clock or first.start(group) in clock for clock in clocks)
        and _tells_writers_apart([each[group] for each in matches], seen)
    ]
    if len(groups) < 2 or 2 * len({each.group(*groups) for each in matches}) <= len(matches):
        return groups
    # Together they leave each line by itself, so one of them counts its writer's lines. A writer's number has a name.
    named = [each for each in groups if first[each][0].isalpha() or _NAMED.search(first.string, 0, first.start(each))]
    return [min(named or groups, key=lambda group: len({each[group] for each in matches}))]


class _Prefix:
    def __init__(self, shape: re.Pattern[str], seen: list[_Sighting]) -> None:
        self.shape = shape
        self._naming = _naming_groups(shape, seen)
        self._words = " ".join(
            word for word in _TOKEN.findall(seen[0].prefix) if word.isalpha() and _piece(word) == re.escape(word)
        )
        self.is_words = bool(_ONLY_WORDS.fullmatch(seen[0].prefix)) and all(each.kind != "table" for each in seen)

    def writer(self, found: re.Match[str]) -> Writer:
        rank, pid = (int(said[1]) if (said := each.search(found[0])) else None for each in (_RANK, _PID))
        return Writer(" ".join((self._words, *(found[group] for group in self._naming))).strip() or None, rank, pid)


def _learn(lines: list[str]) -> list[_Prefix]:
    by_shape: dict[str, list[_Sighting]] = defaultdict(list)
    for each in (sightings := _sightings(lines)):
        if each.kind != "short frame" or "%" not in each.prefix:  # a row of `py-spy top`
            by_shape[_shape(each.prefix)].append(each)
    commonest = sorted(by_shape.items(), key=lambda each: -len(each[1]))[:_MOST_SHAPES]
    shapes = ((re.compile(shape), seen) for shape, seen in sorted(commonest, key=lambda each: -len(each[0])))
    return [_Prefix(shape, seen) for shape, seen in shapes if _is_prefix(shape, seen, sightings, lines)]


def learned_prefixes(lines: list[str]) -> Iterator[tuple[int, Writer, str]]:
    """For each line that has one: its index, its writer, and the rest of it."""
    prefixes, after_frame = _learn(lines), False
    for at, line in enumerate(lines if prefixes else ()):
        for prefix in prefixes:
            if found := prefix.shape.match(line):
                rest = line[found.end() :].removeprefix(" ")
                if prefix.is_words:
                    # `wandb:` before a frame is a prefix, and before a message it is part of the message.
                    kind = classify(rest.strip()[: 4 * _MOST_CHARACTERS])
                    rest, after_frame = rest if kind or after_frame else line, isinstance(kind, FrameLine)
                yield at, prefix.writer(found), rest
                break
