"""Dumps of torch's Flight Recorder (schema 2.x), as JSON or as a pickle."""

import io
import pickle
import pickletools
import re
from typing import Any

import msgspec

from hangdoctor.model import Collective, FlightRecord

_KEPT_PER_GROUP = 64
_RANK_IN_NAME = re.compile(r"(\d{1,7})(?:\.\w{1,8})?$")


class _Frame(msgspec.Struct):
    name: str = ""
    filename: str = ""
    line: int = 0


class _Entry(msgspec.Struct):
    profiling_name: str
    process_group: tuple[str, ...] | str = ()
    pg_id: int = 0
    collective_seq_id: int = 0
    p2p_seq_id: int = 0
    is_p2p: bool = False
    input_sizes: list[list[int]] = []
    input_dtypes: list[str] = []
    state: str = ""
    retired: bool = False
    frames: list[_Frame] = []


class _Group(msgspec.Struct):
    ranks: str | list[int] = ""


class _Dump(msgspec.Struct):
    version: str
    pg_config: dict[str, _Group]
    entries: list[_Entry] = []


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


def parse_flight_record(name: str, data: bytes) -> FlightRecord | None:
    """None for anything else. The rank is only in the file's name."""
    try:
        dump = msgspec.convert(_unpickle(data) if is_pickle(data) else msgspec.json.decode(data), _Dump, strict=False)
    except Exception:  # a damaged pickle can raise nearly anything
        return None
    by_group: dict[str, list[Collective]] = {}
    for entry in dump.entries:
        group = entry.process_group if isinstance(entry.process_group, str) else "".join(entry.process_group[:1])
        # gloo's state stays "scheduled" for ever (torch 2.13), so there only `retired` tells.
        finished = entry.state == "completed" or (entry.retired and entry.profiling_name.startswith("gloo"))
        by_group.setdefault(group or str(entry.pg_id), []).append(
            Collective(
                group or str(entry.pg_id),
                entry.p2p_seq_id if entry.is_p2p else entry.collective_seq_id,
                entry.profiling_name.rpartition(":")[2],
                str(entry.input_sizes[:4])[1:-1],
                ", ".join(entry.input_dtypes[:4]),
                finished,
                entry.is_p2p,
                () if finished else tuple((each.name, each.filename, each.line) for each in entry.frames[:40]),
            )
        )
    rank = _RANK_IN_NAME.search(name)
    groups = {
        key: tuple(map(int, re.findall(r"\d{1,7}", str(group.ranks)))) for key, group in dump.pg_config.items() if key
    }
    return FlightRecord(
        name,
        int(rank[1]) if rank else None,
        groups,
        tuple(e for each in by_group.values() for e in _worth_keeping(each)),
    )


def _worth_keeping(entries: list[Collective]) -> list[Collective]:
    """Those around the first that did not finish."""
    pending = next((at for at, entry in enumerate(entries) if not entry.finished), len(entries))
    start = max(0, pending - _KEPT_PER_GROUP // 2)
    return entries[start : start + _KEPT_PER_GROUP]
