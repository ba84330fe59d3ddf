"""No way of reading enters a device's mapping. The kernel allows that for CUDA's managed memory."""

import ctypes
import mmap
import os

import pytest

from hangdoctor.observe.memory import reader
from hangdoctor.observe.memory.reader import PAGE, Memory, Unreadable


@pytest.fixture
def pages(monkeypatch):
    """Yield the address of three pages, and a function that says what the map calls the second."""
    with mmap.mmap(-1, 3 * PAGE) as region:
        region.write(b"a" * PAGE + b"b" * PAGE + b"c" * PAGE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(region))

        def map_as(path):
            line = f"{start + PAGE:x}-{start + 2 * PAGE:x} rw-s 00000000 00:05 9 {path}\n"
            monkeypatch.setattr(reader.procfs, "read", lambda file: line)

        monkeypatch.setattr(reader, "_devices", {})
        yield start, map_as


@pytest.mark.parametrize("path", ["/dev/nvidia-uvm", "/run/nvidia/driver/dev/nvidia-uvm", "/dev/kfd"])
def test_a_device_is_not_read(pages, path):
    start, map_as = pages
    map_as(path)
    memory = Memory(os.getpid())
    assert memory.gather([start, start + PAGE, start + PAGE - 1, start + 2 * PAGE], 2) == b"aa\0\0\0\0cc"
    assert memory.read_some(start + PAGE - 2, 8) == b"aa"
    for address, size in ((start + PAGE, 8), (start + PAGE - 1, 2), (start + 2 * PAGE - 1, 2), (start, 3 * PAGE)):
        with pytest.raises(Unreadable):
            memory.read(address, size)


@pytest.mark.parametrize("path", ["/dev/shm/torch_1", "/dev/zero (deleted)", "/data/shard"])
def test_plain_memory_is_read(pages, path):
    start, map_as = pages
    map_as(path)
    assert Memory(os.getpid()).gather([start + PAGE], 2) == b"bb"


def test_memory_is_read_where_a_device_used_to_be(pages, monkeypatch):
    start, map_as = pages
    map_as("/dev/nvidia-uvm")
    reader.maps_of(os.getpid())
    map_as("/data/shard")
    monkeypatch.setattr(reader, "_DEVICE_STAYS_S", -1)
    assert Memory(os.getpid()).read(start + PAGE, 2) == b"bb"
