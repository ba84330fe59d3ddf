"""The sentences in a capture, which may name a log or quote another program."""

import functools

from hangdoctor.knowledge.vocabulary import listed, words_in
from hangdoctor.model import UNTRACEABLE, Gap
from hangdoctor.postable.cutting import cut_down, known_words
from hangdoctor.postable.logs import hosts_in, measures
from hangdoctor.postable.paths import Paths
from hangdoctor.report.wording import sentences

# The reason for these gaps may be what another program printed. For the others, hangdoctor gives it.
_QUOTING_GAPS = ("failed", "unreachable", "stalled")


@functools.cache
def _own_wording() -> frozenset[str]:
    return listed("words") | listed("units") | listed("errors") | words_in(sentences.templates().values())


class Messages:
    def __init__(self, paths: Paths, hosts: set[str]) -> None:
        self._paths, self._hosts = paths, hosts

    def operation(self, what: str, gap: Gap) -> str:
        verb, _, path = what.partition(" ")
        return f"{verb} {self._paths.path(path, gap)}" if verb == "reading" and "/" in path else what

    def sentence(self, text: str, owner: object) -> str:
        """Return a sentence of hangdoctor's own, or only the known words of one that may quote another program."""
        if isinstance(owner, Gap) and (owner.kind not in _QUOTING_GAPS or owner.what == UNTRACEABLE):
            return text
        return cut_down(text, [*known_words(text, _own_wording()), *measures(text), *hosts_in(text, self._hosts)])
