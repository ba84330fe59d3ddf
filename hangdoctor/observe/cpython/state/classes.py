"""What an object's class says: whose code it is, which C type lies beneath it, and what it defines."""

from typing import NamedTuple

from hangdoctor.knowledge.paths import is_library
from hangdoctor.observe.cpython.objects import HEAP_TYPE, Objects

# Where structmember.h has `offset` in a PyMemberDef, from 3.8 to 3.15.
_MEMBER_OFFSET = 16


class Class(NamedTuple):
    module: str
    own: tuple[int, ...]
    """The classes of its MRO that the job's own code defines, nearest first."""
    inherited: tuple[str, ...]
    """The libraries' Python classes in its MRO, each as module.name."""
    base: str
    """The nearest class that is written in C."""
    base_size: int
    slots: dict[str, int]
    """The offset of each attribute in `__slots__`."""


def is_library_module(name: str) -> bool:
    return is_library(name.partition(".")[0] + "/") and name != "__main__"


class Classes:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._known: dict[int, Class] = {}

    def of(self, address: int) -> Class:
        return self.at(self._objects.field(address, "ob_type"))

    def at(self, kind: int) -> Class:
        if kind not in self._known:
            self._known[kind] = self._read(kind)
        return self._known[kind]

    def members(self, kind: int) -> dict[str, int]:
        """Return a class's dict. From 3.12 a static builtin type keeps its dict elsewhere, and gives nothing."""
        dictionary = self._objects.field(kind, "tp_dict")
        return self._objects.named(dictionary) if dictionary else {}

    def attributes(self, address: int) -> dict[str, int]:
        slots = {name: self._objects.memory.word(address + offset) for name, offset in self.of(address).slots.items()}
        return {name: value for name, value in slots.items() if value} | self._objects.attributes(address)

    def _read(self, kind: int) -> Class:
        objects = self._objects
        own, inherited, modules, slots, bases = [], [], [], {}, []
        for ancestor in objects.items(objects.field(kind, "tp_mro")):
            info = objects.type_at(ancestor)
            # A class statement makes a heap type whose C name has no module in it.
            if "." in info.name or not info.flags & HEAP_TYPE:
                bases.append(info)
                modules.append(info.name.rpartition(".")[0] or "builtins")
                continue
            members = self.members(ancestor)
            modules.append(objects.text(members.get("__module__", 0)))
            if is_library_module(modules[-1]):
                inherited.append(f"{modules[-1]}.{info.name}")
            else:
                own.append(ancestor)
            for name, member in members.items():
                if objects.type_name(member) == "member_descriptor":
                    slots[name] = objects.memory.word(objects.field(member, "member_definition") + _MEMBER_OFFSET)
        base = max(bases, key=lambda info: info.size, default=objects.type_at(kind))
        return Class(next(iter(modules), ""), tuple(own), tuple(inherited), base.name, base.size, slots)
