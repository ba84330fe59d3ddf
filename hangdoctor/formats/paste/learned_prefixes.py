"""Learns the prefix that some collector has put before each line, from the stacks and tables that stand behind it.

Only stacks and tables can show where a prefix ends: the words that ordinary log lines have in common are their own.
"""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

from hangdoctor.formats.stacks.stack_lines import FrameLine, classify

_Kind = Literal["frame", "short frame", "header", "table"]

_NUMBERED_FRAME = r"#\d{1,4}:? {1,3}(?:0x|[\w:]{1,80} \((?:\)|\w{1,80}=))"
# Each kind of line has a pattern that begins with a literal, and so is found quickly in a large log; and a second
# pattern for where such a line begins behind its prefix.
_LANDMARKS: tuple[tuple[_Kind, str, str], ...] = (
    ("frame", r'File(?::? "|\n)', r'(?:\((?:Python|C)\) )?\bFile(?::? "|$)'),
    ("frame", _NUMBERED_FRAME, rf"(?:(?:\* )?frame )?{_NUMBERED_FRAME}"),
    ("frame", r"\+0x[0-9a-f]{1,6}/0x", r"(?:\[<\w{1,16}>\] |\? )?(?<![\w.])[\w.]{1,120}\+0x"),
    ("frame", "\u2771", "\u2502"),
    ("header", r"\(most recent", r"[\u256d\u250c]|Traceback |(?:Current t|T)hread 0x|Stack \("),
    ("header", r"Thread \w{1,18} \((?:active|idle|Thread|LWP)", r"Thread \w{1,18} \("),
    ("header", r"Process \d{1,8}: ", r"(?:Parent )?Process \d{1,8}: "),
    ("short frame", r"\.py:\d{1,7}\)", r"(?<![\w.])(?:<\w{1,20}>|[A-Za-z_][\w.<>]{0,200}) \([^()]{1,400}\.py:\d+\)$"),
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
# Launchers' own prefixes, which a collector's prefix precedes on some lines only.
_LAUNCHER = re.compile(r"\[(?:rank|default)\d{1,7}\]:|\[\d{1,7},\d{1,7}\]<std|\([\w.:<> =-]{0,80}pid=\d")
_TOKEN = re.compile(r"[^\W_]+|\S")
# The two alternatives cannot match the same text, so that a line which fails late is not tried in every way.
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
    """A line of a stack or a table, split where its prefix ends."""

    line: int
    kind: _Kind
    prefix: str
    rest: str


@functools.lru_cache(maxsize=8192)
def _split(line: str, kind: _Kind, start: str) -> tuple[str, str] | None:
    """Return a line's prefix, and the rest of it from where the pattern `start` matches."""
    begins = re.search(start, line)
    if not begins or begins.start() > _MOST_CHARACTERS:
        return None
    prefix = line[: begins.start()]
    is_in_a_box = line[-1] in "\u2502|" and line[-1] in prefix
    if is_in_a_box and kind != "table":
        return None
    if launcher := _LAUNCHER.search(prefix):
        prefix = prefix[: launcher.start()]
    return prefix.strip(), line[begins.start() :]


def _is_bullet(prefix: str) -> bool:
    return not prefix or (bool(_BULLET.fullmatch(prefix)) and not prefix[0].isdigit())


def _sightings(lines: list[str]) -> list[_Sighting]:
    """Return the lines of stacks and tables that have something before them."""
    text = "\n".join(lines) + "\n"
    splits: dict[int, tuple[_Kind, str, str]] = {}
    for kind, literal, start in _LANDMARKS:
        index = position = 0
        for match in itertools.islice(re.finditer(literal, text), _MOST_LANDMARKS):
            index += text.count("\n", position, match.start())
            position = match.start()
            if index not in splits and (split := _split(lines[index][: 4 * _MOST_CHARACTERS], kind, start)):
                splits[index] = kind, *split
    return sorted(
        _Sighting(index, kind, prefix, rest) for index, (kind, prefix, rest) in splits.items() if not _is_bullet(prefix)
    )


def _piece(token: str) -> str:
    """Return the pattern for one token of a prefix."""
    if re.fullmatch(_NUMBER, token):
        return f"({_NUMBER})"
    if named := re.match(r"([^\W\d]+)\d", token):
        return rf"({named[1]}\d[^\W_]{{0,240}})"
    for words in _WORD_CLASSES:
        if token in words.split("|"):
            return f"(?:{words})"
    return re.escape(token)


def _shape(prefix: str) -> str:
    """Return a pattern for this prefix with any numbers in it, each as a group. Padding may come and go."""
    pieces = (_piece(token) + (r"(?![^\W_])" if token.isalnum() else "") for token in _TOKEN.findall(prefix))
    return "".join(rf"\s{{0,{_MOST_CHARACTERS}}}{piece}" for piece in pieces)


def _is_prefix(shape: re.Pattern[str], seen: list[_Sighting], everywhere: list[_Sighting], lines: list[str]) -> bool:
    """Return whether a shape is a prefix, and not a message's first words. `seen` are the sightings of that shape."""
    kinds, rests = {sighting.kind for sighting in seen}, {sighting.rest for sighting in seen}
    if "table" in kinds:
        return any(shape.match(line) for line in lines[seen[0].line + 1 : seen[0].line + 3])
    if len(rests) < 2 or kinds == {"header"}:
        return False
    if kinds != {"short frame"}:
        return True
    # Some loggers end each message with (file.py:12), and then its last word looks like a function.
    files = {rest.rpartition("(")[2].partition(":")[0] for rest in rests}
    may_be_prose = seen[0].prefix.split()[-1].rstrip(",.").isalpha() and (len(rests) < 3 or len(files) < 2)
    return not may_be_prose and 2 * len(seen) > sum(bool(shape.match(sighting.prefix)) for sighting in everywhere)


def _tells_writers_apart(values: list[str], seen: list[_Sighting]) -> bool:
    """Return whether a prefix's field names the writer. A counter or a clock changes in the middle of a stack."""
    by_value: dict[str, list[_Sighting]] = defaultdict(list)
    for value, sighting in zip(values, seen, strict=True):
        by_value[value].append(sighting)
    kinds = {sighting.kind for sighting in seen}
    if kinds == {"table"}:
        return False
    if kinds & {"header", "table"}:
        begin_at_a_top = sum(sightings[0].kind in ("header", "table") for sightings in by_value.values())
        a_value_comes_back = len(list(itertools.groupby(values))) > len(by_value)
        if 2 * begin_at_a_top + a_value_comes_back <= len(by_value):
            return False
    with_several_lines = sum(len({sighting.rest for sighting in sightings}) > 1 for sightings in by_value.values())
    return 2 * with_several_lines > len(by_value)


def _naming_groups(shape: re.Pattern[str], seen: list[_Sighting]) -> list[int]:
    """Return the numbers of the shape's groups that name the writer."""
    matches = [match for sighting in seen if (match := shape.match(sighting.prefix))]
    first = matches[0]
    in_clocks = {position for clock in _CLOCK.finditer(seen[0].prefix) for position in range(*clock.span())}
    groups = []
    for group in range(1, shape.groups + 1):
        is_clock = first.start(group) in in_clocks or first.end(group) - 1 in in_clocks
        if not is_clock and _tells_writers_apart([match[group] for match in matches], seen):
            groups.append(group)
    if len(groups) < 2 or 2 * len({match.group(*groups) for match in matches}) <= len(matches):
        return groups
    # Together the groups leave each line by itself, so one counts its writer's lines. A writer's number has a name.
    named = [
        group for group in groups if first[group][0].isalpha() or _NAMED.search(first.string, 0, first.start(group))
    ]
    return [min(named or groups, key=lambda group: len({match[group] for match in matches}))]


class _Prefix:
    def __init__(self, shape: re.Pattern[str], seen: list[_Sighting]) -> None:
        example = seen[0].prefix
        self.shape = shape
        self.is_words = bool(_ONLY_WORDS.fullmatch(example)) and all(sighting.kind != "table" for sighting in seen)
        self._naming = _naming_groups(shape, seen)
        self._words = [word for word in _TOKEN.findall(example) if word.isalpha() and _piece(word) == re.escape(word)]

    def writer(self, match: re.Match[str]) -> Writer:
        name = " ".join((*self._words, *(match[group] for group in self._naming)))
        rank, pid = _RANK.search(match[0]), _PID.search(match[0])
        return Writer(name or None, int(rank[1]) if rank else None, int(pid[1]) if pid else None)


def _learn(lines: list[str]) -> list[_Prefix]:
    """Return the commonest prefixes, the longest first."""
    sightings = _sightings(lines)
    by_shape: dict[str, list[_Sighting]] = defaultdict(list)
    for sighting in sightings:
        if sighting.kind != "short frame" or "%" not in sighting.prefix:  # a row of `py-spy top`
            by_shape[_shape(sighting.prefix)].append(sighting)
    commonest = sorted(by_shape, key=lambda shape: -len(by_shape[shape]))[:_MOST_SHAPES]
    shapes = [(re.compile(shape), by_shape[shape]) for shape in sorted(commonest, key=len, reverse=True)]
    return [_Prefix(shape, seen) for shape, seen in shapes if _is_prefix(shape, seen, sightings, lines)]


def learned_prefixes(lines: list[str]) -> Iterator[tuple[int, Writer, str]]:
    """Yield the index, the writer and the rest of each line that has a learned prefix."""
    if not (prefixes := _learn(lines)):
        return
    after_frame = False
    for index, line in enumerate(lines):
        for prefix in prefixes:
            if match := prefix.shape.match(line):
                rest = line[match.end() :].removeprefix(" ")
                if prefix.is_words:
                    # `wandb:` before a frame is a prefix, and before a message it is part of the message.
                    kind = classify(rest.strip()[: 4 * _MOST_CHARACTERS])
                    if not kind and not after_frame:
                        rest = line
                    after_frame = isinstance(kind, FrameLine)
                yield index, prefix.writer(match), rest
                break
