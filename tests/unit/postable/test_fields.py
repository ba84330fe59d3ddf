"""The allow-list covers the capture, and contents.txt lists all that gets through it."""

import json
from collections import Counter

import msgspec
import pytest

import hangdoctor
from hangdoctor.model import Capture
from hangdoctor.model.record import Record
from hangdoctor.postable.fields import HEADINGS, KINDS
from hangdoctor.postable.rules import text_rules
from hangdoctor.postable.walking import Rewriter, inner_records, text_fields
from hangdoctor.report.render.shared_lines import visible
from tests.support import recordings
from tests.support.harness import members
from tests.support.thorough import combinations, sampled

KEPT_AS_THEY_ARE = {"ours", "machine", "identifier", "frame", "host", "rules", "value"}


def record_types():
    found = [Capture]
    for record in found:
        found += {inner for types in inner_records(record).values() for inner in types} - set(found)
    return found


def test_every_text_field_is_classified():
    in_the_model = {(record, field.name) for record in record_types() for field in text_fields(record)}
    assert in_the_model == KINDS.keys(), "say in hangdoctor/postable/fields.py what the new field holds"


def test_every_kind_has_a_heading_and_a_rule_or_is_kept():
    capture = recordings.load("locks.two_locks")
    with_rules = text_rules(capture, hangdoctor.diagnose(capture), "", Counter()).keys()
    assert set(KINDS.values()) == HEADINGS.keys() == with_rules | KEPT_AS_THEY_ARE


class Note(Record, frozen=True):
    required: str
    count: int
    optional: str | None = None
    several: tuple[str, ...] = ()
    named: dict[str, int] = {}


class Folder(Record, frozen=True):
    notes: tuple[tuple[Note, ...], ...] = ()


def test_a_field_that_nobody_has_classified_is_left_out():
    folder = Folder(((Note("a", 7, "b", ("c",), {"d": 1}),),))
    assert Rewriter({}).rewritten(folder) == Folder(((Note("", 7),),))


def texts_in(value):
    if isinstance(value, str):
        yield from value.split("\n")
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)


def own_words():
    """Return the values of the model's `Literal` fields, which are no text of the job's."""
    schema = json.dumps(msgspec.json.schema(Capture))
    return {word for enum in schema.split('"enum": ')[1:] for word in json.JSONDecoder().raw_decode(enum)[0]}


@pytest.mark.parametrize(("name", "full"), combinations(sampled(recordings.sample_names()[::4], 6), [False, True]))
def test_contents_lists_every_text_of_the_capture(name, full, tmp_path, save_in_process):
    inside = members(hangdoctor.save(recordings.load(name), tmp_path, full=full))
    texts = set(texts_in(json.loads(inside["capture.json"]))) - own_words()
    unlisted = {text for text in texts if text.strip() and visible(text) not in inside["contents.txt"]}
    assert {text for text in unlisted if not text.startswith("_cut")} == set()
    for member in ("report.md", "report.html", "contents.txt"):
        assert ("NOT FOR POSTING" in inside[member].partition("<h1>")[0][: 9999 if "html" in member else 200]) == full
