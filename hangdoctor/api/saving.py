"""Bundles from captures."""

import contextlib
import importlib
import os
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from hangdoctor.api.diagnosis import Diagnosis
from hangdoctor.bundle import archive, atomic_write, trimming
from hangdoctor.errors import HangdoctorError, OutputError
from hangdoctor.knowledge.line_search import needed_words
from hangdoctor.knowledge.rules import load_rules
from hangdoctor.model import Capture, Frame, Verdict
from hangdoctor.phrases import listed
from hangdoctor.postable import postable, walking
from hangdoctor.postable.contents import contents
from hangdoctor.postable.known_lines import telling_patterns
from hangdoctor.redact import Privacy, redacted
from hangdoctor.report.render import markdown, page, screen, shared_lines, stacks
from hangdoctor.report.wording.sentences import templates

__all__ = ["Privacy", "diagnose_and_save", "diagnose_redacted", "prepare", "save", "to_pass_on"]

_MOST_STACK_GROUPS = 5000
_DECISIVE_KEYS = ("state", "proven", "certificate", "waits_in", "cause", "confidence", "culprit", "fingerprint")


class Packed(NamedTuple):
    diagnosis: Diagnosis
    data: bytes


class Saved(NamedTuple):
    bundled: Diagnosis
    """The diagnosis of the bundle's own capture, from which all that is passed on comes."""
    owners: Diagnosis
    """The diagnosis of all that was read, less its secrets, for the owner's terminal."""


def prepare() -> None:
    """Do the part of a verdict and its bundle that needs no capture, so that it can be done while a job is read."""
    importlib.import_module("hangdoctor.redact.secrets")
    templates()
    walking.prepare(Capture)
    rules = load_rules(())
    for text in telling_patterns(rules):
        needed_words(text)
    for row in (*rules.wait, *rules.role):
        # Every frame of a job is tried on these rows, so this compiles only what the analysis would.
        row.matches(Frame("", ""))


def _default_name(capture: Capture) -> str:
    pid = next((f"-{host.targets[0]}" for host in capture.snapshots if host.targets), "")
    return f"hangdoctor-{time.strftime('%Y%m%d-%H%M%S')}{pid}.zip"


def _redacted(capture: Capture, privacy: Privacy) -> Capture:
    patterns = " ".join(row.pattern for row in load_rules(capture.rules).log) if privacy.anonymize else ""
    return redacted(capture, privacy._replace(wording=frozenset(re.findall(r"[A-Za-z]{3,}", patterns))))


def _pack(passed_on: Diagnosis, is_full: bool) -> Packed:
    for fitted in trimming.smaller(passed_on.capture):
        diagnosis = passed_on if fitted is passed_on.capture else Diagnosis(fitted)
        verdict, groups = diagnosis.verdict, diagnosis.stack_groups
        reports = {
            "report.md": markdown.markdown(verdict, fitted, groups, is_full),
            "report.html": page.page(verdict, fitted, groups, is_full),
            "verdict.json": shared_lines.as_json(verdict, indent=1),
            "stacks.txt": screen.plain(stacks.stack_lines(groups[:_MOST_STACK_GROUPS])),
            "contents.txt": contents(fitted, is_full),
        }
        if len(data := archive.pack(fitted, reports)) <= trimming.MOST_BUNDLE_BYTES:
            break
    return Packed(diagnosis, data)


def to_pass_on(owners: Diagnosis, privacy: Privacy) -> Diagnosis:
    """Return the diagnosis of what may leave the machine: the job's structure, or with `full` all that was read."""
    return owners if privacy.full else Diagnosis(postable(owners.capture, owners.verdict))


def save(
    capture: Capture,
    path: str | os.PathLike[str] = ".",
    *,
    anonymize: bool = False,
    logs: bool = True,
    source: bool = True,
    full: bool = False,
) -> Path:
    """Write a bundle at `path`, or under a dated name if that is a folder. No file is ever replaced.

    The bundle holds the job's structure. With `full` it holds the job's contents too, and is not for posting.
    """
    privacy = Privacy(anonymize, logs, source, full=full)
    data = _pack(to_pass_on(diagnose_redacted(capture, privacy), privacy), full).data
    return Path(atomic_write.write(data, os.fspath(path), _default_name(capture)))


def _place_somewhere(data: bytes, target: str, name: str, warn: Callable[[str], None]) -> str | None:
    try:
        return atomic_write.write(data, target, name)
    except OutputError as error:
        warn(f"{error.problem} Trying the temporary folder.")
    try:
        return atomic_write.write(data, tempfile.gettempdir(), name)
    except (OutputError, OSError) as error:
        warn(f"No bundle was written. {error}")
    return None


def diagnose_redacted(capture: Capture, privacy: Privacy) -> Diagnosis:
    """Return the diagnosis for the owner's terminal. It has no secrets, but it has the job's contents."""
    return Diagnosis(_redacted(capture, privacy))


def _save_unanalysed(capture: Capture, privacy: Privacy, target: str, warn: Callable[[str], None]) -> str:
    """Return where a capture whose analysis has failed was saved, and whether that file may be posted."""
    advice = "It holds the job's data, so do not post it."
    if not privacy.full:
        with contextlib.suppress(Exception):
            capture = postable(capture, Verdict(state="unknown", summary=""))
            advice = "Please attach it to a bug report."
    path = _place_somewhere(archive.pack(capture, {}), target, _default_name(capture), warn)
    return f"What was read is saved in {path}. {advice}"


def diagnose_and_save(
    original: Capture,
    privacy: Privacy,
    target: str,
    warn: Callable[[str], None],
    complete: Callable[[Capture, Diagnosis], Capture] = lambda capture, diagnosis: capture,
) -> Saved:
    """Return both diagnoses of a capture, once it is saved. A hang may never come again, so any folder will do.

    `complete` may add to the capture what its first diagnosis calls for.
    """
    capture = _redacted(original, privacy)
    try:
        owners = Diagnosis(capture)
        if (completed := complete(original, owners)) is not original:
            owners = diagnose_redacted(completed, privacy)
        passed_on = to_pass_on(owners, privacy)
        packed = _pack(passed_on, privacy.full)
    except Exception as error:
        remedy = _save_unanalysed(capture, privacy, target, warn)
        raise HangdoctorError(f"The analysis failed: {error!r}.", remedy) from error
    if keys := [key for key in _DECISIVE_KEYS if getattr(owners.verdict, key) != getattr(passed_on.verdict, key)]:
        warn(f"The bundle's verdict differs in {listed(keys)}, because it lacks data that only --full saves.")
    path = _place_somewhere(packed.data, target, _default_name(capture), warn)
    for diagnosis in (owners, packed.diagnosis):
        diagnosis.verdict = replace(diagnosis.verdict, bundle=path)
    return Saved(packed.diagnosis, owners)
