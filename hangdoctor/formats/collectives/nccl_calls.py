"""The calls and communicators in NCCL's own log, with NCCL_DEBUG=INFO and NCCL_DEBUG_SUBSYS=INIT,COLL (2.4 to 2.30)."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

INFO = " NCCL INFO "
# Ranks that share a file may write into the middle of each other's lines, so a line can hold several messages.
_WRITER = re.compile(r"(?<![\w.-])([\w.-]{1,120}):(\d{1,7}):\d{1,7} \[(-?\d{1,3})\] NCCL INFO ")
_CALL = re.compile(
    r"(?P<operation>\w{1,20}): opCount (?P<launches>[0-9a-f]{1,15}) sendbuff \S+ recvbuff \S+ (?:acc \S+ )?"
    r"count (?P<count>\d{1,17}) datatype (?P<datatype>\d\d?) op \d{1,10} root (?P<root>\d{1,7}) "
    r"comm (?P<pointer>0x[0-9a-f]+) \[nranks=(?P<size>\d{1,7})\]"
)
_EVENT = re.compile(
    r"(?:\[Rank \d+\] )?(?:\w+ )?comm (?P<pointer>0x[0-9a-f]+) rank (?P<rank>\d{1,7}) nranks (?P<size>\d{1,7}) "
    r"(?P<details>[\w -]{0,200}?)- (?P<event>Init START|Init COMPLETE|Destroy COMPLETE)"
)
_ID = re.compile(r"commId 0x([0-9a-f]{1,16})")
_SPLIT = re.compile(r"parent (0x[0-9a-f]+) (?:\w+Count \d+ )?color (-?\d{1,10})")
_DEVICE = re.compile(r"cudaDev (\d{1,3})")
# What people and log viewers put in place of lines: "...", "[snip]", "... (412 lines omitted) ...".
_OMISSION = re.compile(
    r"(?i)\W*(?:\.\.\.|\u2026|snip)\W*|\W*(?:\w+ ){0,4}(?:omitted|truncated|skipped)(?: \w+){0,3}\W*"
)
_LONGEST_OMISSION = 80
# ncclDataType_t (2.30): its name as torch writes it, and its bytes.
_DATATYPES = dict(
    enumerate(
        (
            ("Char", 1), ("Byte", 1), ("Int", 4), ("UInt32", 4), ("Long", 8), ("UInt64", 8), ("Half", 2), ("Float", 4),
            ("Double", 8), ("BFloat16", 2), ("Float8_e4m3fn", 1), ("Float8_e5m2", 1),
        )
    )
)  # fmt: skip


class Call(NamedTuple):
    operation: str
    elements: int
    datatype: int
    root: int
    """For a send or a receive, the peer."""
    launches: int
    """NCCL's opCount. It rises with each launch that needs a proxy thread, so on one host it often stays at 0."""
    order: int
    """Its place among the calls of its log."""
    omissions: int = 0
    """How many marks such as `...` are above it in its log."""

    @property
    def dtype(self) -> str:
        return _DATATYPES.get(self.datatype, ("", 1))[0]


def signature(call: Call) -> tuple[str, int, int]:
    """Return what must be the same on every rank: the operation, its bytes and its root."""
    return call.operation, call.elements * _DATATYPES.get(call.datatype, ("", 1))[1], call.root


@dataclass(eq=False)
class Communicator:
    """One rank's end of a communicator."""

    host: str
    pid: int
    device: int
    size: int
    rank: int | None = None
    """None if the log lacks the communicator's start."""
    name: str | None = None
    """The same on every rank. NCCL logs none before 2.18."""
    calls: list[Call] = field(default_factory=list)
    splits: int = 0
    is_destroyed: bool = False


class _Reader:
    def __init__(self) -> None:
        self.communicators: list[Communicator] = []
        self._living: dict[tuple[str, int, str], Communicator] = {}
        self.omissions = self._calls = 0

    def _add(self, pointer: str, communicator: Communicator) -> Communicator:
        self._living[communicator.host, communicator.pid, pointer] = communicator
        self.communicators.append(communicator)
        return communicator

    def _name(self, host: str, pid: int, details: str) -> str | None:
        """Return a new communicator's name. That of a split is its parent's, its number and its colour."""
        if not (split := _SPLIT.search(details)):
            named = _ID.search(details)
            return named[1] if named else None
        parent = self._living.get((host, pid, split[1]))
        if parent is None or parent.name is None:
            return None
        parent.splits += 1
        return f"{parent.name}.{parent.splits}.{split[2]}"

    def _take_event(self, host: str, pid: int, device: int, event: re.Match[str]) -> None:
        known = self._living.get((host, pid, event["pointer"]))
        if event["event"] == "Destroy COMPLETE":
            if known:
                known.is_destroyed = True
            return
        is_starting = known is not None and not (known.calls or known.is_destroyed)
        if is_starting and event["event"] == "Init COMPLETE":
            return
        own_device = _DEVICE.search(event["details"])
        device = int(own_device[1]) if own_device else device
        name = self._name(host, pid, event["details"])
        self._add(event["pointer"], Communicator(host, pid, device, int(event["size"]), int(event["rank"]), name))

    def _take_call(self, host: str, pid: int, device: int, call: re.Match[str]) -> None:
        communicator = self._living.get((host, pid, call["pointer"]))
        if communicator is None or communicator.is_destroyed:
            communicator = self._add(call["pointer"], Communicator(host, pid, device, int(call["size"])))
        self._calls += 1
        count, datatype, root = int(call["count"]), int(call["datatype"]), int(call["root"])
        communicator.calls.append(
            Call(call["operation"], count, datatype, root, int(call["launches"], 16), self._calls, self.omissions)
        )

    def feed(self, line: str) -> None:
        for writer in _WRITER.finditer(line):
            host, pid, device = writer[1], int(writer[2]), int(writer[3])
            if call := _CALL.match(line, writer.end()):
                self._take_call(host, pid, device, call)
            elif event := _EVENT.match(line, writer.end()):
                self._take_event(host, pid, device, event)


def parse_communicators(lines: Iterable[str]) -> list[Communicator]:
    """Return every rank's communicators, in the order in which the log first names them."""
    reader = _Reader()
    for line in lines:
        if "nranks" in line:
            reader.feed(line)
        elif len(line) <= _LONGEST_OMISSION and _OMISSION.fullmatch(line):
            reader.omissions += 1
    return reader.communicators
