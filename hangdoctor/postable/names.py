"""The names that a job gives to its threads, tasks, groups and files, which it often builds from its data."""

import functools
import re
from collections.abc import Iterable, Sequence

from hangdoctor.analysis.findings.logs.log_summary import LOG_ENDING
from hangdoctor.formats.logs.log_shapes import mark
from hangdoctor.knowledge.vocabulary import listed, words_in, words_in_patterns
from hangdoctor.postable.cutting import WORD, Matches, Span, cut_down, is_known

# Python numbers its threads and tasks without end. Any other long number may be somebody's.
_NUMBERED = re.compile(
    r"(?:Thread|Task|Dummy|Worker|Process|Executor|rank|attempt|slurm)[-_]?\d{1,9}(?:_\d{1,3})?(?!\d)"
)
_SMALL_NUMBER = re.compile(r"(?<!\d[-_./ ])(?<![^\W_])\d{1,3}(?![^\W_])(?![-_./ ]\d\d)")
_WORD_AND_NUMBER = re.compile(r"([A-Za-z]+)\d{1,2}")
_OF_TORCHRUN = re.compile(r"attempt_\d{1,7}|\d{1,3}")


class Names:
    """Keeps the words of a name that hangdoctor knows or that the job's code has. Different names stay different."""

    def __init__(self, code: Iterable[str], patterns: Sequence[re.Pattern[str]]) -> None:
        self._vocabulary = listed("words") | words_in(code) | words_in_patterns(found.pattern for found in patterns)
        self._patterns, self._matches = patterns, Matches()
        self._marks: dict[str, str] = {}
        self.name = functools.cache(self._name)

    def alias(self, text: str) -> str:
        """Return a word that stands for the whole text, and for no other."""
        return self._marks.setdefault(text, mark(len(self._marks) + 1))

    def _cut_down(self, name: str, needed: list[Span]) -> str:
        """Return the needed spans of a name, its known words and its small numbers."""
        spans = needed + [found.span() for numbers in (_NUMBERED, _SMALL_NUMBER) for found in numbers.finditer(name)]
        for word in WORD.finditer(name):
            numbered = _WORD_AND_NUMBER.fullmatch(word[0])
            if is_known(word[0], self._vocabulary) or (numbered and numbered[1].lower() in self._vocabulary):
                spans.append(word.span())
        is_whole = cut_down(name, spans) == name
        return name if is_whole else cut_down(name, spans, self.alias(name))

    def _name(self, name: str) -> str:
        return self._cut_down(name, self._matches.wording_in(name, self._patterns))

    def _path_part(self, part: str) -> str:
        if _OF_TORCHRUN.fullmatch(part):
            return part
        # A name with no dot is taken for a log's, so the last dot stays.
        dots = [(part.rindex("."), part.rindex(".") + 1)] if "." in part else []
        return self._cut_down(part, dots + self._matches.wording_in(part, [LOG_ENDING]))

    def files(self, paths: Iterable[str]) -> dict[str, str]:
        """Return new names for logs and dumps. They sort as the old ones do, since that decides a tie between files."""
        ordered = sorted(set(paths))
        parts = {part: self._path_part(part) for path in ordered for part in path.split("/")}
        renamed = ["/".join(parts[part] for part in path.split("/")) for path in ordered]
        if renamed != sorted(renamed):
            width = len(str(len(parts)))
            for place, part in enumerate(sorted(parts, key=lambda part: part + "/")):
                if part and not _OF_TORCHRUN.fullmatch(part):
                    parts[part] = f"{place:0{width}}-{parts[part]}"
        return {path: "/".join(parts[part] for part in path.split("/")) for path in ordered}
