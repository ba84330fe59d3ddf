"""The sentences that every form of the report shares."""

import json
import re

import msgspec

from hangdoctor.model import Capture, Gap, Link, OtherHang, PendingCollective, RankCall, Verdict
from hangdoctor.phrases import counted, duration, grouped, joined, listed, numbered
from hangdoctor.report.render.variables import variable_notes
from hangdoctor.report.wording.calls import collective_name
from hangdoctor.report.wording.places import short_place

_UNPRINTABLE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MOST_CALLS = 5
_MOST_OTHER_HANGS = 8
_EVIDENCE_ORDER = ("seen", "inferred", "note")
_READ_FROM = {
    "memory": "the ranks' records",
    "dump": "the Flight Recorder's dumps",
    "log": "the log of torch's watchdog",
    "fr_trace": "fr_trace's printout",
    "nccl_log": "NCCL's log",
    "counters": "the group's counters",
    "ras": "NCCL RAS",
    "communicators": "NCCL's own counts",
}
NOT_FOR_POSTING = "NOT FOR POSTING: this was made with --full, and may hold the job's data and its users' text."


def visible(text: str) -> str:
    """Return the text with its control characters escaped: they could move the cursor or reorder the line."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text.replace("\t", " "))


def as_json(value: msgspec.Struct, indent: int | None = None) -> str:
    return json.dumps(msgspec.to_builtins(value), indent=indent)


def runs_as_json(first: Verdict, others: list[Verdict]) -> str:
    """Return one object: the first run's verdict, with those of any other runs in it."""
    if not others:
        return as_json(first)
    hangs = (msgspec.convert(run, OtherHang, from_attributes=True) for run in others if run.state == "hung")
    verdict = msgspec.structs.replace(first, other_hangs=(*first.other_hangs, *hangs))
    return json.dumps(msgspec.to_builtins(verdict) | {"other_runs": msgspec.to_builtins(others)})


def headline(verdict: Verdict) -> str:
    if verdict.ended and verdict.state == "unknown":
        return "ENDED"
    if verdict.state == "unknown" and verdict.cause != "unknown":
        return "NOT A FAULT" if verdict.cause == "gpu_context" else "UNKNOWN, may be hung"
    if verdict.from_text:
        # Text cannot show that the job still waits.
        length = f", after at least {duration(verdict.stalled_s)}" if verdict.stalled_s else ""
        return f"STALLED where the text ends{length}"
    return _headline_of_a_hang(verdict) if verdict.state == "hung" else verdict.state.upper()


def _headline_of_a_hang(verdict: Verdict | OtherHang) -> str:
    if verdict.proven:
        return "DEADLOCKED" if verdict.cause == "lock_cycle" else "HUNG permanently"
    return f"HUNG, no progress for at least {duration(verdict.stalled_s)}" if verdict.stalled_s else "STALLED"


def has_a_cause_to_show(verdict: Verdict) -> bool:
    """Return whether to print the cause. The causes are those of waits, and a slow job may have none of them."""
    is_only_slow = (verdict.state, verdict.cause) == ("slow", "unknown")
    return bool(verdict.cause) and verdict.state != "idle" and not is_only_slow


def cause(verdict: Verdict | OtherHang) -> str:
    return f"{verdict.cause}, {'proven' if verdict.proven else f'with {verdict.confidence} confidence'}"


def _other_hang(hang: OtherHang) -> str:
    culprit = hang.culprit
    where = joined(", ", culprit.host, f"pid {culprit.pid}" if culprit.pid else None, short_place(culprit))
    return f"{where or 'elsewhere'}: {_headline_of_a_hang(hang)}: {hang.summary} ({cause(hang)})"


def with_rest_counted(lines: list[str], most: int) -> list[str]:
    return [*lines[:most], f"{len(lines) - most} more, which --json lists"] if len(lines) > most else lines


def notes(verdict: Verdict, gaps: list[str]) -> list[tuple[str, str]]:
    """Return the label and text of the evidence, the advice, the other hangs and those lines of gaps."""
    evidence = sorted(verdict.evidence, key=lambda note: _EVIDENCE_ORDER.index(note.kind))
    other_hangs = with_rest_counted(list(map(_other_hang, verdict.other_hangs)), _MOST_OTHER_HANGS)
    return [
        *variable_notes(verdict),
        *((note.kind.capitalize(), note.text) for note in evidence),
        *((advice.kind.capitalize(), advice.text) for advice in verdict.advice),
        *(("Also hung", text) for text in other_hangs),
        *(("Not read", text) for text in gaps),
    ]


