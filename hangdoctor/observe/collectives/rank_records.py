"""One rank's groups and flight recorders, joined. It lives from one sample to the next."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from hangdoctor.formats.collectives.flight_entries import collectives
from hangdoctor.model import IN_MEMORY, FlightRecord, ProcessGroup
from hangdoctor.observe.collectives import recorder_search
from hangdoctor.observe.collectives.backends import Backend
from hangdoctor.observe.collectives.process_groups import Group, global_rank
from hangdoctor.observe.collectives.recorder_entry import CallSites
from hangdoctor.observe.collectives.recorder_layout import Head
from hangdoctor.observe.collectives.recorder_ring import Call, Contents, LiveGroups, Ring
from hangdoctor.observe.collectives.recorder_search import MAPS_SEARCHED, Slots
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


class NotObserved(Exception):
    """With the reason why a backend's entries are left out."""


class NotWatched(NotObserved):
    """Such a backend has no watchdog, so its status never changes and every entry seems pending (torch 2.14)."""

    def __init__(self) -> None:
        super().__init__("with TORCH_NCCL_BLOCKING_WAIT, torch does not note which of NCCL's calls have finished")


class _Part(NamedTuple):
    calls: list[Call]
    counts: list[tuple[int, int]]
    """Of calls that were queued, and completed."""


class RankRecords:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self.slots: Slots = {}
        self._searched: set[tuple[Mapping, bool]] = set()
        self._known: dict[int, tuple[object, Contents]] = {}

    def read(
        self, instant: Callable[[], Objects], maps: Maps, groups: list[Group], blocking_wait: bool = False
    ) -> RankReading:
        """`instant` gives a view of the process with nothing cached. `blocking_wait` is what its environment says."""
        parts, doubts, unwatched = [], [], False
        for is_nccl in (False, True):
            try:
                parts.append(self._part(instant, maps, groups, is_nccl, blocking_wait))
            except NotObserved as doubt:
                doubts.append(str(doubt))
                unwatched |= isinstance(doubt, NotWatched)
        entries = collectives((call for part in parts for call in part.calls), time.time_ns())
        described = tuple(each for group in groups for each in _described(group, unwatched))
        record = FlightRecord(IN_MEMORY, global_rank(groups), entries=entries, pid=self._pid, process_groups=described)
        counts = [each for part in parts for each in part.counts]
        # A total that lacked a part would seem to have changed.
        if doubts or not counts:
            return RankReading(record, None, None, doubts)
        return RankReading(record, sum(each[0] for each in counts), sum(each[1] for each in counts), doubts)

    def _part(
        self, instant: Callable[[], Objects], maps: Maps, groups: list[Group], is_nccl: bool, blocking_wait: bool
    ) -> _Part:
        """What one library has recorded: all of it, or NotObserved."""
        users = [each for group in groups for each in group.native.backends if (each.kind == "nccl") == is_nccl]
        if not users:
            return _Part([], [])
        name = " and ".join(sorted({each.kind for each in users if each.kind})) or "torch"
        statuses = [each.status for each in users if each.status]
        in_use = {each.address for each in statuses if each.enqueued > 0}
        if is_nccl and blocking_wait and not in_use:
            raise NotWatched
        files = maps.containing(*_GPU_LIBRARIES if is_nccl else (CPU_LIBRARY,))
        library = next((each for each in files if each.offset == 0), None)
        addresses = self._recorders(instant().memory, library, users) if library else []
        if in_use and not addresses:
            raise NotObserved(f"the Flight Recorder of {name} was not found")
        live = {group.name: dict(group.native.backends) for group in groups}
        damaged = NotObserved(f"the entries in the Flight Recorder of {name} are not as hangdoctor knows them")
        try:
            contents = [each for address in addresses if (each := self._contents(instant, address, live))]
        except Unreadable:
            raise damaged from None
        if not contents:
            return _Part([], [(each.calls, max(each.completed, 0)) for each in statuses])
        if in_use.difference(*(each.statuses for each in contents)):
            raise damaged
        calls = [call for each in contents for call in each.calls]
        if is_nccl and _is_unwatched(calls, live):
            raise NotWatched
        # gloo's sends and receives have no entries.
        unrecorded = [] if is_nccl else [(each.calls, 0) for each in statuses]
        return _Part(calls, [*((each.queued, each.completed) for each in contents), *unrecorded])

    def _recorders(self, memory: Memory, library: Mapping, users: list[Backend]) -> list[int]:
        key = library.device, library.inode

        def at_slots() -> list[int]:
            slots = sorted(self.slots.get(key, ()))
            return list({each: 0 for slot in slots for each in recorder_search.recorders_at(memory, library, slot)})

        # A backend with no status of its own is recorded by a hook: nccl2, and gloo too in torch 2.16.
        found, with_maps = at_slots(), any(each.status is None for each in users)
        lacks_own = not found and any(each.status for each in users)
        lacks_maps = with_maps and MAPS_SEARCHED not in self.slots.get(key, ())
        # A recorder may be made on first use, so a search is worth repeating once, when that has come.
        attempt = library, any(each.status and each.status.calls for each in users)
        if lacks_maps or (lacks_own and attempt not in self._searched):
            self._searched.add(attempt)
            self.slots[key] = self.slots.get(key, frozenset()) | recorder_search.search(memory, library, with_maps)
            found = at_slots()
        return found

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


def _is_unwatched(calls: list[Call], live: LiveGroups) -> bool:
    """A call is recorded just before it is handed to the watchdog, so one alone may be stuck in between."""
    pending = Counter(entries[0].group for entries, finished in calls if not finished)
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
