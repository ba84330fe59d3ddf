"""Dumps of torch's Flight Recorder (schema 2.x), as JSON or as a pickle."""

import io
import pickle
import pickletools
import re
from typing import Any, NamedTuple

import msgspec

from hangdoctor.formats.collectives.flight_entries import (
    Entry,
    Outline,
    calls_of,
    collectives,
    group_name,
    worth_keeping,
)
from hangdoctor.model import FlightRecord, ProcessGroup, Runs, as_runs

_RANK_IN_NAME = re.compile(r"(\d{1,7})(?:\.\w{1,8})?$")
# gloo's. NCCL's is ten minutes (torch 2.13).
_LONGEST_DEFAULT_TIMEOUT_MS = 30 * 60 * 1000
_GroupKey = tuple[str, str, Runs | None]
"""A group's backend, name and members."""


class GroupTimes(NamedTuple):
    """When a rank made its newest collective in a group, and the newest that has finished."""

    newest_s: float
    newest_sequence: int
    finished_s: float
    finished_sequence: int
    timeout_s: float


class DatedDump(NamedTuple):
    record: FlightRecord
    times: dict[_GroupKey, GroupTimes]


class _Group(msgspec.Struct):
    desc: str = ""
    ranks: str | list[int] = ""


class _Status(msgspec.Struct):
    last_enqueued_collective: int | None = None
    last_completed_collective: int | None = None


class _Dump(msgspec.Struct):
    version: str
    pg_config: dict[str, _Group]
    pg_status: dict[str, _Status] = {}
    entries: list[Entry] = []


class _PlainUnpickler(pickle.Unpickler):
    """A dump holds only lists, dicts, strings and numbers. Anything that names a class could run code."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it names {module}.{name}")


def is_pickle(data: bytes) -> bool:
    return data[:1] == b"\x80" and data[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05")


def _unpickle(data: bytes) -> object:
    # A few bytes can ask the unpickler for a memo of gigabytes.
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name.endswith("PUT") and isinstance(argument, int) and argument > len(data):
            raise pickle.UnpicklingError("its memo is larger than the file")
    return _PlainUnpickler(io.BytesIO(data)).load()


def _process_groups(dump: _Dump) -> tuple[ProcessGroup, ...]:
    """Return the groups. A status is listed under the group's id, which only an entry pairs with the group's name."""
    examples = {entry.group: entry for entry in dump.entries}
    configs = {group_name(name): config for name, config in dump.pg_config.items()}
    groups = []
    for name in sorted((configs.keys() | examples.keys()) - {""}):
        config, entry = configs.get(name, _Group()), examples.get(name)
        status = dump.pg_status.get(str(entry.pg_id), _Status()) if entry else _Status()
        groups.append(
            ProcessGroup(
                name,
                entry.backend if entry else "",
                config.desc or (entry.description if entry else ""),
                as_runs(map(int, re.findall(r"\d{1,7}", str(config.ranks)))) or None,
                status.last_enqueued_collective,
                status.last_completed_collective,
            )
        )
    return tuple(groups)


def _calls(entries: list[Entry]) -> list[tuple[list[Entry], bool]]:
    if entries and entries[0].closes_batch and entries[0].record_id:
        entries = entries[1:]  # the ring has overwritten this batch's members, so it would pass for a collective
    outlines = [
        Outline((entry.backend, entry.group), (entry.collective_seq_id, entry.p2p_seq_id), entry.is_p2p, entry.finished)
        for entry in entries
    ]
    calls = calls_of(outlines)
    # A dump of active entries leaves out a batch's own entry once that has completed, but not its members.
    for *members, last in calls[:-1]:
        if members and not entries[last].closes_batch:
            outlines[last].finished = True
    return [
        ([entries[index] for index in call], outlines[call[-1]].finished) for call in worth_keeping(outlines, calls)
    ]


def _decoded(data: bytes) -> _Dump | None:
    try:
        return msgspec.convert(_unpickle(data) if is_pickle(data) else msgspec.json.decode(data), _Dump, strict=False)
    except Exception:  # a damaged pickle can raise nearly anything
        return None


def _record(name: str, dump: _Dump, now_ns: int | None) -> FlightRecord:
    rank = _RANK_IN_NAME.search(name)
    return FlightRecord(
        name,
        int(rank[1]) if rank else None,
        entries=collectives(_calls(dump.entries), now_ns),
        process_groups=_process_groups(dump),
    )


def _group_times(newest: Entry, finished: Entry | None) -> GroupTimes:
    return GroupTimes(
        _seconds(newest.time_created_ns),
        newest.sequence,
        _seconds(finished.time_created_ns) if finished else 0,
        finished.sequence if finished else -1,
        _seconds((newest.timeout_ms or _LONGEST_DEFAULT_TIMEOUT_MS) * 10**6),
    )


def _seconds(nanoseconds: int | None) -> float:
    return min(max(nanoseconds or 0, 0), 1 << 63) / 1e9


def _times(dump: _Dump, record: FlightRecord) -> dict[_GroupKey, GroupTimes]:
    dated = [entry for entry in dump.entries if entry.time_created_ns and not entry.is_p2p and not entry.closes_batch]
    newest = {(entry.backend, entry.group): entry for entry in dated}
    finished = {(entry.backend, entry.group): entry for entry in dated if entry.finished}
    members = {group.name: group.members for group in record.process_groups}
    return {
        (entry.backend, entry.group, members.get(entry.group)): _group_times(entry, finished.get(key))
        for key, entry in newest.items()
    }


def parse_flight_record(name: str, data: bytes, now_ns: int | None = None) -> FlightRecord | None:
    """Return the record in a dump, or None for any other data. The rank is only in the file's name."""
    return _record(name, dump, now_ns) if (dump := _decoded(data)) else None


def parse_dated_dump(name: str, data: bytes) -> DatedDump | None:
    """Return the record in a dump with the times of its last collectives, or None for any other data."""
    if not (dump := _decoded(data)):
        return None
    record = _record(name, dump, None)
    return DatedDump(record, _times(dump, record))
