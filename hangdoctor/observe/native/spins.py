"""The registers of a thread that spins in a known library, where perf events are denied.

A stack also holds what earlier calls left behind, so one copy of it shows nothing. But a slot that takes one return
address after another belongs to a frame that is running now, and the stack can be unwound from there.
"""

import contextlib
import time

from hangdoctor.observe.arch.processor import Unwinding
from hangdoctor.observe.memory.reader import Mapping, Memory, Unreadable
from hangdoctor.observe.native.unwind import Registers

_STACK_BYTES = 256 << 10
_BLOCK_BYTES = 512
# Open MPI 4.1's opal_progress leaves its main call site in one iteration of eight, and a busy machine shares the core.
_WATCH_S = 0.1
_PAUSE_S = 0.0005


def _changed_slots(before: bytes, after: bytes) -> list[int]:
    def has_changed(offset: int, size: int) -> bool:
        return before[offset : offset + size] != after[offset : offset + size]

    blocks = [block for block in range(0, len(after), _BLOCK_BYTES) if has_changed(block, _BLOCK_BYTES)]
    return [slot for block in blocks for slot in range(block, block + _BLOCK_BYTES, 8) if has_changed(slot, 8)]


def spinning_registers(memory: Memory, stack: Mapping, code: list[Mapping], cpu: Unwinding) -> Registers | None:
    """Return the registers of the thread that owns `stack`, if it is seen to make calls from within `code`."""
    start = max(stack.start, stack.end - _STACK_BYTES)

    def return_address(copy: bytes, slot: int) -> int | None:
        value, size = int.from_bytes(copy[slot : slot + 8], "little") & cpu.address_mask, cpu.longest_call
        is_inside = any(mapping.start + size <= value < mapping.end for mapping in code)
        return value if is_inside and cpu.ends_in_a_call(memory.read(value - size, size)) else None

    with contextlib.suppress(Unreadable):
        before = memory.read_fresh(start, stack.end - start)
        until = time.monotonic() + _WATCH_S
        while time.monotonic() < until:
            time.sleep(_PAUSE_S)
            after = memory.read_fresh(start, stack.end - start)
            for slot in reversed(_changed_slots(before, after)):
                if (address := return_address(after, slot)) and return_address(before, slot):
                    registers = Registers(start + slot + 8, address - 1, stack=after[slot + 8 :])
                    if not cpu.has_link_register:
                        return registers
                    # The slot may lie anywhere in its frame, but the caller's frame pointer is saved just below it.
                    return registers._replace(bp=int.from_bytes(after[slot - 8 : slot], "little"), is_sp_exact=False)
            before = after
    return None
