"""Decodes a capture so that its equal parts are decoded once, and are one object.

A thread that waits has the same variables in every sample, the ranks of a group have finished the same calls, and most
hosts have the same stacks. On thousands of ranks those are over half of the capture.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec import Raw
from msgspec.structs import astuple, replace

from hangdoctor.bundle import limits
from hangdoctor.model import Capture, Collective, FlightRecord, Process, Snapshot, Stack, Thread, ThreadSample, Value
from hangdoctor.model.record import Record

_Kind = TypeVar("_Kind", bound=Record)

# Enough for the calls of many hosts. The rest are one rank's own, and remembering them would only take memory.
_MOST_REMEMBERED = 8192


def _stored_form(kind: type[Record], is_strict: bool = False, **changed: tuple[Any, Any]) -> Any:
    """Return a record with the fields of `kind`, of which some have another type and default."""
    fields = [(name, annotation, default) for name, (annotation, default) in changed.items()]
    return msgspec.defstruct(kind.__name__, fields, bases=(kind,), frozen=True, forbid_unknown_fields=is_strict)


_Sample = _stored_form(ThreadSample, values=(Raw, Raw(b"[]")))
_Thread = _stored_form(Thread, samples=(tuple[_Sample, ...], msgspec.NODEFAULT))  # type: ignore[valid-type]
_Process = _stored_form(Process, threads=(tuple[_Thread, ...], ()))  # type: ignore[valid-type]
_FlightRecord = _stored_form(FlightRecord, is_strict=True, entries=(tuple[Raw, ...], ()))
_Snapshot = _stored_form(
    Snapshot,
    processes=(tuple[_Process, ...], ()),  # type: ignore[valid-type]
    stacks=(tuple[Raw, ...], ()),
    flight_records=(tuple[_FlightRecord, ...], ()),  # type: ignore[valid-type]
)
_Capture = _stored_form(Capture, snapshots=(tuple[Raw, ...], ()))


def _finished(kind: type[_Kind], stored: Record, **decoded: object) -> _Kind:
    """Return a stored form as the record that it stands for."""
    return kind(*astuple(replace(stored, **decoded)))


def _remembering(kind: Any) -> Callable[[bytes], Any]:
    return functools.lru_cache(_MOST_REMEMBERED)(msgspec.json.Decoder(kind).decode)


class _HostDecoder:
    def __init__(self) -> None:
        self._stored_host = msgspec.json.Decoder(_Snapshot).decode
        self._values = _remembering(tuple[Value, ...])
        self._call = _remembering(Collective)
        self._stack = _remembering(Stack)

    def _thread(self, stored: Any) -> Thread:
        samples = [
            ThreadSample(*astuple(replace(sample, values=self._values(bytes(sample.values)))))
            for sample in stored.samples
        ]
        return _finished(Thread, stored, samples=tuple(samples))

    def _process(self, stored: Any) -> Process:
        return _finished(Process, stored, threads=tuple(map(self._thread, stored.threads)))

    def _flight_record(self, stored: Any) -> FlightRecord:
        return _finished(FlightRecord, stored, entries=tuple(map(self._call, map(bytes, stored.entries))))

    def decode(self, data: Raw) -> Snapshot:
        stored = self._stored_host(data)
        return _finished(
            Snapshot,
            stored,
            processes=tuple(map(self._process, stored.processes)),
            stacks=tuple(map(self._stack, map(bytes, stored.stacks))),
            flight_records=tuple(map(self._flight_record, stored.flight_records)),
        )


def decode(name: str, data: bytes) -> Capture | None:
    """Return the same capture as msgspec's plain decoding does, or None if a host is damaged or of another release.

    The plain decoding can then say where the damage is, which an error in one part cannot.
    """
    stored = msgspec.json.decode(data, type=_Capture)
    limits.check_hosts(name, len(stored.snapshots))
    try:
        return _finished(Capture, stored, snapshots=tuple(map(_HostDecoder().decode, stored.snapshots)))
    except msgspec.ValidationError:
        return None
