"""The sentences that every form of the report shares."""

import json
import re
from collections import Counter

import msgspec

from hangdoctor.model import Capture, Gap, Link, OtherHang, PendingCollective, RankCall, Verdict
from hangdoctor.phrases import counted, duration, listed, numbered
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
    "counters": "the group's counters",
    "ras": "NCCL RAS",
}
NOT_FOR_POSTING = "NOT FOR POSTING: this was made with --full, and may hold the job's data and its users' text."


def visible(text: str) -> str:
    """Control characters could move the cursor, set the title or reorder the line."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text.replace("\t", " "))


def as_json(value: msgspec.Struct, indent: int | None = None) -> str:
    return json.dumps(msgspec.to_builtins(value), indent=indent)


def runs_as_json(first: Verdict, others: list[Verdict]) -> str:
    """Return one object: the first run's verdict, with those of any other runs in it."""
    if not others:
        return as_json(first)
    hangs = (msgspec.convert(other, OtherHang, from_attributes=True) for other in others if other.state == "hung")
    verdict = msgspec.structs.replace(first, other_hangs=(*first.other_hangs, *hangs))
    return json.dumps(msgspec.to_builtins(verdict) | {"other_runs": msgspec.to_builtins(others)})


def headline(verdict: Verdict) -> str:
    if verdict.ended and verdict.state == "unknown":
        return "ENDED"
    if verdict.state == "unknown" and verdict.cause != "unknown":
        return "NOT A FAULT" if verdict.cause == "gpu_context" else "UNKNOWN, but if it is hung"
    if verdict.state != "hung":
        return verdict.state.upper()
    return _headline_of_a_hang(verdict)


def _headline_of_a_hang(verdict: Verdict | OtherHang) -> str:
    stalled_s = verdict.stalled_s or 0
    if verdict.proven:
        return "DEADLOCKED" if verdict.cause == "lock_cycle" else "HUNG for good"
    return f"HUNG, no progress for at least {duration(stalled_s)}" if stalled_s else "STALLED"


def cause(verdict: Verdict | OtherHang) -> str:
    return f"{verdict.cause}, {'proven' if verdict.proven else f'with {verdict.confidence} confidence'}"


def _other_hang(hang: OtherHang) -> str:
    culprit = hang.culprit
    where = (culprit.host, f"pid {culprit.pid}" if culprit.pid else None, short_place(culprit))
    return (
        f"{', '.join(filter(None, where)) or 'elsewhere'}: {_headline_of_a_hang(hang)}: {hang.summary} ({cause(hang)})"
    )


def _other_hangs(verdict: Verdict) -> list[str]:
    lines = list(map(_other_hang, verdict.other_hangs[:_MOST_OTHER_HANGS]))
    if (more := len(verdict.other_hangs) - len(lines)) > 0:
        lines.append(f"{more} more, which --json lists")
    return lines


def notes(verdict: Verdict) -> list[tuple[str, str]]:
    evidence = sorted(verdict.evidence, key=lambda each: _EVIDENCE_ORDER.index(each.kind))
    return [
        *((each.kind, each.text) for each in evidence),
        *((each.kind, each.text) for each in verdict.advice),
        *(("also hung", text) for text in _other_hangs(verdict)),
    ]


def relation(above: Link, link: Link) -> str:
    is_plural = above.who.startswith("ranks") or above.who.endswith(" processes")
    text = link.relation or ""
    return (text.replace("waits for", "wait for") if is_plural else text) + ("" if link.observed else " (inferred)")


def collective_heading(found: PendingCollective) -> str:
    text = collective_name(found.group, found.sequence, found.read_from)
    if found.pending_s is None:
        return f"{text}, read from {_READ_FROM[found.read_from]}"
    text += f", pending for {duration(max(found.pending_s, 0))}"
    if found.timeout_in_s is None:
        return text
    if found.timeout_in_s <= 0:
        return f"{text}; its timeout has passed"
    ending = "it times out" if found.backend == "gloo" else "torch ends the job"
    return f"{text}; {ending} in {duration(found.timeout_in_s)}"


def _call_row(call: RankCall, found: PendingCollective) -> tuple[str, ...]:
    remarks = {
        "finished": call.operation and call.state == "finished",
        call.guard or "": call.guard,
        "(line inferred)": not call.observed,
        "(no Python frames, as under backward)": call.state == "pending"
        and not call.file
        and found.read_from == "memory",
    }
    cells = call.operation or call.state.replace("_", " "), call.tensors or "", short_place(call), call.source or ""
    return numbered("rank", call.ranks), *cells, "; ".join(text for text, applies in remarks.items() if applies)


def call_rows(found: PendingCollective) -> list[tuple[str, ...]]:
    """Who, the operation, its tensors, its place, its line, and remarks."""
    calls = [each for each in found.calls if each.operation]
    rows = [_call_row(each, found) for each in calls[:_MOST_CALLS]]
    if len(calls) > _MOST_CALLS:
        rest = calls[_MOST_CALLS - 1 :]
        rows[-1] = counted(sum(len(each.ranks) for each in rest), "rank"), f"{len(rest)} other calls", "", "", "", ""
    return rows + [_call_row(each, found) for each in found.calls if not each.operation]


def identity(link: Link) -> str:
    """What the row's name leaves out."""
    pid = (
        f"pid {link.pid}"
        if link.pid and f"pid {link.pid}" not in link.who and not link.who.startswith("thread")
        else None
    )
    return " ".join(filter(None, (link.host, link.step or pid)))


def gap_lines(gaps: tuple[Gap, ...]) -> list[str]:
    """Like gaps are folded, and each remedy is said once."""
    alike: dict[tuple[str, str], list[Gap]] = {}
    for gap in sorted(gaps, key=lambda each: each.kind == "unsupported"):
        alike.setdefault((gap.what, gap.why), []).append(gap)
    lines, said = [], set()
    for (what, why), group in alike.items():
        who = listed(f"pid {gap.pid}" for gap in group if gap.pid)
        remedy = group[0].remedy if group[0].remedy not in said else None
        said.add(remedy)
        lines.append(f"{what}{f' of {who}' if who else ''}: {why}" + (f"; {remedy}" if remedy else ""))
    return lines


def coverage(capture: Capture) -> str:
    job = [
        (each.host, process) for each in capture.snapshots if each.live for process in each.processes if process.in_job
    ]
    unread = {(gap.host, gap.pid) for each in capture.snapshots for gap in each.gaps if gap.kind != "unsupported"}
    hosts = (
        f" on {counted(len(capture.snapshots), 'host')}" if len(capture.snapshots) > 1 and not capture.inputs else ""
    )
    parts = (
        [f"Read {sum((host, each.pid) not in unread for host, each in job)} of {counted(len(job), 'process')}{hosts}."]
        if job
        else []
    )
    forms = Counter(form for each in capture.inputs for form in each.read)
    if read := [each for each in capture.inputs if each.read]:
        parts.append(f"Read {listed((each.name for each in read), 3)} as {', '.join(forms)}.")
    if skipped := [each for each in capture.inputs if each.skipped]:
        parts.append(f"Skipped {listed((f'{each.name} ({each.skipped})' for each in skipped), 3)}.")
    if trimmed := [
        f"{count} {kind.partition(',')[0]}" for kind, count in capture.removed.items() if kind.endswith("for size")
    ]:
        parts.append(f"Trimmed {', '.join(trimmed)} to fit 25 MB.")
    return " ".join(parts)
