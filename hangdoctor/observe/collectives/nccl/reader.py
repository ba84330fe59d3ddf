"""Reads all the communicators that one libnccl has in one process, sample after sample."""

from collections.abc import Callable
from typing import NamedTuple

from hangdoctor.observe.collectives.nccl import finding, searching
from hangdoctor.observe.collectives.nccl.layout import Layout, Library, known_layout, release_numbers
from hangdoctor.observe.collectives.nccl.library import read_release
from hangdoctor.observe.collectives.nccl.reading import Reading, read_communicator
from hangdoctor.observe.memory.reader import Mapping, Maps, Memory

_FIRST_READABLE, _FIRST_WITH_RAS = (2, 21), (2, 24)
# Each search for a layout reads a whole communicator.
_MOST_SEARCHES = 4


class Places(NamedTuple):
    """Where a process's communicators may be found."""

    stacks: Callable[[], list[Mapping]]
    """Gives parts of the stacks of the threads that may be making one."""
    has_ras: bool
    uses_cuda: bool
    """Launchers and loaders have the library too, and their heaps are not worth a search."""


class LibraryReader:
    """Lasts between samples, so that a process's stacks and heap are searched only once."""

    def __init__(self, memory: Memory, maps: Maps, mapping: Mapping, learnt: Library | None) -> None:
        self._mapping = mapping
        self.library = learnt or Library(read_release(memory, maps, mapping))
        self._unlisted: list[int] | None = None
        self.unread = 0
        """How many of those in RAS's list did not pass the checks, in the last reading."""

    def read(self, memory: Memory, maps: Maps, places: Places) -> list[Reading]:
        """Return the communicators, those in RAS's list first and in its order."""
        release = self.library.release
        if release is None or release_numbers(release) < _FIRST_READABLE:
            return []
        has_list = places.has_ras and release_numbers(release) >= _FIRST_WITH_RAS
        listed = self._listed(memory, maps) if has_list else []
        if self._unlisted is None:
            self._unlisted = finding.on_stacks(memory, maps, places.stacks())
            if places.uses_cuda and not has_list:
                self._unlisted += finding.in_heap(memory, maps)
        addresses = list(dict.fromkeys(listed + self._unlisted))[: finding.MOST_COMMUNICATORS]
        layout = self._layout(memory, maps, release, addresses)
        readings = {address: read_communicator(memory, address, layout) for address in addresses} if layout else {}
        self.unread = sum(readings.get(address) is None for address in listed)
        return list(filter(None, readings.values()))

    def _listed(self, memory: Memory, maps: Maps) -> list[int]:
        list_at = self.library.list_at
        if list_at is None and self._unlisted is None:
            list_at = finding.find_list(memory, maps, self._mapping)
            self.library = self.library._replace(list_at=list_at)
        return [] if list_at is None else finding.listed(memory, self._mapping.start + list_at)

    def _layout(self, memory: Memory, maps: Maps, release: str, addresses: list[int]) -> Layout | None:
        """Return the library's layout. One that was searched for in a forming communicator is searched for again."""
        layout = self.library.layout
        for address in addresses[:_MOST_SEARCHES]:
            if layout and layout.proxy:
                break
            if size := searching.size_of(memory, maps, address):
                layout = known_layout(release, size) or searching.search_layout(memory, maps, address, size) or layout
        self.library = self.library._replace(layout=layout)
        return layout

    def learn(self, learnt: Library | None) -> None:
        """Take over what another process's reader has found and this one has not."""
        if learnt:
            own = self.library
            knows_the_proxy = own.layout is not None and own.layout.proxy
            layout = learnt.layout if learnt.layout and not knows_the_proxy else own.layout
            self.library = Library(own.release, own.list_at or learnt.list_at, layout)
