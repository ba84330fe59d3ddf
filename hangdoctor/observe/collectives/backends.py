"""torch's C++ process groups and their backends. Class names lead to each part, so few offsets are needed."""

import contextlib
import struct
from typing import NamedTuple

from hangdoctor.observe.memory import cxx
from hangdoctor.observe.memory.reader import Memory, Unreadable

_GROUP, _BACKEND, _STATUS = "N4c10d12ProcessGroupE", "N4c10d7BackendE", "ProcessGroupStatus"
_KINDS = {
    "N4c10d16ProcessGroupGlooE": "gloo",
    "N4c10d16ProcessGroupNCCLE": "nccl",
    "N4c10d5nccl216ProcessGroupNCCLE": "nccl2",
    "N4c10d5nccl220ProcessGroupNCCLLazyE": "nccl2",
}
# TORCH_DISTRIBUTED_DEBUG=DETAIL puts one around each backend.
_WRAPPER = "N4c10d19ProcessGroupWrapperE"

# The same from torch 2.6 to 2.14. The rank is followed by the size, and a backend's name by its description.
_GROUP_RANK, _GROUP_DESCRIPTION = 24, 40
_BACKEND_RANK, _BACKEND_NAME = 16, 32
_GROUP_BYTES, _WRAPPER_BYTES, _BACKEND_BYTES = 512, 256, 3072
_MOST_CALLS = 1 << 48


class Status(NamedTuple):
    """A backend's counts of calls, which it keeps even when the recorder is off. Both numbers are -1 at first."""

    address: int
    enqueued: int
    completed: int
    operation: str
    elements: int | None


class Backend(NamedTuple):
    kind: str
    status: Status | None
    """nccl2 has none, nor has gloo in torch 2.6 and 2.16."""


class NativeGroup(NamedTuple):
    rank: int
    size: int
    description: str
    backends: list[Backend]


class GroupReader:
    """Reads the groups of one process, and remembers where each class keeps its status."""

    def __init__(self) -> None:
        self._classes = cxx.Classes()
        self._status_offsets: dict[str, int] = {}

    def read(self, memory: Memory, address: int, name: str) -> NativeGroup:
        if _GROUP not in self._classes.of(memory, address):
            # pybind11 keeps the pointer in an array if the Python class has several bases in C++.
            address = memory.word(address)
            if _GROUP not in self._classes.of(memory, address):
                raise Unreadable(address)
        backends = self._backends(memory, address, name)
        # From 2.14 the group's own rank and size count only if it has no backend.
        fields = [backend + _BACKEND_RANK for backend in backends] or [address + _GROUP_RANK]
        (rank, size), *disagreeing = {struct.unpack("<2i", memory.read(field, 8)) for field in fields}
        if disagreeing or not 0 <= rank < size:
            raise Unreadable(address)
        description = ""
        for string_size in set(backends.values()) or cxx.STRING_SIZES[:1]:
            with contextlib.suppress(Unreadable):
                description = cxx.string(memory, address + _GROUP_DESCRIPTION, string_size)
        return NativeGroup(rank, size, description, [self._backend(memory, *backend) for backend in backends.items()])

    def _backends(self, memory: Memory, group: int, name: str) -> dict[int, int]:
        """Return the size of each backend's strings, by its address. Backends are values in the group's hash maps."""
        backends: dict[int, int] = {}
        for offset in cxx.hash_maps(memory.read_some(group, _GROUP_BYTES)):
            with contextlib.suppress(Unreadable):
                values = [memory.word(key + 8) for key in cxx.hash_map_items(memory, group + offset)]
                backends |= {backend: self._string_size(memory, backend, name) for backend in values}
        # Only a subclass, as for a group that is written in Python, works without a backend.
        if not backends and self._classes.of(memory, group)[0] == _GROUP:
            raise Unreadable(group)
        return backends

    def _string_size(self, memory: Memory, backend: int, name: str) -> int:
        """Return the size of a backend's strings. Raise Unreadable unless it is a backend of the named group."""
        if _BACKEND not in self._classes.of(memory, backend):
            raise Unreadable(backend)
        for size in cxx.STRING_SIZES:
            with contextlib.suppress(Unreadable):
                if cxx.string(memory, backend + _BACKEND_NAME, size) == name:
                    return size
        raise Unreadable(backend)

    def _backend(self, memory: Memory, address: int, string_size: int) -> Backend:
        if _WRAPPER in self._classes.of(memory, address):
            inside = filter(cxx.is_pointer, memory.words(address, _WRAPPER_BYTES // 8))
            address = next((pointer for pointer in inside if _BACKEND in self._classes.of(memory, pointer)), address)
        kind = next((_KINDS[name] for name in self._classes.of(memory, address) if name in _KINDS), "")
        offset = self._status_offset(memory, address, kind) if kind in ("gloo", "nccl") else None
        return Backend(kind, None if offset is None else _status(memory, address + offset, kind, string_size))

    def _status_offset(self, memory: Memory, backend: int, kind: str) -> int | None:
        """Return the offset of a backend's shared_ptr to its status. The control block's class names the status."""
        data = memory.read_some(backend, _BACKEND_BYTES)
        words = memoryview(data[: len(data) & ~7]).cast("Q")
        known = self._status_offsets.get(kind)
        indexes = range(len(words) - 1)
        if known is not None:
            indexes = indexes[known // 8 : known // 8 + 1]
        for index in indexes:
            status, control_block = words[index], words[index + 1]  # make_shared puts the status right after the block
            if status == control_block + 16 and _STATUS in "".join(self._classes.of(memory, control_block)[:1]):
                return self._status_offsets.setdefault(kind, 8 * index)
        if known is not None or kind == "nccl":
            raise Unreadable(backend)
        return None


def _status(memory: Memory, holder: int, kind: str, string_size: int) -> Status:
    address = memory.word(holder)
    enqueued, _, completed = struct.unpack("<3q", memory.read(address, 24))
    operation = cxx.string(memory, address + 24, string_size)
    elements = memory.word(address + 24 + 3 * string_size)
    if not (-1 <= enqueued < _MOST_CALLS and -1 <= completed < _MOST_CALLS and operation.isprintable()):
        raise Unreadable(address)
    # gloo leaves the number of elements at 0, and for a batch NCCL does not set it (torch 2.6).
    is_single_nccl_call = kind == "nccl" and enqueued >= 0 and operation != "COALESCED"
    has_elements = is_single_nccl_call and elements < 1 << 62
    return Status(address, enqueued, completed, operation, elements if has_elements else None)
