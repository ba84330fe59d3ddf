"""A process's machine code: the module, function and frame rule at each address."""

import contextlib

from hangdoctor.model import Frame
from hangdoctor.observe.arch.processor import Unwinding
from hangdoctor.observe.memory.elf import Module
from hangdoctor.observe.memory.reader import Mapping, Maps, Memory, Unreadable
from hangdoctor.observe.native.cfi import FrameRule, find_rule

UNNAMED = "??"
Place = tuple[Frame, FrameRule | None]

# Ranks load the same libraries, so places are shared between processes, by file and offset.
_places: dict[tuple[tuple[str, int], int], Place] = {}


class Code:
    def __init__(self, maps: Maps, cpu: Unwinding) -> None:
        self._maps, self._cpu = maps, cpu
        self._modules: dict[int, Module | None] = {}
        self._places: dict[int, Place] = {}

    def _module(self, memory: Memory, pc: int) -> Module | None:
        mapping = self._maps.at(pc)
        if mapping is None or "x" not in mapping.permissions:
            return None
        if mapping.start not in self._modules:
            self._modules[mapping.start] = self._load(memory, mapping)
        return self._modules[mapping.start]

    def _load(self, memory: Memory, mapping: Mapping) -> Module | None:
        """Return the mapping's module. With 64 KiB pages, several segments of a small library map its file's start."""
        base = self._maps.base_of(mapping) if mapping.inode else mapping
        with contextlib.suppress(Unreadable):
            while base:
                if (module := Module(memory, base)).has_code_in(mapping):
                    return module
                base = self._maps.base_of(base._replace(start=base.start - 1)) if base.inode else None
        return None

    def place(self, memory: Memory, pc: int) -> Place | None:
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
                _places[key] = Frame(name or UNNAMED, library=module.name), rule
            self._places[pc] = _places[key]
        return self._places[pc]

    def rule(self, memory: Memory, pc: int) -> FrameRule | None:
        """Return the frame rule at an address, without the search for a name that `place` makes."""
        with contextlib.suppress(Unreadable):
            if module := self._module(memory, pc):
                return find_rule(memory, module.unwind_table or 0, pc, self._cpu)
        return None

    def follows_a_call(self, memory: Memory, address: int) -> bool:
        size = self._cpu.longest_call
        is_code = address > 0xFFFF and self._module(memory, address - size)
        return bool(is_code) and self._cpu.ends_in_a_call(memory.read(address - size, size))
