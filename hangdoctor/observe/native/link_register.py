"""Finds callers on aarch64, whose calls put the return address in a register, which /proc does not show.

A function that calls no other never stores its return address, so its caller is nowhere on the stack. But the caller
has stored its own, just above the frame pointer that it saved. A stack also holds such pairs from calls that have long
returned, so a pair counts only if the machine code and the frame sizes confirm it.
"""

import struct
from collections.abc import Iterator

from hangdoctor.observe.arch.aarch64 import STUB_BYTES, Branch, branches, stub_target
from hangdoctor.observe.arch.processor import Unwinding
from hangdoctor.observe.memory.reader import Memory
from hangdoctor.observe.native.code import Code

_SCAN_BYTES = 8192
_MOST_CANDIDATES = 32
_MOST_FUNCTION_BYTES = 64 << 10
# Larger functions seldom end in a jump to another, and there are too many to read them all.
_MOST_WRAPPER_BYTES = 1024
_MOST_HOPS = 4


class CallerSearch:
    def __init__(self, code: Code, cpu: Unwinding) -> None:
        self._code, self._cpu = code, cpu
        self._reached: dict[tuple[int, int], frozenset[int]] = {}
        self._calls: dict[int, list[Branch]] = {}

    def caller_of(self, memory: Memory, leaf: int, sp: int) -> tuple[int, int] | None:
        """Return where the function at `leaf` was called, and the base of the caller's frame, which ends at `sp`.

        The call before a stored return address names the function that stored the address. That function must call
        the leaf, and its frame must reach from `sp` to exactly that slot. If the frame has no fixed size and the call
        goes through a pointer, no lower pair may lead to this pair, for the function may then have called another.
        """
        led_to = set()
        for slot, stored_call in self._stored_calls(memory, sp):
            led_to.add(memory.word(slot - 8) + 8)
            if not stored_call.target:
                continue
            for function in sorted(self._reaches(memory, stored_call.target)):
                calls = self._calls_in(memory, function)
                # A frame is the same at each of its calls, so the first call's rule excludes most functions at once.
                rule = self._code.rule(memory, calls[0].address) if calls else None
                if rule is None or self._cpu.return_address not in rule.saved:
                    continue
                base = slot - rule.saved[self._cpu.return_address]
                if rule.base_register == self._cpu.stack_pointer:
                    fits = base == sp + rule.base_offset
                else:
                    fits = self._is_linked(memory, slot, stored_call)
                    calls = [call for call in calls if call.target or slot not in led_to]
                for call in calls:
                    if fits and self._may_reach(memory, call, leaf):
                        return call.address, base
        return None

    def is_unnamed_frame(self, memory: Memory, sp: int) -> bool:
        """Return whether a function that was called through a pointer has its pair at `sp`, where GCC puts it."""
        slot, call = next(self._stored_calls(memory, sp), (0, None))
        if call is None or slot != sp + 8:
            return False
        return call.target is None and self._is_linked(memory, slot, call)

    def return_slot(self, memory: Memory, function: int, sp: int) -> int | None:
        """Return where a function whose frame has no fixed size has stored its return address."""
        for slot, call in self._stored_calls(memory, sp):
            if self._may_reach(memory, call, function) and self._is_linked(memory, slot, call):
                return slot
        return None

    def _stored_calls(self, memory: Memory, sp: int) -> Iterator[tuple[int, Branch]]:
        """Yield each slot that holds a return address, and the call that the address follows."""
        data, count = memory.read_some(sp, _SCAN_BYTES), 0
        for index, (value,) in enumerate(struct.iter_unpack("<Q", data[: len(data) // 8 * 8])):
            if call := self._call_before(memory, value):
                yield sp + 8 * index, call
                if (count := count + 1) == _MOST_CANDIDATES:
                    return

    def _call_before(self, memory: Memory, value: int) -> Branch | None:
        address, size = value & self._cpu.address_mask, self._cpu.longest_call
        if address % size or not self._code.follows_a_call(memory, address):
            return None
        return next(branches(memory.read(address - size, size), address - size))

    def _is_linked(self, memory: Memory, slot: int, call: Branch) -> bool:
        """Return whether the frame pointer saved below `slot` leads to the pair of the function that made `call`."""
        pointer, rule = memory.word(slot - 8), self._code.rule(memory, call.address)
        if rule is None or self._cpu.frame_pointer not in rule.saved or not slot < pointer < slot + (1 << 20):
            return False
        above = self._call_before(memory, int.from_bytes(memory.read_some(pointer + 8, 8), "little"))
        return above is not None and self._may_reach(memory, above, call.address - rule.function_offset)

    def _may_reach(self, memory: Memory, call: Branch, function: int) -> bool:
        return call.target is None or function in self._reaches(memory, call.target)

    def _calls_in(self, memory: Memory, function: int) -> list[Branch]:
        if function not in self._calls:
            in_function = self._branches(memory, function, _MOST_FUNCTION_BYTES)
            self._calls[function] = [branch for branch in in_function if branch.is_call]
        return self._calls[function]

    def _branches(self, memory: Memory, function: int, most_bytes: int) -> list[Branch]:
        rule = self._code.rule(memory, function)
        if rule is None or rule.function_offset or rule.function_size > most_bytes:
            return []
        size = rule.function_size - rule.function_size % self._cpu.longest_call
        return list(branches(memory.read(function, size), function))

    def _reaches(self, memory: Memory, target: int, hops: int = _MOST_HOPS) -> frozenset[int]:
        """Return the functions that may return in place of the one at `target`, through stubs and tail calls."""
        if not hops:
            return frozenset({target})
        if (target, hops) not in self._reached:
            if (onward := stub_target(memory.read_some(target, STUB_BYTES), target, memory.word)) is not None:
                reached = self._reaches(memory, onward, hops - 1)
            else:
                jumps = (jump for jump in self._branches(memory, target, _MOST_WRAPPER_BYTES) if not jump.is_call)
                rule = self._code.rule(memory, target)
                inside = range(target, target + (rule.function_size if rule else 0))
                outside = {jump.target for jump in jumps if jump.target and jump.target not in inside}
                reached = frozenset({target}).union(*(self._reaches(memory, callee, hops - 1) for callee in outside))
            self._reached[target, hops] = reached
        return self._reached[target, hops]
