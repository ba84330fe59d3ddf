"""64-bit Arm."""

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hangdoctor.observe.arch.processor import Processor, Unwinding

# From the kernel's include/uapi/asm-generic/unistd.h.
_SYSTEM_CALLS = {
    22: "epoll_pwait", 25: "fcntl", 29: "ioctl", 32: "flock", 34: "mkdirat", 35: "unlinkat", 38: "renameat",
    43: "statfs", 48: "faccessat", 56: "openat", 57: "close", 61: "getdents", 63: "read", 64: "write", 65: "readv",
    66: "writev", 67: "pread", 68: "pwrite", 71: "sendfile", 72: "pselect", 73: "ppoll", 79: "fstatat", 80: "fstat",
    82: "fsync", 83: "fdatasync", 95: "waitid", 98: "futex", 101: "nanosleep", 115: "clock_nanosleep",
    124: "sched_yield", 128: "restart_syscall", 133: "sigsuspend", 137: "sigtimedwait", 202: "accept", 203: "connect",
    206: "sendto", 207: "recvfrom", 211: "sendmsg", 212: "recvmsg", 220: "clone", 242: "accept4", 260: "wait4",
    285: "copy_file_range", 291: "statx", 441: "epoll_pwait2",
}  # fmt: skip

STUB_BYTES = 16
_B, _BL = 0b000101, 0b100101
_BTI_C = 0xD503245F
# The linkers' stubs work in x16 and x17.
_ADRP_X16, _LDR_X17_X16, _ADD_X16_X16, _BR_X16 = 0x90000010, 0xF9400211, 0x91000210, 0xD61F0200
_ADRP_IMMEDIATE, _IMMEDIATE_12 = 0x60FFFFE0, 0x3FFC00


class Branch(NamedTuple):
    address: int
    is_call: bool
    target: int | None
    """None if the branch goes through a register."""


def _signed(value: int, bits: int) -> int:
    sign = 1 << bits - 1
    return (value & sign - 1) - (value & sign)


def branches(code: bytes, address: int) -> Iterator[Branch]:
    """Yield the calls and the unconditional jumps."""
    for index, (word,) in enumerate(struct.iter_unpack("<I", code)):
        place = address + 4 * index
        if word >> 26 in (_B, _BL):
            yield Branch(place, word >> 26 == _BL, place + 4 * _signed(word, 26))
        elif word & 0xFEFFF000 == 0xD63F0000:  # blr, and its forms that authenticate
            yield Branch(place, True, None)


def stub_target(code: bytes, address: int, word_at: Callable[[int], int]) -> int | None:
    """Return where an entry of the procedure linkage table leads, or a veneer for a call that is out of reach."""
    words = struct.unpack("<4I", code.ljust(STUB_BYTES, b"\0"))
    first, second, third = words[1:] if words[0] == _BTI_C else words[:3]
    if first & ~_ADRP_IMMEDIATE != _ADRP_X16:
        return None
    pages = _signed(first >> 3 & ~3 | first >> 29 & 3, 21)
    page, offset = (address + 4 * words.index(first) >> 12) + pages << 12, (second & _IMMEDIATE_12) >> 10
    if second & ~_IMMEDIATE_12 == _LDR_X17_X16:
        return word_at(page + 8 * offset)
    return page + offset if (second & ~_IMMEDIATE_12, third) == (_ADD_X16_X16, _BR_X16) else None


PROCESSOR = Processor(
    _SYSTEM_CALLS,
    elf_machine=183,
    glibc_tid_offset=0xD0,  # glibc publishes it as _thread_db_pthread_tid
    glibc_mutex_size=48,
    unwinding=Unwinding(
        frame_pointer=29,
        stack_pointer=31,
        return_address=30,
        entry_offset=0,
        perf_event_open=241,
        perf_registers={"bp": 29, "lr": 30, "sp": 31, "pc": 32},
        longest_call=4,
        ends_in_a_call=lambda code: any(branch.is_call for branch in branches(code, 0)),
        address_mask=(1 << 48) - 1,  # Linux maps nothing higher unless it is asked to
        has_link_register=True,
    ),
)
