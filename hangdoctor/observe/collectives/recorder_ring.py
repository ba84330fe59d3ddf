"""A flight recorder's ring of entries, which is read whole. Only the entries that are worth keeping are decoded."""

import functools
import itertools
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from hangdoctor.formats.collectives.flight_entries import (
    Entry,
    Outline,
    calls_of,
    has_finished,
    shortlist,
    worth_keeping,
)
from hangdoctor.observe.collectives.backends import Status
from hangdoctor.observe.collectives.recorder_entry import CallSites, read_entry
from hangdoctor.observe.collectives.recorder_layout import EntryLayout, Head, layouts_for, statuses_offset, was_reset
from hangdoctor.observe.memory import cxx
from hangdoctor.observe.memory.reader import Memory, Unreadable

# Sixteen times torch's default. Of a longer ring, the newest are read.
_MOST_ENTRIES = 1 << 15
_YEAR_2020_NS = 1_577_836_800 * 10**9
_BACKEND_BYTES = 8
_FLAGS = ("is_transfer", "started", "completed", "retired")

Call = tuple[list[Entry], bool]
"""Its entries, and whether it has finished."""
Series = tuple[int, str]
"""A group's id in this process, and the start of its backend's name."""
LiveGroups = Mapping[str, Mapping[str, Status | None]]
"""By the name of the group, and then of the backend."""


class Contents(NamedTuple):
    calls: list[Call]
    queued: int
    completed: int
    statuses: set[int]
    """Where each backend that has ever made an entry keeps its status."""


