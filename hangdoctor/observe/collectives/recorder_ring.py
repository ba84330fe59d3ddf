"""A flight recorder's ring of entries, which is read whole. Only the entries that are worth keeping are decoded."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from hangdoctor.formats.collectives import flight_entries
from hangdoctor.formats.collectives.arrivals import CallTimes
from hangdoctor.formats.collectives.flight_entries import Entry, EntryFrame, Outline
from hangdoctor.observe.collectives.backends import Status
from hangdoctor.observe.collectives.recorder_entry import read_entry
from hangdoctor.observe.collectives.recorder_layout import EntryLayout, Head, layouts_for, statuses_offset, was_reset
from hangdoctor.observe.memory import cxx
from hangdoctor.observe.memory.reader import Memory, Unreadable

# Sixteen times torch's default. Of a longer ring, the newest are read.
_MOST_ENTRIES = 1 << 15
_YEAR_2020_NS = 1_577_836_800 * 10**9
_BACKEND_BYTES = 8
_FLAGS = ("is_transfer", "started", "completed", "retired")

Call = tuple[list[Entry], bool]
"""A call's entries, and whether it has finished."""
Series = tuple[int, str]
"""A group's id in this process, and the start of its backend's name."""
LiveGroups = Mapping[str, Mapping[str, Status | None]]
"""The statuses, by the name of the group and then of the backend."""


class Contents(NamedTuple):
    calls: list[Call]
    completed: int
    statuses: set[int]
    """Where each backend that has ever made an entry keeps its status."""
    times: CallTimes | None = None


