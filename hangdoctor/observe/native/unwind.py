"""Native stacks of threads that are never paused."""

import contextlib
import itertools
import struct
from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.model import Frame, Stack
from hangdoctor.observe.arch.processor import Unwinding
from hangdoctor.observe.memory.reader import Maps, Memory, Unreadable
from hangdoctor.observe.native.cfi import FrameRule
from hangdoctor.observe.native.code import UNNAMED, Code
from hangdoctor.observe.native.link_register import CallerSearch

_MOST_FRAMES = 200
_SCAN_BYTES = 8192
# Beyond this function lies the Python stack, which py-spy gives.
_INTERPRETER = "_PyEval_EvalFrameDefault"


class Registers(NamedTuple):
    sp: int
    pc: int
    bp: int | None = None
    stack: bytes = b""
    """For a running thread, a copy of its stack from `sp` on, taken with the registers."""
    lr: int | None = None
    is_sp_exact: bool = True
    """Otherwise the frame lies somewhere above `sp`, and `bp` says where."""


class Unwinder:
    def __init__(self, maps: Maps, cpu: Unwinding) -> None:
        self._cpu, self._code = cpu, Code(maps, cpu)
        self._search = CallerSearch(self._code, cpu) if cpu.has_link_register else None

    def unwind(self, memory: Memory, start: Registers) -> Stack:
        frames: list[Frame] = []
        with contextlib.suppress(Unreadable):
            for frame in itertools.islice(self._frames(memory, start), _MOST_FRAMES):
                frames.append(frame)
                if frame.function == _INTERPRETER:
                    break
        return tuple(frames)

    def _frames(self, memory: Memory, start: Registers) -> Iterator[Frame]:
        def word(address: int) -> int:
            copied = start.stack[address - start.sp : address - start.sp + 8] if address >= start.sp else b""
            return int.from_bytes(copied, "little") if len(copied) == 8 else memory.word(address)

        cpu, search = self._cpu, self._search
        # A return address may lie just past its function; a sampled one is exact.
        current, is_innermost = start._replace(pc=start.pc if start.stack else start.pc - 1), start.is_sp_exact
        base: int | None = None
        while place := self._code.place(memory, current.pc):
            frame, rule = place
            yield frame
            if rule is None or cpu.return_address in rule.lost:
                return
            base = base or self._base(memory, rule, current)
            bp = word(base + rule.saved[cpu.frame_pointer]) if cpu.frame_pointer in rule.saved else current.bp
            if cpu.return_address in rule.saved:
                # A frame may be empty: libffi 3.4.8 keeps the return address in its caller's.
                slot = base + rule.saved[cpu.return_address]
                if min(base, slot) < current.sp:
                    return
                current, base = Registers(base, word(slot), bp), None
            elif not (search and is_innermost):
                return
            elif current.lr is not None:
                current, base = Registers(base, current.lr, bp), None
            elif caller := search.caller_of(memory, current.pc - rule.function_offset, base):
                call, callers_base = caller
                current, base = Registers(base, call + cpu.longest_call), callers_base
            elif search.is_unnamed_frame(memory, base):
                yield Frame(UNNAMED)
                current, base = Registers(base + 16, word(base + 8), word(base), is_sp_exact=False), None
            else:
                return
            address, is_innermost = current.pc & cpu.address_mask, False
            if search and not self._code.follows_a_call(memory, address):
                return
            current = current._replace(pc=address - 1)

    def _base(self, memory: Memory, rule: FrameRule, current: Registers) -> int:
        cpu = self._cpu
        if rule.base_register == cpu.stack_pointer and current.is_sp_exact:
            return current.sp + rule.base_offset
        if rule.base_register == cpu.frame_pointer and current.bp is not None:
            return current.bp + rule.base_offset
        if self._search is None:
            if rule.base_register is None:
                raise Unreadable(current.pc)
            return self._guess_base(memory, current.sp)
        # Arm's procedure call standard has the frame pointer point at its saved copy, with the return address next.
        saved = rule.saved.get(cpu.frame_pointer)
        if saved is None or rule.saved.get(cpu.return_address) != saved + 8:
            raise Unreadable(current.pc)
        if current.bp is not None:
            return current.bp - saved
        if (slot := self._search.return_slot(memory, current.pc - rule.function_offset, current.sp)) is None:
            raise Unreadable(current.pc)
        return slot - 8 - saved

    def _guess_base(self, memory: Memory, sp: int) -> int:
        """Return the address after the first return address on the stack, since /proc gives no frame pointer."""
        data = memory.read_some(sp, _SCAN_BYTES)
        for index, (value,) in enumerate(struct.iter_unpack("<Q", data[: len(data) // 8 * 8])):
            if self._code.follows_a_call(memory, value):
                return sp + 8 * index + 8
        raise Unreadable(sp)
