"""Captures from bundles and pasted text."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

from hangdoctor.api.runs import separate_runs
from hangdoctor.bundle import archive, limits
from hangdoctor.errors import InputError, UsageError
from hangdoctor.formats.text import decode
from hangdoctor.importers.files import Bundles, read_files
from hangdoctor.knowledge.rules import load_rules, parse_rules
from hangdoctor.model import CAPTURE_FORMAT, DEFAULT_TIMEOUT_S, Capture, Input, Snapshot
from hangdoctor.model.quoted import QuotedVerdict
from hangdoctor.phrases import listed
from hangdoctor.redact import Privacy, redacted

if TYPE_CHECKING:
    from hangdoctor.importers.reading import Reading

T = TypeVar("T")

_FORMS = "Give a bundle, or the output of py-spy, pystack, faulthandler, gdb, nvidia-smi, ps or dmesg, or a job's log."
_OWN_REPORT = "hangdoctor's own report"
_ONLY_A_REPORT = "it is hangdoctor's own report; give its bundle"
_NOT_JOINED = "a hangdoctor report cannot be combined with other files, but its bundle can"


def read_rules(paths: Sequence[str]) -> tuple[str, ...]:
    if not paths:
        return ()
    texts = []
    for name, data in read_files(paths):
        if (text := decode(data)) is None:
            raise InputError(f"{name} is binary.", "A rules file is TOML text.")
        parse_rules(text, name)
        texts.append(text)
    return tuple(texts)


def _first(values: Iterable[T | None]) -> T | None:
    return next(filter(None, values), None)


def _quoted(captures: Sequence[Capture]) -> QuotedVerdict | None:
    """Return the verdict of a bundle that was made from a report, unless there is real evidence beside it."""
    if any(snapshot.processes or snapshot.driver for capture in captures for snapshot in capture.snapshots):
        return None
    return _first(capture.quoted for capture in captures)


def _longest_timeout_s(captures: Sequence[Capture]) -> float:
    watched = (capture for capture in captures if any(snapshot.live for snapshot in capture.snapshots))
    return max((capture.timeout_s for capture in watched), default=DEFAULT_TIMEOUT_S)


def merged(captures: Sequence[Capture], rules: tuple[str, ...] = ()) -> Capture:
    """Return the captures as one. A snapshot that is in several of them is taken once."""
    every = [snapshot for capture in captures for snapshot in capture.snapshots]
    snapshots = {(snapshot.host, snapshot.started_at or id(snapshot)): snapshot for snapshot in every}
    reached = {snapshot.host for snapshot in every}
    return Capture(
        CAPTURE_FORMAT,
        tuple(snapshots.values()),
        gaps=tuple(gap for capture in captures for gap in capture.gaps if gap.host not in reached),
        inputs=tuple(file for capture in captures for file in capture.inputs),
        silence=_first(capture.silence for capture in captures),
        rules=tuple(dict.fromkeys((*rules, *(text for capture in captures for text in capture.rules)))),
        removed=dict(sum((Counter(capture.removed) for capture in captures), Counter())),
        history=_first(capture.history for capture in captures),
        slowdown=_first(capture.slowdown for capture in captures),
        quoted=_quoted(captures),
        timeout_s=_longest_timeout_s(captures),
        ended=any(capture.ended for capture in captures),
    )


def _quoting(reports: dict[str, QuotedVerdict], others: list["Reading"]) -> Capture:
    """Return a capture of the report that says most: one of a hang, or else one with a verdict."""
    best = max(reports, key=lambda name: (reports[name].state == "hung", bool(reports[name].summary)))
    names = [*reports, *(reading.name for reading in others)]
    skipped = [Input(name, skipped=_NOT_JOINED) for name in names if name != best]
    inputs = (Input(best, (_OWN_REPORT,)), *skipped)
    return Capture(CAPTURE_FORMAT, (Snapshot(reports[best].host),), inputs=inputs, quoted=reports[best])


def _says_more(reading: "Reading", reports: dict[str, QuotedVerdict]) -> bool:
    """Return whether a file is better evidence than the reports, which have lost their samples."""
    if not any(report.summary for report in reports.values()):
        return bool(reading.forms)
    return any((reading.dumps, reading.drivers, reading.xids, reading.ras, reading.flight_records))


def _read_all(
    paths: Sequence[str], rules: tuple[str, ...]
) -> tuple[list[Capture], list["Reading"], dict[str, QuotedVerdict]]:
    """Return the bundles, the pasted files, and hangdoctor's own reports by name."""
    # The readers' patterns take a while to compile, and `attach` needs none of them.
    from hangdoctor.formats.paste.own_reports import parse_own_report
    from hangdoctor.importers import other_runs, reading

    captures, readings, reports = [], [], {}
    rows, allowance = load_rules(rules), limits.Allowance()
    for name, data in read_files(paths, Bundles(archive.is_bundle, {archive.CAPTURE: archive.MOST_CAPTURE_BYTES})):
        if archive.is_bundle(data):
            captures.append(archive.unpack(name, data, allowance))
        elif archive.is_capture(data):
            captures.append(archive.decode_capture(name, data, allowance))
        elif archive.is_manifest(data) or archive.is_list_of_contents(data):
            continue
        elif report := parse_own_report(data):
            reports[name] = report
        else:
            readings.append(reading.read(name, data, rows))
    return captures, other_runs.of_one_run(readings, rows), reports


def _by_run(captures: list[Capture], pasted: Capture) -> list[list[Capture]]:
    runs = separate_runs(captures)
    if len(runs) < 2:
        return [[*captures, pasted]]
    # Nothing shows which of the runs pasted text is of.
    if pasted.snapshots:
        return [*runs, [pasted]]
    return [[*runs[0], pasted], *runs[1:]]


def gather(paths: Sequence[str], rules: tuple[str, ...] = ()) -> list[Capture]:
    """Return a capture for each run that the files are of. Only bundles can show that there are several."""
    from hangdoctor.importers.paste import capture_of
    from hangdoctor.importers.reading import Reading

    captures, readings, reports = _read_all(paths, rules)
    if reports and not captures:
        if not any(_says_more(reading, reports) for reading in readings):
            return [_quoting(reports, readings)]
        readings += [Reading(name, skipped=_ONLY_A_REPORT) for name in reports]
    if any(reading.forms for reading in readings):
        pasted = capture_of(readings)
    elif captures:
        pasted = Capture(CAPTURE_FORMAT, inputs=tuple(reading.summary() for reading in readings))
    elif readings:
        unread = listed((f"{reading.name} ({reading.skipped})" for reading in readings), 3)
        raise InputError(f"Nothing could be read from {unread}.", _FORMS)
    else:
        raise InputError(f"There is only a bundle's manifest in {listed(paths, 3)}.", "Give the whole bundle.")
    return [merged(run, rules) for run in _by_run(captures, pasted)]


def load(*paths: str | os.PathLike[str]) -> Capture:
    """Read bundles, pasted dumps and logs, or folders of them, into one capture."""
    if not paths:
        raise UsageError("load() needs a path.", _FORMS)
    first, *others = gather([os.fspath(path) for path in paths])
    if others:
        raise InputError(f"These bundles are from {len(others) + 1} different runs.", "Load each run separately.")
    return redacted(first, Privacy())
