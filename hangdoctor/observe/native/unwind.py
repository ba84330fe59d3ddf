"""Native stacks of threads that are never paused."""

import contextlib
import struct
from typing import NamedTuple

from hangdoctor.model import Frame, Stack
from hangdoctor.observe.arch.processor import Unwinding
from hangdoctor.observe.memory.elf import Module
from hangdoctor.observe.memory.reader import Maps, Memory, Unreadable
from hangdoctor.observe.native.cfi import FrameRule, find_rule

_MOST_FRAMES = 200
_SCAN_BYTES = 8192
# What lies beyond is the Python stack, which py-spy gives.
_INTERPRETER = "_PyEval_EvalFrameDefault"

_places: dict[tuple[tuple[str, int], int], tuple[Frame, FrameRule | None]] = {}


class Registers(NamedTuple):
    sp: int
    pc: int
    bp: int | None = None
    stack: bytes = b""
    """For a running thread, a copy of its stack from `sp` on, taken with the registers."""


class Unwinder:
    def __init__(self, maps: Maps, cpu: Unwinding) -> None:
        self.maps, self._cpu = maps, cpu
        self._modules: dict[int, Module | None] = {}
        self._places: dict[int, tuple[Frame, FrameRule | None] | None] = {}

    def _module(self, memory: Memory, pc: int) -> Module | None:
        mapping = self.maps.at(pc)
        if mapping is None or "x" not in mapping.permissions:
            return None
        if mapping.start not in self._modules:
            self._modules[mapping.start] = None
            base = self.maps.base_of(mapping) if mapping.inode else mapping
            with contextlib.suppress(Unreadable):
                self._modules[mapping.start] = Module(memory, base) if base else None
        return self._modules[mapping.start]

    def _place(self, memory: Memory, pc: int) -> tuple[Frame, FrameRule | None] | None:
        if pc not in self._places:
            module = self._module(memory, pc)
            if module is None:
                return None
            key = (module.key, pc - module.bias)
            if key not in _places:
                rule = name = None
                with contextlib.suppress(Unreadable):
                    rule = find_rule(memory, module.unwind_table or 0, pc, self._cpu)
                    name = module.name_at(memory, pc - rule.function_offset)
                _places[key] = Frame(name or "??", library=module.name), rule
            self._places[pc] = _places[key]
        return self._places[pc]

    def unwind(self, memory: Memory, start: Registers) -> Stack:
        def word(address: int) -> int:
            copied = start.stack[address - start.sp : address - start.sp + 8] if address >= start.sp else b""
            return int.from_bytes(copied, "little") if len(copied) == 8 else memory.word(address)

        frames: list[Frame] = []
        sp, bp, return_address = self._cpu.stack_pointer, self._cpu.frame_pointer, self._cpu.return_address
        known = {sp: start.sp} if start.bp is None else {sp: start.sp, bp: start.bp}
        # A return address may lie just past its function; a sampled one is exact.
        pc = start.pc if start.stack else start.pc - 1
        with contextlib.suppress(Unreadable):
            while len(frames) < _MOST_FRAMES and (place := self._place(memory, pc)):
                frame, rule = place
                frames.append(frame)
                if rule is None or return_address not in rule.saved or frame.function == _INTERPRETER:
                    break
                if rule.base_register in known:
                    base = known[rule.base_register] + rule.base_offset
                else:
                    base = self._guess_base(memory, known[sp])
                if base <= known[sp]:
                    break
                if bp in rule.saved:
                    known[bp] = word(base + rule.saved[bp])
                known[sp], pc = base, word(base + rule.saved[return_address]) - 1
        return tuple(frames)

    def _guess_base(self, memory: Memory, sp: int) -> int:
        """/proc does not give the frame pointer, so the frame is taken to end at the first return address found."""
        data, size = memory.read_some(sp, _SCAN_BYTES), self._cpu.longest_call
        for index, (value,) in enumerate(struct.iter_unpack("<Q", data[: len(data) // 8 * 8])):
            is_code = value > 0xFFFF and self._module(memory, value)
            if is_code and self._cpu.ends_in_a_call(memory.read(value - size, size)):
                return sp + 8 * index + 8
        raise Unreadable(sp)
