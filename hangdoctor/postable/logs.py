"""Logs with only their known lines, and those without the job's data.

Any other line becomes a stand-in. That keeps what the analysis asks of every line: its place, which lines it is like,
whether it counts higher than those, and whether it speaks of waiting.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from hangdoctor.analysis.findings.logs import last_word, progress_lines
from hangdoctor.formats.code_lines import lone_line
from hangdoctor.formats.logs import log_shapes
from hangdoctor.knowledge.rows import Rules
from hangdoctor.knowledge.vocabulary import listed, words_in_patterns
from hangdoctor.model import Capture
from hangdoctor.postable.cutting import WORD, Span, cut_down, known_words
from hangdoctor.postable.known_lines import FRAME, Known, KnownLines, Needs, telling_patterns

# A date, a telephone number or a card's groups are one number, too long to be a measure.
_NUMBER = re.compile(
    r"(?<![^\W_])(?<![\d][.,])([A-Za-z]*)(\d+(?:(?:[-.,:/]| (?=\d))\d+)*(?:e[-+]?\d\d?)?)([A-Za-z]*)(?![^\W_])"
)
_MEASURE = re.compile(r"\d{1,9}(?:\.\d{1,20}(?:e[-+]?\d\d?)?|e[-+]?\d\d?|/\d{1,9})?")
_LABEL = re.compile(r"""([A-Za-z]+)["']?[ =:#(\[]{1,4}-?$""")
_UNIT = re.compile(r" ?([A-Za-z]+|%)(?:/(?:s|it|step)\b)?")
_ADDRESS = re.compile(r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?:[:<]\d{1,5})?(?![\w.])")
_PLACE_OR_VERSION = re.compile(
    r"(?<!\w)\w{1,60}\.(?:py|cc?|cpp|cu|h|hpp):\d{1,5}(?!\d)|(?:(?<=version )|(?<===))\d\d?(?:\.\d\d?){1,2}(?![\w.])"
)
_NAME = re.compile(r"[\w.-]+")
_QUOTED = re.compile(r"""(?<!\w)(?:'[^']*'|"[^"]*")""")
_INDENTED = re.compile(r"(?:\[\w{1,12}\]: ?)? {4,}")
_RULE, _FIGURES = "---", "(0)"
"""These stand for a line that is only drawn, and for one that has no words."""
_TABLE_WIDTH = 41


def measures(line: str) -> Iterator[Span]:
    """Yield the numbers that a label such as `rank`, or a unit, shows to be measures, each with that word."""
    for found in _NUMBER.finditer(line):
        prefix, number, suffix = found.groups()
        if not _MEASURE.fullmatch(number):
            continue
        label = found if prefix else _LABEL.search(line, max(0, found.start() - 24), found.start())
        if label and label[1].lower() in listed("labels") and not suffix:
            yield label.start(), found.end()
        unit = _UNIT.match(line, found.end(2))
        if unit and unit[1].lower() in listed("units") and not prefix:
            yield found.start(), unit.end()


def hosts_in(line: str, hosts: set[str]) -> Iterator[Span]:
    """Yield the addresses, and the names of the job's own hosts. A bundle has both kinds anyway."""
    yield from (found.span() for found in _ADDRESS.finditer(line))
    yield from (found.span() for found in _NAME.finditer(line) if found[0] in hosts)


def _marks(lines: Sequence[str]) -> dict[str, str]:
    """Return each line's mark. Counts become places in their order, which compare alike and say no more."""
    by_shape: dict[str, list[str]] = defaultdict(list)
    for line in lines:
        by_shape[log_shapes.shape(line)].append(line)
    marks = {}
    for number, alike in enumerate(by_shape.values(), 1):
        counts = list(map(log_shapes.count, alike))
        places = {count: place for place, count in enumerate(sorted(set(counts)))}
        for line, count in zip(alike, counts, strict=True):
            marks[line] = log_shapes.mark(number, places[count] if len(places) > 1 else None)
    return marks


