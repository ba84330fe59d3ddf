"""One rank's groups and flight recorders, joined into a record."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from hangdoctor.formats.collectives.arrivals import recent_arrivals
from hangdoctor.formats.collectives.flight_entries import collectives
from hangdoctor.model import IN_MEMORY, FlightRecord, ProcessGroup
from hangdoctor.observe.collectives import recorder_search
from hangdoctor.observe.collectives.backends import Backend
from hangdoctor.observe.collectives.process_groups import Group, global_rank
from hangdoctor.observe.collectives.recorder_entry import traceback_reader
from hangdoctor.observe.collectives.recorder_layout import Head
from hangdoctor.observe.collectives.recorder_ring import Contents, LiveGroups, Ring
from hangdoctor.observe.collectives.recorder_search import MAPS_SEARCHED, Slots, recorders_at
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.memory.reader import Mapping, Maps, Memory, Unreadable

CPU_LIBRARY = "/libtorch_cpu.so"
# NCCL's recorder is in a library of its own. Every other backend's is in the common one.
_GPU_LIBRARIES = ("/libtorch_cuda.so", "/libtorch_hip.so")
# A rank that runs may tear a read, and overwrites its oldest entries, so each attempt reads less of the ring.
_SHARES_OF_RING = (1.0, 0.9, 0.5, 0.25)
# With no watchdog, a backend's status never changes and every entry seems pending (torch 2.14).
_NOT_WATCHED = "with TORCH_NCCL_BLOCKING_WAIT, torch does not record which NCCL calls have finished"

_Instant = Callable[[], Objects]


class RankReading(NamedTuple):
    record: FlightRecord
    completed: int | None
    doubts: list[str]
    """Why a backend's entries were not observed."""


class NotObserved(Exception):
    """A backend's entries are left out. The message says why."""