def relation(above: Link, link: Link) -> str:
    text = link.relation or ""
    if len(set(above.ranks)) > 1 or above.who.endswith(" processes"):
        text = text.replace("waits for", "wait for")
    return text if link.observed else f"{text} (inferred)"


def collective_heading(collective: PendingCollective) -> str:
    text = collective_name(collective.group, collective.sequence, collective.read_from)
    if collective.pending_s is None:
        return f"{text}, read from {_READ_FROM[collective.read_from]}"
    text += f", pending for {duration(max(collective.pending_s, 0))}"
    if collective.timeout_in_s is None:
        return text
    if collective.timeout_in_s <= 0:
        return f"{text}; its timeout has passed"
    ending = "it times out" if collective.backend == "gloo" else "torch ends the job"
    return f"{text}; {ending} in {duration(collective.timeout_in_s)}"


def _call_row(call: RankCall, collective: PendingCollective) -> tuple[str, ...]:
    has_no_frames = call.state == "pending" and not call.file and collective.read_from == "memory"
    remarks = (
        "finished" if call.operation and call.state == "finished" else None,
        call.guard,
        None if call.observed else "(line inferred)",
        "(no Python frames, as under backward)" if has_no_frames else None,
    )
    cells = call.operation or call.state.replace("_", " "), call.tensors or "", short_place(call), call.source or ""
    return numbered("rank", call.ranks), *cells, joined("; ", *remarks)


def call_rows(collective: PendingCollective) -> list[tuple[str, ...]]:
    """Return a row for each call: the ranks, the operation, its tensors, its place, its line, and remarks."""
    calls = [call for call in collective.calls if call.operation]
    rows = [_call_row(call, collective) for call in calls[:_MOST_CALLS]]
    if len(calls) > _MOST_CALLS:
        rest = calls[_MOST_CALLS - 1 :]
        rows[-1] = counted(sum(len(call.ranks) for call in rest), "rank"), f"{len(rest)} other calls", "", "", "", ""
    return rows + [_call_row(call, collective) for call in collective.calls if not call.operation]


def identity(link: Link) -> str:
    """Return a row's host, and its step or else its PID, if the row's name leaves that out."""
    pid = f"pid {link.pid}"
    needs_pid = link.pid and pid not in link.who and not link.who.startswith("thread")
    return joined(" ", link.host, link.step or (pid if needs_pid else None))


def gap_lines(gaps: tuple[Gap, ...]) -> list[str]:
    """Return a line for each kind of gap. Each remedy is said once."""
    alike = grouped(((gap.what, gap.why), gap) for gap in sorted(gaps, key=lambda gap: gap.kind == "unsupported"))
    lines, said = [], set()
    for (what, why), group in alike.items():
        who = listed(f"pid {gap.pid}" for gap in group if gap.pid)
        remedy = group[0].remedy if group[0].remedy not in said else None
        said.add(remedy)
        lines.append(joined("; ", f"{what}{f' of {who}' if who else ''}: {why}", remedy))
    return lines


def _processes_read(capture: Capture) -> str | None:
    snapshots = capture.snapshots
    live = (snapshot for snapshot in snapshots if snapshot.live)
    members = [(snapshot.host, process.pid) for snapshot in live for process in snapshot.processes if process.in_job]
    if not members:
        return None
    unread = {(gap.host, gap.pid) for snapshot in snapshots for gap in snapshot.gaps if gap.kind != "unsupported"}
    hosts = f" on {counted(len(snapshots), 'host')}" if len(snapshots) > 1 and not capture.inputs else ""
    return f"Read {sum(member not in unread for member in members)} of {counted(len(members), 'process')}{hosts}."


def coverage(capture: Capture) -> str:
    """Return the report's last line: what was read, skipped and trimmed."""
    sentences = [_processes_read(capture)]
    if read := [file.name for file in capture.inputs if file.read]:
        forms = dict.fromkeys(form for file in capture.inputs for form in file.read)
        sentences.append(f"Read {listed(read, 3)} as {', '.join(forms)}.")
    if skipped := [f"{file.name} ({file.skipped})" for file in capture.inputs if file.skipped]:
        sentences.append(f"Skipped {listed(skipped, 3)}.")
    removed = capture.removed.items()
    if trimmed := [f"{count} {kind.partition(',')[0]}" for kind, count in removed if kind.endswith("for size")]:
        sentences.append(f"Trimmed {', '.join(trimmed)} to fit 25 MB.")
    return joined(" ", *sentences)
