"""What must be known of a processor. A feature whose constants are None is reported as unsupported there."""

from collections.abc import Callable
from typing import NamedTuple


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
    has_link_register: bool = False
    """Whether a call leaves the return address in a register. native/link_register.py then reads Arm's code."""


class Processor(NamedTuple):
    system_calls: dict[int, str]
    elf_machine: int | None = None
    glibc_tid_offset: int | None = None
    """Where `tid` is in glibc's struct pthread. Set it only if cpython/layouts.toml and cpython/locks.py hold too."""
    glibc_mutex_size: int = 0
    """The size of pthread_mutex_t, and so of std::mutex."""
    unwinding: Unwinding | None = None
