"""The sentences in a capture, which may quote another program."""

import functools
import re

from hangdoctor.knowledge.vocabulary import listed, words_in
from hangdoctor.model import UNTRACEABLE, Gap
from hangdoctor.postable.cutting import cut_down, known_words
from hangdoctor.postable.logs import hosts_in, measures
from hangdoctor.report.wording import sentences

# The reason for these gaps may be what another program printed. For the others, hangdoctor gives it.
_QUOTING_GAPS = ("failed", "unreachable", "stalled")
_VERSION = re.compile(r"\b(?:C?Python|older than|before) \d\.\d\d?(?:\.\d\d?)?t?(?!\.?\w)")


@functools.cache
def _own_wording() -> frozenset[str]:
    return listed("words") | listed("units") | listed("errors") | words_in(sentences.templates().values())


def kept_sentence(text: str, owner: object, hosts: set[str]) -> str:
    """Return a sentence of hangdoctor's own, or only the known words of one that may quote another program."""
    if isinstance(owner, Gap) and (owner.kind not in _QUOTING_GAPS or owner.what == UNTRACEABLE):
        return text
    versions = (version.span() for version in _VERSION.finditer(text))
    return cut_down(text, [*known_words(text, _own_wording()), *measures(text), *versions, *hosts_in(text, hosts)])
