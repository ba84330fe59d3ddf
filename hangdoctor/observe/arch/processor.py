"""What must be known of a processor. A feature whose constants are None is reported as unsupported there."""

from collections.abc import Callable
from typing import NamedTuple


class Unwinding(NamedTuple):
    """For native stacks. Registers go by their DWARF numbers."""

    frame_pointer: int
    stack_pointer: int
    return_address: int
    entry_offset: int
    """How far a frame's base is above the stack pointer, at a function's first instruction."""
    perf_event_open: int
    """The system call's number."""
    perf_registers: int
    """perf's mask for the frame pointer, stack pointer and program counter, which must arrive in that order."""
    longest_call: int
    """In bytes."""
    ends_in_a_call: Callable[[bytes], bool]
    """Given the `longest_call` bytes of code before an address, whether that can be a return address."""


class Processor(NamedTuple):
    system_calls: dict[int, str]
    glibc_tid_offset: int | None = None
    """Of `tid` in glibc's struct pthread. Set it only where cpython/layouts.toml and cpython/locks.py also hold."""
    unwinding: Unwinding | None = None