class Ring:
    """A copy of the ring at one instant. Making it raises Unreadable unless every entry's outline is sound."""

    def __init__(self, memory: Memory, address: int, share: float = 1.0) -> None:
        """Copy the newest `share` of a full ring. A busy rank overwrites the oldest entries as they are read."""
        self._memory, self._address = memory, address
        self.head = head = Head.read(memory, address)
        statuses = statuses_offset(memory, address)
        if statuses is None or not head.is_plausible():
            raise Unreadable(address)
        self._statuses, self._data, self._count = statuses, bytearray(), 0
        self._layout: EntryLayout = {}
        if not head.total and (head.begin == head.end or was_reset(memory, address, statuses)):
            return
        for layout in layouts_for(head):
            self._layout = layout
            self._copy(max(1, min(int(share * head.capacity), _MOST_ENTRIES)))
            if self._is_sound():
                return
        raise Unreadable(address)

    def _copy(self, most: int) -> None:
        head, size = self.head, self._layout["size"]
        self._held = (head.end - head.begin) // size
        self._count = min(self._held, head.total, most)
        self._next = self._held if self._held < head.capacity else head.next
        newer = min(self._count, self._next) * size
        older = self._count * size - newer
        pieces = ((head.end - older, older), (head.begin + self._next * size - newer, newer))
        self._data = self._memory.read_joined(*pieces)

    def _column(self, name: str, offset: int = 0) -> list[int]:
        first, stride = (self._layout[name] + offset) // 8, self._layout["size"] // 8
        return memoryview(self._data).cast("Q")[first::stride].tolist()

    def _flags(self, name: str) -> bytearray:
        return self._data[self._layout[name] :: self._layout["size"]]

    def _is_sound(self) -> bool:
        total, created = self.head.total, self._column("created")
        if not created or total >= 1 << 48:
            return False
        are_numbered_in_order = self._column("id") == list(range(total - self._count, total))
        are_recent = _YEAR_2020_NS < min(created) <= max(created) < 2 * _YEAR_2020_NS
        are_flags_boolean = not any(self._flags(name).translate(None, b"\0\1") for name in _FLAGS)
        return are_numbered_in_order and are_recent and are_flags_boolean

    def fingerprint(self) -> object:
        """Return a value that changes whenever `contents` would."""
        return self.head, [(*map(self._flags, _FLAGS), self._column("created")[-1])] if self._count else []

    def _place(self, position: int) -> int:
        return self.head.begin + (self._next - self._count + position) % self._held * self._layout["size"]

    def _entry(self, position: int) -> Entry:
        entry = read_entry(self._memory, self._place(position), self._layout)
        if entry.record_id != self.head.total - self._count + position:
            raise Unreadable(self._place(position))
        return entry

    def _operation_starts(self) -> list[int]:
        """Return the first bytes of each entry's operation. A short string is inline, and needs no further read."""
        pointers = self._column("operation")
        starts = self._column("operation", 16) if self._layout["string"] == cxx.NEW_STRING else pointers.copy()
        begin, end = self.head.begin, self.head.end
        outside = [position for position, pointer in enumerate(pointers) if not begin <= pointer < end]
        read = memoryview(self._memory.gather([pointers[position] for position in outside], _BACKEND_BYTES)).cast("Q")
        for position, start in zip(outside, read, strict=True):
            starts[position] = start
        return starts

    def _outlines(self) -> tuple[list[int], list[Outline], list[Series]]:
        """Return the positions that matter, their outlines, and every entry's series.

        A FlightRecorderHook shares gloo's recorder and reuses its groups' ids (torch 2.14).
        """
        starts = self._operation_starts()
        texts = {start: start.to_bytes(_BACKEND_BYTES, "little").decode("latin-1") for start in set(starts)}
        backends = {start: text.partition(":")[0] for start, text in texts.items()}
        names = list(map(backends.__getitem__, starts))
        series = list(zip(self._column("group_id"), names, strict=True))
        collectives, transfers = self._column("collectives"), self._column("transfers")
        if max(*collectives, *transfers) >> 48:
            raise Unreadable(self._address)
        flags = zip(names, self._flags("completed"), self._flags("retired"), strict=True)
        finished = list(itertools.starmap(functools.cache(flight_entries.has_finished), flags))
        is_transfer = self._flags("is_transfer")
        positions = flight_entries.shortlist(series, is_transfer, finished)
        outlines = [
            Outline(series[index], (collectives[index], transfers[index]), bool(is_transfer[index]), finished[index])
            for index in positions
        ]
        return positions, outlines, series

    def _group_names(self, series: list[Series], statuses: dict[int, int], live: LiveGroups) -> dict[Series, str]:
        """Return the name of each live series. A destroyed group leaves entries, and a new group may reuse its name."""
        newest = dict(zip(series, range(len(series)), strict=True))
        users = Counter(group_id for group_id, _ in newest)
        owners = {status.address: name for name, backends in live.items() for status in backends.values() if status}
        group_ids = {}
        for (group_id, backend), position in sorted(newest.items()):
            entry = self._entry(position)
            if group_id not in statuses:
                raise Unreadable(self._place(position))
            # The status of an id that several backends share names no group.
            is_shared = users[group_id] > 1
            owner = None if is_shared else owners.get(statuses[group_id])
            # Under TORCH_DISTRIBUTED_DEBUG=DETAIL, gloo's entries have no name (torch 2.14).
            name = entry.group if entry.process_group[0] else owner
            if owner not in (None, name):
                raise Unreadable(self._place(position))
            if not name or name not in live:
                continue
            if owner or is_shared or not live[name].get(entry.backend):
                group_ids[name, backend] = group_id
        return {(group_id, backend): name for (name, backend), group_id in group_ids.items()}

    def _entry_of_group(self, position: int, name: str) -> Entry:
        entry = self._entry(position)
        if not entry.process_group[0]:
            entry.process_group = (name,)
        if entry.group != name:
            raise Unreadable(self._place(position))
        return entry

    def _check_not_overwritten(self, oldest_position: int | None) -> None:
        """Raise Unreadable if the recorder was reset since the copy, or has overwritten the oldest entry in use."""
        added = Head.read(self._memory, self._address).total - self.head.total
        overwritten = added - (self.head.capacity - self._count)
        if added < 0 or (oldest_position is not None and oldest_position < overwritten):
            raise Unreadable(self._address)

    def contents(self, live: LiveGroups, frames_of: Callable[[int], list[EntryFrame]]) -> Contents:
        keys = cxx.map_items(self._memory, self._address + self._statuses)
        statuses = {self._memory.word(key): self._memory.word(key + 8) for key in keys}
        if not self._count:
            return Contents([], 0, set(statuses.values()))
        positions, outlines, series = self._outlines()
        names, calls = self._group_names(series, statuses, live), flight_entries.calls_of(outlines)
        pending = sum(len(call) for call in calls if not outlines[call[-1]].finished)
        oldest = self._entry(0)
        if oldest.closes_batch and oldest.record_id and positions[0] == 0:
            del calls[0]  # the ring has overwritten the batch's members, and its end alone would pass for a collective
        kept, tracebacks = [], self._column("traceback")
        chosen = flight_entries.worth_keeping(outlines, (call for call in calls if outlines[call[0]].group in names))
        for call in chosen:
            entries = []
            for position in (positions[index] for index in call):
                entries.append(self._entry_of_group(position, names[series[position]]))
                entries[-1].frames = frames_of(tracebacks[position])
            kept.append((entries, outlines[call[-1]].finished))
        self._check_not_overwritten(positions[chosen[0][0]] if chosen else None)
        recorded = set(statuses.values())
        # If backends share the recorder, its map has only one status for an id that two of them use.
        if len({backend for _, backend in names}) > 1:
            recorded |= {status.address for (_, backend), name in names.items() if (status := live[name].get(backend))}
        numbers, created = self._column("collectives"), self._column("created")
        times = CallTimes(names, series, numbers, created, self._flags("is_transfer"))
        return Contents(kept, self.head.total - pending, recorded, times)