class RankRecords:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self.slots: Slots = {}
        self._searched: set[tuple[Mapping, bool]] = set()
        self._known: dict[int, tuple[object, Contents]] = {}

    def read(self, instant: _Instant, maps: Maps, groups: list[Group], blocking_wait: bool = False) -> RankReading:
        """Return the rank's record. `instant` gives an uncached view; `blocking_wait` is from the rank's variables."""
        parts, doubts = [], []
        for is_nccl in (False, True):
            try:
                parts += self._parts(instant, maps, groups, is_nccl, blocking_wait)
            except NotObserved as doubt:
                doubts.append(str(doubt))
        entries = collectives((call for part in parts for call in part.calls), time.time_ns())
        described = tuple(row for group in groups for row in _described(group, _NOT_WATCHED in doubts))
        record = FlightRecord(IN_MEMORY, global_rank(groups), entries=entries, pid=self._pid, process_groups=described)
        record = replace(record, arrivals=recent_arrivals((part.times for part in parts), described, time.time_ns()))
        # A total that lacked a part would seem to have changed.
        return RankReading(record, sum(part.completed for part in parts) if parts and not doubts else None, doubts)

    def _parts(
        self, instant: _Instant, maps: Maps, groups: list[Group], is_nccl: bool, blocking_wait: bool
    ) -> list[Contents]:
        """Return one library's rings, or just its backends' counts if no recorder is on. May raise NotObserved."""
        users = [user for group in groups for user in group.native.backends if (user.kind == "nccl") == is_nccl]
        if not users:
            return []
        if is_nccl and blocking_wait and not _statuses_in_use(users):
            raise NotObserved(_NOT_WATCHED)
        live = {group.name: dict(group.native.backends) for group in groups}
        mappings = maps.containing(*_GPU_LIBRARIES) if is_nccl else maps.containing(CPU_LIBRARY)
        library = next((mapping for mapping in mappings if mapping.offset == 0), None)
        rings = self._rings(instant, library, users, live)
        if is_nccl and _is_unwatched(rings, live):
            raise NotObserved(_NOT_WATCHED)
        return rings or [Contents([], max(status.completed, 0), set()) for _, status in users if status]

    def _rings(
        self, instant: _Instant, library: Mapping | None, users: list[Backend], live: LiveGroups
    ) -> list[Contents]:
        """Return the contents of the library's recorders that are on. They must cover every backend in use."""
        name = " and ".join(sorted({user.kind for user in users if user.kind})) or "torch"
        in_use = _statuses_in_use(users)
        addresses = self._recorders(instant().memory, library, users) if library else []
        if in_use and not addresses:
            raise NotObserved(f"the Flight Recorder of {name} was not found")
        with contextlib.suppress(Unreadable):
            rings = [ring for address in addresses if (ring := self._contents(instant, address, live))]
            if not rings or not in_use.difference(*(ring.statuses for ring in rings)):
                return rings
        raise NotObserved(f"hangdoctor does not recognise the entries in the Flight Recorder of {name}")

    def _recorders(self, memory: Memory, library: Mapping, users: list[Backend]) -> list[int]:
        key = library.device, library.inode

        def at_slots() -> list[int]:
            slots = sorted(self.slots.get(key, ()))
            return list(dict.fromkeys(address for slot in slots for address in recorders_at(memory, library, slot)))

        # A backend with no status of its own is recorded by a hook: nccl2, and gloo too in torch 2.16.
        addresses, with_maps = at_slots(), any(user.status is None for user in users)
        lacks_own = not addresses and any(user.status for user in users)
        lacks_maps = with_maps and MAPS_SEARCHED not in self.slots.get(key, ())
        # A recorder may be made on first use, so a search is worth repeating once, after the first call.
        attempt = library, bool(_statuses_in_use(users))
        if lacks_maps or (lacks_own and attempt not in self._searched):
            self._searched.add(attempt)
            self.slots[key] = self.slots.get(key, frozenset()) | recorder_search.search(memory, library, with_maps)
            addresses = at_slots()
        return addresses

    def _contents(self, instant: _Instant, address: int, live: LiveGroups) -> Contents | None:
        """Return a recorder's contents, or None if it is off."""
        groups = {name: {kind: status and status.address for kind, status in live[name].items()} for name in live}
        first = Head.read(instant().memory, address)
        for share in _SHARES_OF_RING:
            objects = instant()
            with contextlib.suppress(Unreadable):
                # To read less of a ring that has not changed would only hide what is wrong with it.
                has_moved = Head.read(objects.memory, address) != first
                ring = Ring(objects.memory, address, share if has_moved else 1.0)
                if not ring.head.enabled:
                    return None
                fingerprint = ring.fingerprint(), groups
                if address not in self._known or self._known[address][0] != fingerprint:
                    self._known[address] = fingerprint, ring.contents(live, traceback_reader(objects))
                return self._known[address][1]
        raise Unreadable(address)


def _statuses_in_use(backends: list[Backend]) -> set[int]:
    return {status.address for _, status in backends if status and status.enqueued > 0}


def _is_unwatched(rings: list[Contents], live: LiveGroups) -> bool:
    """Return whether a group's watchdog was handed none of its pending calls. A single call may be on its way there."""
    pending = Counter(entries[0].group for ring in rings for entries, finished in ring.calls if not finished)
    statuses = (live[name].get("nccl") for name, count in pending.items() if count > 1)
    return any(status and status.enqueued < 0 for status in statuses)


def _described(group: Group, unwatched: bool) -> Iterator[ProcessGroup]:
    # A group that is written in Python has no backend, but still has members.
    for kind, status in sorted((dict(group.native.backends) or {"": None}).items()):
        described = ProcessGroup(group.name, kind, group.native.description, group.members)
        if status and not (unwatched and kind == "nccl"):
            described = replace(
                described,
                enqueued=status.enqueued,
                completed=status.completed,
                last_operation=status.operation,
                last_elements=status.elements,
            )
        yield described
