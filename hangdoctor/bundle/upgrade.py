"""Converts a stored capture to today's form. No other code knows that a capture is old."""

from typing import Any

import msgspec
from msgspec.structs import replace

from hangdoctor.bundle import sharing
from hangdoctor.errors import InputError
from hangdoctor.knowledge.rules import parse_rules
from hangdoctor.model import Capture, Gap, as_runs

_Json = dict[str, Any]

# The keys that early captures of format 1 have, and that today's lack.
_RETIRED_COUNT = b'"most_launched":'
_RETIRED_KEYS = (b'"groups":', _RETIRED_COUNT)


def _move_members_to_groups(flight_record: _Json) -> None:
    members_by_name = flight_record.pop("groups", {})
    groups = [{"name": name, "members": as_runs(members) or None} for name, members in members_by_name.items()]
    flight_record["process_groups"] = [*flight_record.get("process_groups", ()), *groups]


def _move_launches_to_counts(communicator: _Json) -> None:
    """Early captures have one count for each rank, of all operations together, and the highest of those counts."""
    most = communicator.pop("most_launched", None) or 0
    behind = []
    for rank in communicator.get("ranks", ()):
        launched = rank.pop("launched", None)
        if launched is not None and launched < most:
            behind.append({"operation": "", "launched": launched, "size": 1, "ranks": [rank["rank"]]})
    if behind and not communicator.get("counts"):
        communicator["counts"] = [{"operation": "", "launched": most, "size": 0}, *behind]


def _without_retired_keys(data: bytes) -> Capture:
    stored = msgspec.json.decode(data)
    try:
        for snapshot in stored["snapshots"]:
            for flight_record in snapshot.get("flight_records", ()):
                _move_members_to_groups(flight_record)
            for communicator in snapshot.get("ras", ()):
                _move_launches_to_counts(communicator)
    except (AttributeError, KeyError, TypeError) as error:
        raise msgspec.ValidationError("a record of collectives has the wrong form") from error
    return msgspec.convert(stored, Capture, str_keys=True)


def _with_gaps_for_unusable_rules(capture: Capture) -> Capture:
    """Return the capture with a gap for each `--rules` file that this version cannot use. The file's text stays."""
    gaps = list(capture.gaps)
    for text in capture.rules:
        try:
            parse_rules(text, "this version cannot use it")
        except InputError as error:
            gaps.append(
                Gap("skipped", "a stored --rules file", error.problem, remedy="pass a corrected file with --rules")
            )
    return replace(capture, gaps=tuple(dict.fromkeys(gaps))) if capture.rules else capture


def _plainly_decoded(data: bytes) -> Capture:
    if any(key in data for key in _RETIRED_KEYS):
        return _without_retired_keys(data)
    return msgspec.json.decode(data, type=Capture)


def _has_retired_counts(capture: Capture, data: bytes) -> bool:
    return any(snapshot.ras for snapshot in capture.snapshots) and _RETIRED_COUNT in data


def decode(name: str, data: bytes) -> Capture:
    """Return the capture in a capture.json of any release."""
    capture = sharing.decode(name, data)
    if capture is None or _has_retired_counts(capture, data):
        capture = _plainly_decoded(data)
    return _with_gaps_for_unusable_rules(capture)
