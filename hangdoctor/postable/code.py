"""The job's code: its source lines without their contents, and the functions of its frames."""

import functools
import re

from hangdoctor.formats.code_lines import ELLIPSIS, lone_line
from hangdoctor.formats.logs.log_shapes import CUT
from hangdoctor.knowledge.line_search import is_found
from hangdoctor.knowledge.rows import Rules, pattern
from hangdoctor.model import Frame, Guard, SourceLine, Verdict
from hangdoctor.postable.cutting import Matches, cut_down

Excerpt = tuple[tuple[int, str], ...]
_PROSE = re.compile(r"(?!operator |(?:non-)?virtual thunk )[^:<>()*&]*\S \S[^:<>()*&]*|\S+@\S+\.\w+")


class Code:
    def __init__(self, rows: Rules, verdict: Verdict) -> None:
        self._of_sources = [pattern(row.source) for row in rows.wait if row.source]
        self._of_frames = [row.native for row in rows.wait if row.native]
        self._of_frames += [text for row in rows.role for text in (row.native, row.started_in) if text]
        culprits = (verdict.culprit, *(hang.culprit for hang in verdict.other_hangs))
        self._blamed = {(culprit.file, culprit.line) for culprit in culprits}
        self._matches = Matches()
        self._kept = functools.cache(self._with_matches)

    def _with_matches(self, text: str, from_its_file: str | None) -> str:
        """Return a line's code. What a rule row found in a comment or a string follows it, as a comment."""
        code = lone_line(text) if from_its_file is None else from_its_file.strip() or ELLIPSIS
        lost = [row for row in self._of_sources if row.search(text) and not row.search(code)]
        return f"{code}  # {cut_down(text, self._matches.wording_in(text, lost))}" if lost else code

    def source(self, text: str, owner: SourceLine | Guard) -> str:
        # The excerpt was made from the whole file, which shows whether the line begins inside a string.
        return self._kept(text, dict(owner.excerpt).get(owner.line) if isinstance(owner, SourceLine) else None)

    def excerpt(self, excerpt: Excerpt, line: SourceLine) -> Excerpt:
        return excerpt if (line.file, line.line) in self._blamed else ()

    def function(self, name: str, frame: Frame) -> str:
        """Return a function's name. A pasted line such as `#1 Ann Lee (12 points)` is read as a frame too."""
        if not _PROSE.fullmatch(name):
            return name
        return name if any(is_found(row, f"{name} [{frame.library}]") for row in self._of_frames) else CUT
