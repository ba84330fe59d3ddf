"""One rank's groups and flight recorders, joined. It lives from one sample to the next."""

import contextlib
import time
from collections.abc import Callable
from typing import NamedTuple

from hangdoctor.formats.flight_entries import collectives
from hangdoctor.model import IN_MEMORY, FlightRecord, ProcessGroup
from hangdoctor.observe.collectives import recorder_search
from hangdoctor.observe.collectives.backends import Backend
from hangdoctor.observe.collectives.process_groups import Group, global_rank
from hangdoctor.observe.collectives.recorder_entry import CallSites
from hangdoctor.observe.collectives.recorder_layout import Head
from hangdoctor.observe.collectives.recorder_ring import Contents, LiveGroups, Ring
from hangdoctor.observe.collectives.recorder_search import Slots
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.memory.reader import Mapping, Maps, Memory, Unreadable

CPU_LIBRARY = "/libtorch_cpu.so"
# NCCL's recorder is in a library of its own. Every other backend's is in the common one.
_GPU_LIBRARIES = ("/libtorch_cuda.so", "/libtorch_hip.so")
# A rank that runs may tear a read, and overwrites its oldest entries, so each attempt reads less of the ring.
_SHARES_OF_RING = (1.0, 0.9, 0.5, 0.25)


class RankReading(NamedTuple):
    record: FlightRecord
    queued: int | None
    completed: int | None
    doubts: list[str]
    """Why a backend's entries were not observed."""


class RankRecords:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self.slots: Slots = {}
        self._searched: set[tuple[Mapping, frozenset[str]]] = set()
        self._known: dict[int, tuple[object, Contents]] = {}

    def read(self, instant: Callable[[], Objects], maps: Maps, groups: list[Group]) -> RankReading:
        """`instant` gives a view of the process with nothing cached."""
        live = {group.name: dict(group.native.backends) for group in groups}
        backends = [backend for group in groups for backend in group.native.backends]
        found: list[Contents] = []
        counts: list[tuple[int, int]] = []
        doubts = []
        for is_nccl, libraries in ((False, (CPU_LIBRARY,)), (True, _GPU_LIBRARIES)):
            if not (users := [each for each in backends if (each.kind == "nccl") == is_nccl]):
                continue
            name = " and ".join(sorted({each.kind for each in users if each.kind})) or "torch"
            statuses = [each.status for each in users if each.status]
            library = next((each for each in maps.containing(*libraries) if each.offset == 0), None)
            addresses = self._recorders(instant().memory, library, users) if library else []
            try:
                contents = [each for address in addresses if (each := self._contents(instant, address, live))]
            except Unreadable:
                doubts.append(f"the entries in the Flight Recorder of {name} are not as hangdoctor knows them")
                continue
            if not addresses and any(each.enqueued > 0 for each in statuses):
                doubts.append(f"the Flight Recorder of {name} was not found")
            found += contents
            counts += [(each.queued, each.completed) for each in contents]
            if not contents:
                counts += [(each.calls, max(each.completed, 0)) for each in statuses]
            elif not is_nccl:
                # gloo's sends and receives have no entries.
                counts += [(each.calls, 0) for each in statuses]
        entries = collectives((call for each in found for call in each.calls), time.time_ns())
        described = tuple(each for group in groups for each in _described(group))
        record = FlightRecord(IN_MEMORY, global_rank(groups), entries=entries, pid=self._pid, process_groups=described)
        # A total that lacked a part would seem to have changed.
        if doubts or not counts:
            return RankReading(record, None, None, doubts)
        return RankReading(record, sum(each[0] for each in counts), sum(each[1] for each in counts), doubts)

    def _recorders(self, memory: Memory, library: Mapping, users: list[Backend]) -> list[int]:
        key = library.device, library.inode

        def at_slots() -> dict[int, bool]:
            slots = sorted(self.slots.get(key, ()), reverse=True)
            return {each: slot.is_map for slot in slots for each in recorder_search.recorders_at(memory, library, slot)}

        # A recorder is made on first use, so a search is worth repeating only when another backend is in use.
        in_use = frozenset(each.kind for each in users if not each.status or each.status.calls)
        found, is_hooked = at_slots(), any(each.kind not in ("gloo", "nccl") for each in users)
        may_lack = not found or (is_hooked and not any(found.values()))
        if may_lack and (library, in_use) not in self._searched:
            self._searched.add((library, in_use))
            self.slots[key] = self.slots.get(key, frozenset()) | recorder_search.search(memory, library, is_hooked)
            found = at_slots()
        return list(found)

    def _contents(self, instant: Callable[[], Objects], address: int, live: LiveGroups) -> Contents | None:
        """None if the recorder is off."""
        groups = {name: {kind: each and each.address for kind, each in kinds.items()} for name, kinds in live.items()}
        first = Head.read(instant().memory, address)
        for share in _SHARES_OF_RING:
            objects = instant()
            with contextlib.suppress(Unreadable):
                # Less of a ring that stands still would only hide what is wrong with it.
                has_moved = Head.read(objects.memory, address) != first
                ring = Ring(objects.memory, address, share if has_moved else 1.0)
                if not ring.head.enabled:
                    return None
                fingerprint = ring.fingerprint(), groups
                if address not in self._known or self._known[address][0] != fingerprint:
                    self._known[address] = fingerprint, ring.contents(live, CallSites(objects))
                return self._known[address][1]
        raise Unreadable(address)


def _described(group: Group) -> list[ProcessGroup]:
    # A group that is written in Python, or whose backends were not recognized, still has members.
    backends = dict(group.native.backends) or {"": None}
    return [
        ProcessGroup(
            group.name,
            kind,
            group.native.description,
            group.members,
            *((status.enqueued, status.completed, status.operation, status.elements) if status else ()),
        )
        for kind, status in sorted(backends.items())
    ]
