"""Both ways of reading memory give the same bytes, tested on this process's own memory."""

import ctypes
import errno
import mmap
import os

import psutil
import pytest

from hangdoctor.observe.cpython.state.shared_memory import SharedMemory
from hangdoctor.observe.memory import reader
from hangdoctor.observe.memory.reader import PAGE, Mapping, Memory, Unreadable, maps_of
from hangdoctor.system.libc import LIBC

SIZE = mmap.PAGESIZE


def refuse(monkeypatch, code=errno.EPERM):
    def refused(*arguments):
        ctypes.set_errno(code)
        return -1

    monkeypatch.setattr(LIBC, "process_vm_readv", refused)


@pytest.fixture(params=[None, errno.EPERM, errno.ENOSYS], ids=["allowed", "refused", "absent"])
def memory(request, monkeypatch):
    if request.param:
        refuse(monkeypatch, request.param)
    return Memory(os.getpid())


def address_of(region):
    return ctypes.addressof(ctypes.c_char.from_buffer(region))


@pytest.fixture
def pages():
    """Yield the address of four pages: writable, read-only, a guard, and writable."""
    with mmap.mmap(-1, 4 * SIZE) as region:
        region.write(b"".join(letter * SIZE for letter in (b"a", b"b", b"c", b"d")))
        start = address_of(region)
        for number, protection in ((1, mmap.PROT_READ), (2, 0)):
            assert LIBC.mprotect(ctypes.c_void_p(start + number * SIZE), ctypes.c_size_t(SIZE), protection) == 0
        yield start


def test_reads_cross_mappings_and_stop_at_a_guard(memory, pages):
    assert memory.read_fresh(pages + SIZE - 1, 2) == b"ab"
    assert memory.read_joined((pages + 3 * SIZE, 2), (pages, 0), (pages, 1)) == b"dda"
    assert memory.read_some(pages + 2 * SIZE - 2, 9) == b"bb"
    with pytest.raises(Unreadable):
        memory.read_fresh(pages + 2 * SIZE - 1, 2)
    assert memory.refusal() is None


def test_what_is_not_mapped_is_gathered_as_zeros(memory, pages):
    addresses = [PAGE, pages, pages + 2 * SIZE, (1 << 64) - 8, pages + 3 * SIZE]
    assert memory.gather(addresses * 300, 1) == b"\0a\0\0d" * 300


def test_what_is_mapped_later_is_read(memory, monkeypatch):
    monkeypatch.setattr(reader, "_FORBIDS_FOR_S", 0)
    assert memory.refusal() is None
    with mmap.mmap(-1, 64 << 20) as region:
        region.write(b"new")
        assert memory.read(address_of(region), 3) == b"new"


def test_a_device_is_not_entered(monkeypatch, tmp_path):
    refuse(monkeypatch)
    (tmp_path / "dev").mkdir()
    (node := tmp_path / "dev/nvidia0").write_bytes(bytes(SIZE))
    monkeypatch.setattr(os, "preadv", lambda *arguments: pytest.fail("it was read"))
    with open(node, "r+b") as file, mmap.mmap(file.fileno(), SIZE) as region, pytest.raises(Unreadable):
        Memory(os.getpid()).read(address_of(region), 1)


@pytest.mark.parametrize(
    ("permissions", "path", "is_device"),
    [
        ("rw-s", "/dev/nvidia-uvm", True),
        ("rw-p", "/dev/nvidiactl", True),
        ("-w-s", "/dev/infiniband/uverbs0", True),
        ("rw-s", "/run/nvidia/driver/dev/nvidia0", True),
        ("rw-s", "/sys/devices/pci0000:00/0000:00:01.0/resource0", True),
        ("rw-s", "anon_inode:[vfio-device]", True),
        ("rw-s", "/dmabuf:", True),
        ("r--p", "[vvar]", True),
        ("rw-s", "/dev/shm/sem.abc (deleted)", False),
        ("rw-s", "/dev/zero (deleted)", False),
        ("rw-p", "/home/me/dev/env/lib/libpython3.12.so", False),
        ("rw-s", "/data/tokens.bin", False),
        ("rw-p", "[heap]", False),
        ("rw-p", "", False),
    ],
)
def test_devices_are_recognised_by_name(permissions, path, is_device):
    assert Mapping(0, PAGE, permissions, 0, "00:05", 1, path).is_device == is_device


def test_a_refusal_of_both_ways_is_named(monkeypatch):
    def denied(*arguments):
        raise PermissionError(errno.EACCES, "Permission denied")

    refuse(monkeypatch)
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", denied)
        assert Memory(os.getpid()).refusal() == "Permission denied"


def test_no_descriptor_is_left_open(monkeypatch, pages):
    refuse(monkeypatch)
    before = psutil.Process().num_fds()
    assert all(Memory(os.getpid()).read(pages, 1) == b"a" for _ in range(20))
    assert psutil.Process().num_fds() <= before


@pytest.mark.parametrize(("offset", "size"), [(1 << 63, 4096), (1 << 70, 4096), (0, -1)])
def test_a_torn_arrays_span_in_shared_memory_is_unreadable(offset, size):
    with mmap.mmap(-1, 4096) as shared:
        address = ctypes.addressof(ctypes.c_char.from_buffer(shared))
        maps = maps_of(os.getpid())
        with pytest.raises(Unreadable):
            SharedMemory(Memory(os.getpid()), maps, maps.at(address)).read(address + offset, size)
