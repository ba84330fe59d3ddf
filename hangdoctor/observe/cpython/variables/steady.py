"""Reads of a job that is not paused. An object that is freed between two reads would give a false value."""

from collections.abc import Callable
from typing import TypeVar

from hangdoctor.observe.cpython.objects import Layout, Objects
from hangdoctor.observe.cpython.variables.members import Members
from hangdoctor.observe.memory.reader import Memory, Unreadable

K = TypeVar("K")
V = TypeVar("V")


class _CheckedMemory(Memory):
    """Remembers all that it has read."""

    def __init__(self, pid: int) -> None:
        super().__init__(pid)
        self._seen: list[tuple[int, bytes]] = []

    def read_fresh(self, address: int, size: int) -> bytes:
        data = super().read_fresh(address, size)
        self._seen.append((address, data))
        return data

    def is_unchanged(self) -> bool:
        read_again = super().read_fresh
        try:
            return all(read_again(address, len(data)) == data for address, data in tuple(self._seen))
        except Unreadable:
            return False


def read_steadily(task: int, layout: Layout, read: Callable[[Members], dict[K, V]]) -> dict[K, V]:
    """Return what `read` gives; or, if its memory has changed meanwhile, what a second reading agrees with."""
    memory = _CheckedMemory(task)
    first = read(Members(Objects(memory, layout)))
    if memory.is_unchanged():
        return first
    second = read(Members(Objects(Memory(task), layout)))
    return {key: value for key, value in first.items() if second.get(key) == value}