class Ring:
    """One instant's copy. Raises Unreadable unless every entry's outline is sound."""

    def __init__(self, memory: Memory, address: int, share: float = 1.0) -> None:
        """Reads that `share` of a full ring. A busy rank overwrites the oldest entries while they are being read."""
        self._memory, self._address = memory, address
        self.head = head = Head.read(memory, address)
        statuses = statuses_offset(memory, address)
        if statuses is None or not head.is_plausible():
            raise Unreadable(address)
        self._statuses, self._data, self._count = statuses, bytearray(), 0
        self._at: EntryLayout = {}
        if not head.total and (head.begin == head.end or was_reset(memory, address, statuses)):
            return
        for self._at in layouts_for(head):
            self._copy(max(1, min(int(share * head.capacity), _MOST_ENTRIES)))
            if self._is_sound():
                return
        raise Unreadable(address)

    def _copy(self, most: int) -> None:
        head, size = self.head, self._at["size"]
        self._held = (head.end - head.begin) // size
        self._count = min(self._held, head.total, most)
        self._next = self._held if self._held < head.capacity else head.next
        newer = min(self._count, self._next) * size
        older = self._count * size - newer
        pieces = ((head.end - older, older), (head.begin + self._next * size - newer, newer))
        self._data = self._memory.read_joined(*pieces)

    def _column(self, name: str, offset: int = 0) -> list[int]:
        return memoryview(self._data).cast("Q")[(self._at[name] + offset) // 8 :: self._at["size"] // 8].tolist()

    def _flags(self, name: str) -> bytearray:
        return self._data[self._at[name] :: self._at["size"]]

    def _is_sound(self) -> bool:
        total, created = self.head.total, self._column("created")
        return (
            bool(created)
            and self._column("id") == list(range(total - self._count, total))
            and total < 1 << 48
            and _YEAR_2020_NS < min(created) <= max(created) < 2 * _YEAR_2020_NS
            and not any(self._flags(name).translate(None, b"\0\1") for name in _FLAGS)
        )

    def fingerprint(self) -> object:
        """It changes whenever `contents` would."""
        return self.head, [(*map(self._flags, _FLAGS), self._column("created")[-1])] if self._count else []

    def _place(self, position: int) -> int:
        return self.head.begin + (self._next - self._count + position) % self._held * self._at["size"]

    def _entry(self, position: int) -> Entry:
        entry = read_entry(self._memory, self._place(position), self._at)
        if entry.record_id != self.head.total - self._count + position:
            raise Unreadable(self._place(position))
        return entry

    def _operation_starts(self) -> list[int]:
        """The first bytes of each entry's operation. A short string holds its own, and needs no further read."""
        pointers = self._column("operation")
        starts = self._column("operation", 16) if self._at["string"] == cxx.NEW_STRING else pointers.copy()
        begin, end = self.head.begin, self.head.end
        outside = [at for at, pointer in enumerate(pointers) if not begin <= pointer < end]
        read = memoryview(self._memory.gather([pointers[at] for at in outside], _BACKEND_BYTES)).cast("Q")
        for at, start in zip(outside, read, strict=True):
            starts[at] = start
        return starts

    def _outlines(self) -> tuple[list[int], list[Outline], list[Series]]:
        """The positions that matter, their outlines, and every entry's series.

        A FlightRecorderHook shares gloo's recorder and reuses its groups' ids (torch 2.14).
        """
        starts = self._operation_starts()
        backends = {
            start: start.to_bytes(_BACKEND_BYTES, "little").partition(b":")[0].decode("latin-1")
            for start in set(starts)
        }
        names = list(map(backends.__getitem__, starts))
        series = list(zip(self._column("group_id"), names, strict=True))
        collectives, transfers = self._column("collectives"), self._column("transfers")
        if max(*collectives, *transfers) >> 48:
            raise Unreadable(self._address)
        flags = zip(names, self._flags("completed"), self._flags("retired"), strict=True)
        finished, is_transfer = (
            list(itertools.starmap(functools.cache(has_finished), flags)),
            self._flags("is_transfer"),
        )
        positions = shortlist(series, is_transfer, finished)
        outlines = [
            Outline(series[at], (collectives[at], transfers[at]), bool(is_transfer[at]), finished[at])
            for at in positions
        ]
        return positions, outlines, series

    def _group_names(self, series: list[Series], statuses: dict[int, int], live: LiveGroups) -> dict[Series, str]:
        """Of those that count. A destroyed group leaves its entries behind, and a new group may have its name."""
        newest = dict(zip(series, range(len(series)), strict=True))
        users = Counter(group_id for group_id, _ in newest)
        owners = {each.address: name for name, backends in live.items() for each in backends.values() if each}
        found = {}
        for (group_id, backend), position in sorted(newest.items()):
            entry = self._entry(position)
            if group_id not in statuses:
                raise Unreadable(self._place(position))
            owner, is_shared = owners.get(statuses[group_id]), users[group_id] > 1
            # Under TORCH_DISTRIBUTED_DEBUG=DETAIL, gloo's entries have no name (torch 2.14).
            name = entry.group if entry.process_group[0] else None if is_shared else owner
            if owner not in (None, name) and not is_shared:
                raise Unreadable(self._place(position))
            if name and name in live and (owner or is_shared or not live[name].get(entry.backend)):
                found[name, backend] = group_id
        return {(group_id, backend): name for (name, backend), group_id in found.items()}

    def contents(self, live: LiveGroups, sites: CallSites) -> Contents:
        items = cxx.map_items(self._memory, self._address + self._statuses)
        statuses = {self._memory.word(key): self._memory.word(key + 8) for key in items}
        if not self._count:
            return Contents([], 0, 0, set(statuses.values()))
        positions, outlines, series = self._outlines()
        names, calls = self._group_names(series, statuses, live), calls_of(outlines)
        pending = sum(len(call) for call in calls if not outlines[call[-1]].finished)
        if (oldest := self._entry(0)).closes_batch and oldest.record_id and positions[0] == 0:
            del calls[0]  # the ring has overwritten its members, and alone it would pass for a collective
        kept, tracebacks = [], self._column("traceback")
        chosen = worth_keeping(outlines, (call for call in calls if outlines[call[0]].group in names))
        for call in chosen:
            places = [positions[at] for at in call]
            entries = list(map(self._entry, places))
            for entry, position in zip(entries, places, strict=True):
                if not entry.process_group[0]:
                    entry.process_group = (names[series[position]],)
                if entry.group != names[series[position]]:
                    raise Unreadable(self._place(position))
                entry.frames = sites.of(tracebacks[position])
            kept.append((entries, outlines[call[-1]].finished))
        added = Head.read(self._memory, self._address).total - self.head.total
        overwritten = added - (self.head.capacity - self._count)
        if added < 0 or (chosen and positions[chosen[0][0]] < overwritten):
            raise Unreadable(self._address)
        # The map holds one status for an id, even if two backends have that id.
        has_hook = len({backend for _, backend in names}) > 1
        sharing = (live[name].get(backend) for (_, backend), name in names.items() if has_hook)
        recorded = {*statuses.values(), *(each.address for each in sharing if each)}
        return Contents(kept, self.head.total, self.head.total - pending, recorded)