class LogCutter:
    def __init__(self, capture: Capture, rules: Rules, hosts: set[str]) -> None:
        logs = [log.lines for snapshot in capture.snapshots for log in snapshot.logs]
        gpus = (gpu for snapshot in capture.snapshots if snapshot.driver for gpu in snapshot.driver.gpus)
        self._known = KnownLines(logs, rules, faults={gpu.fault for gpu in gpus if gpu.fault})
        self._vocabulary = listed("words") | listed("labels") | listed("units")
        self._vocabulary |= words_in_patterns(telling_patterns(rules))
        self._hosts = hosts
        self._marks = _marks(self._known.search.lines)
        self._cut = {line: self._cut_line(line) for line in self._known.search.lines}
        self._keep_sources(logs)
        if self._known.search.matching(last_word.TABLE_HEADING.pattern):
            # The analysis knows the rows of a GPU table by their width.
            for row in filter(last_word.TABLE_ROW.match, self._cut):
                self._cut[row] = self._cut[row].ljust(_TABLE_WIDTH)

    def lines(self, lines: Sequence[str], left_out: Counter[str]) -> tuple[str, ...]:
        for line, times in Counter(lines).items():
            if self._cut[line] != line and not log_shapes.MARK.search(line):
                is_known = self._known.needs[line].known > Known.NOT
                left_out["parts of known log lines" if is_known else "unknown log lines"] += times
        return tuple(map(self._cut.__getitem__, lines))

    def _keep_sources(self, logs: Sequence[Sequence[str]]) -> None:
        """Keep the code that a traceback shows below a frame."""
        for above, line in itertools.chain.from_iterable(map(itertools.pairwise, logs)):
            indent, needs = _INDENTED.match(line), self._known.needs[line]
            if indent and FRAME.match(above) and not FRAME.match(line):
                code = indent[0] + lone_line(line[indent.end() :])
                if _reads_alike(line, code, needs):
                    self._cut[line], needs.known = code, Known.BY_FORM

    def _readable(self, line: str, known: Known) -> list[Span]:
        """Return what a maintainer can use of a known line. Between quotes, even a known word is the job's data."""
        unquoted = _QUOTED.sub(_without_text, line)
        spans = list(measures(unquoted))
        if known >= Known.BY_FORM:
            spans += known_words(unquoted, self._vocabulary)
            spans += (found.span() for found in _PLACE_OR_VERSION.finditer(unquoted))
        if known == Known.BY_A_ROW:
            spans += hosts_in(unquoted, self._hosts)
        return spans

    def _cut_line(self, line: str) -> str:
        needs, mark = self._known.needs[line], self._marks[line]
        if not line.strip():
            return ""
        if not needs.spans and last_word.RULE.fullmatch(line):
            return _RULE
        if not needs.spans:
            return mark if progress_lines.WORD.search(line) else _FIGURES
        if needs.known > Known.NOT:
            readable = cut_down(line, [*needs.spans, *self._readable(line, needs.known)], mark)
            if _reads_alike(line, readable, needs):
                return readable
        if not progress_lines.WORD.search(line):
            return cut_down(line, needs.spans, "0", "0")
        # A known word that a span begins stays whole, such as `retrying` for `retry`.
        words = filter(None, (WORD.match(line, start) for start, _ in needs.spans))
        whole = [word.span() for word in words if word[0].lower() in self._vocabulary]
        bare = cut_down(line, [*needs.spans, *whole], mark)
        # A pattern may allow only so many characters between its words.
        return bare if _reads_alike(line, bare, needs) else cut_down(line, needs.spans, "_", "_")


def _without_text(quoted: re.Match[str]) -> str:
    """Return blanks for a quoted text, unless it is a label, as in `'loss': 0.5`."""
    return quoted[0] if quoted[0][1:-1].lower() in listed("labels") else " " * len(quoted[0])


def _reads_alike(line: str, cut: str, needs: Needs) -> bool:
    return all(reading(cut) == reading(line) for reading in needs.readings)
