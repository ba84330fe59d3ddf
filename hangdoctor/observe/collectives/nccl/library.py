"""The libnccl that a process has loaded, and its release, from the library itself and not from a package's name."""

import contextlib
import os
import re

from hangdoctor.observe.memory.elf import Module
from hangdoctor.observe.memory.reader import Mapping, Maps, Memory, Unreadable

# Not its plugins, such as libnccl-net.so. auditwheel adds a hash to the name of a library that it copies.
_FILE_NAME = re.compile(r"libnccl(-[0-9a-f]{8})?\.so")
_RELEASE = re.compile(rb"NCCL version (\d{1,3}\.\d{1,3}\.\d{1,3})")
_CHUNK, _OVERLAP = 64 << 10, 32
# In NVIDIA's wheels up to 2.32.7, the text lies in the first 12 MB of some 300.
_MOST_BYTES = 24 << 20


def loaded_libraries(maps: Maps) -> list[Mapping]:
    """Return the first mapping of each libnccl. An engine may load its own beside torch's."""
    starts = (mapping for mapping in maps.containing("/libnccl") if mapping.offset == 0)
    return [mapping for mapping in starts if _FILE_NAME.match(os.path.basename(mapping.path))]


def read_release(memory: Memory, maps: Maps, library: Mapping) -> str | None:
    """Return the release that the library would print. The search begins at its constants, to load few of its pages."""
    same_file = [mapping for mapping in maps.containing("/libnccl") if mapping.inode == library.inode]
    readable = [mapping for mapping in same_file if "r" in mapping.permissions]
    with contextlib.suppress(Unreadable):
        for start in filter(None, (Module(memory, library).end_of_code, library.start)):
            if release := _search(memory, readable, start):
                return release
    return None


def _search(memory: Memory, mappings: list[Mapping], start: int) -> str | None:
    for mapping in mappings:
        end = min(mapping.end, start + _MOST_BYTES)
        for address in range(max(mapping.start, start), end, _CHUNK - _OVERLAP):
            data = memory.read_fresh(address, min(_CHUNK, end - address))
            if (found := _RELEASE.search(data)) and found.end() < len(data):
                return found[1].decode()
    return None
