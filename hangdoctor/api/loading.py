"""Captures from bundles and pasted text."""

import os
from collections import Counter
from collections.abc import Sequence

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

_FORMS = "Give a bundle, or the output of py-spy, pystack, faulthandler, gdb, nvidia-smi, ps or dmesg, or a job's log."
_OWN_REPORT = "hangdoctor's own report"
_ONLY_A_REPORT = "it is hangdoctor's own report; give its bundle"
_NOT_JOINED = "only a bundle can be joined with it, not a report"


def read_rules(paths: Sequence[str]) -> tuple[str, ...]:
    texts = []
    for name, data in read_files(paths) if paths else ():
        if (text := decode(data)) is None:
            raise InputError(f"{name} is binary.", "A rules file is TOML text.")
        parse_rules(text, name)
        texts.append(text)
    return tuple(texts)


def merged(captures: Sequence[Capture], rules: tuple[str, ...] = ()) -> Capture:
    snapshots = {(each.host, each.started_at or id(each)): each for capture in captures for each in capture.snapshots}
    watched = [capture for capture in captures if any(snapshot.live for snapshot in capture.snapshots)]
    reached = {each.host for each in snapshots.values()}
    return Capture(
        CAPTURE_FORMAT,
        tuple(snapshots.values()),
        tuple(gap for capture in captures for gap in capture.gaps if gap.host not in reached),
        tuple(each for capture in captures for each in capture.inputs),
        next((capture.silence for capture in captures if capture.silence), None),
        tuple(dict.fromkeys((*rules, *(text for capture in captures for text in capture.rules)))),
        dict(sum((Counter(capture.removed) for capture in captures), Counter())),
        next((capture.history for capture in captures if capture.history), None),
        # A bundle that was made from a report says no more than the report, and real evidence comes first.
        quoted=None
        if any(each.processes or each.driver for each in snapshots.values())
        else next((each.quoted for each in captures if each.quoted), None),
        timeout_s=max((capture.timeout_s for capture in watched), default=DEFAULT_TIMEOUT_S),
        ended=any(capture.ended for capture in captures),
    )


def _quoting(reports: dict[str, QuotedVerdict], others: list[Input]) -> Capture:
    """Of several reports, the one that says most."""
    name, best = max(
        reports.items(), key=lambda each: (each[1].state == "hung", bool(each[1].waits_in), bool(each[1].summary))
    )
    skipped = (Input(each, skipped=_NOT_JOINED) for each in (*reports, *(each.name for each in others)) if each != name)
    return Capture(CAPTURE_FORMAT, (Snapshot(best.host),), inputs=(Input(name, (_OWN_REPORT,)), *skipped), quoted=best)


def gather(paths: Sequence[str], rules: tuple[str, ...] = ()) -> list[Capture]:
    """Return a capture for each run that the files are of. Only bundles can show that there are several."""
    # Their patterns take a while to compile.
    from hangdoctor.formats.paste.own_reports import parse_own_report
    from hangdoctor.importers import paste, reading

    captures, readings, reports, rows = [], [], {}, load_rules(rules)
    allowance = limits.Allowance()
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
    if reports and not captures:
        # A report has lost its samples, so it cannot be joined with other evidence, and stacks or tables come first.
        if not any(each.dumps or each.drivers or each.xids or each.ras or each.flight_record for each in readings):
            return [_quoting(reports, [each.summary() for each in readings])]
        readings += [reading.Reading(name, skipped=_ONLY_A_REPORT) for name in reports]
    if not captures and not readings:
        raise InputError(f"There is only a bundle's manifest in {listed(paths, 3)}.", "Give the whole bundle.")
    if any(each.forms for each in readings):
        pasted = paste.capture_of(readings)
    elif captures:
        pasted = Capture(CAPTURE_FORMAT, inputs=tuple(each.summary() for each in readings))
    else:
        raise InputError(
            f"Nothing could be read from {listed((f'{each.name} ({each.skipped})' for each in readings), 3)}.", _FORMS
        )
    runs = separate_runs(captures)
    if len(runs) < 2:
        return [merged([*captures, pasted], rules)]
    # Nothing shows which of the runs pasted text is of.
    if pasted.snapshots:
        runs.append([pasted])
    else:
        runs[0].append(pasted)
    return [merged(run, rules) for run in runs]


def load(*paths: str | os.PathLike[str]) -> Capture:
    """Read bundles, pasted dumps and logs, or folders of them, into one capture."""
    if not paths:
        raise UsageError("load() needs a path.", _FORMS)
    first, *others = gather([os.fspath(path) for path in paths])
    if others:
        raise InputError(f"These bundles are of {len(others) + 1} different runs.", "Load each run's by themselves.")
    return redacted(first, Privacy())
