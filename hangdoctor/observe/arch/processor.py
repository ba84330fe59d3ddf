"""What must be known of a processor. A feature whose constants are None is reported as unsupported there."""

from collections.abc import Callable, Iterator
from typing import NamedTuple


class Branch(NamedTuple):
    address: int
    is_call: bool
    target: int | None
    """None if the branch goes through a register."""


class Stub(NamedTuple):
    """A linker's few instructions that pass a call on."""

    address: int
    is_slot: bool
    """Whether the destination is the word at `address`, and not `address` itself."""


class LinkRegister(NamedTuple):
    """How to read code whose calls leave the return address in a register, which /proc does not show."""

    branches: Callable[[bytes, int], Iterator[Branch]]
    """Given code and its address, the calls and the unconditional jumps."""
    stub: Callable[[bytes, int], Stub | None]
    stub_bytes: int


class Unwinding(NamedTuple):
    """What native stacks need. Registers go by their DWARF numbers."""

    frame_pointer: int
    stack_pointer: int
    return_address: int
    entry_offset: int
    """How far a frame's base is above the stack pointer, at a function's first instruction."""
    perf_event_open: int
    """The system call's number."""
    perf_registers: dict[str, int]
    """perf's number for each field of `Registers`."""
    longest_call: int
    """The size of the longest call instruction, in bytes."""
    ends_in_a_call: Callable[[bytes], bool]
    """Given the `longest_call` bytes of code before an address, whether that can be a return address."""
    address_mask: int = (1 << 64) - 1
    """The bits of a return address that are not its signature."""
    link_register: LinkRegister | None = None


class Processor(NamedTuple):
    system_calls: dict[int, str]
    elf_machine: int | None = None
    glibc_tid_offset: int | None = None
    """Where `tid` is in glibc's struct pthread. Set it only if cpython/layouts.toml and cpython/locks.py hold too."""
    glibc_mutex_size: int = 0
    """The size of pthread_mutex_t, and so of std::mutex."""
    unwinding: Unwinding | None = None
