"""The locks that a `with` block holds through an object whose `__enter__` acquires them."""

from hangdoctor.observe.cpython.interpreter import names_used
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.cpython.state.classes import Classes

_TAKES, _GIVES_UP = frozenset({"acquire", "__enter__"}), frozenset({"release", "__exit__"})
_MOST_NESTING = 3


class Wrappers:
    def __init__(self, objects: Objects) -> None:
        self._objects, self._classes = objects, Classes(objects)
        self._kept: dict[int, set[str]] = {}

    def _methods(self, kind: int) -> dict[str, int]:
        objects = self._objects
        bases = objects.items(objects.field(kind, "tp_mro"))[-2::-1]
        members = {name: member for base in bases for name, member in self._classes.members(base).items()}
        return {name: member for name, member in members.items() if objects.type_name(member) == "function"}

    def _names_in(self, methods: dict[str, int], start: str) -> set[str]:
        """Return what a method names, and what the methods that it names do."""
        objects, names, called = self._objects, set[str](), [start]
        for method in called:
            if method in methods:
                used = names_used(objects, objects.field(methods[method], "function_code"))
                called += used - names
                names |= used
        return names

    def _kept_attributes(self, kind: int) -> set[str]:
        """Return the attributes that a class may acquire on entering a block, and releases only on leaving it."""
        if kind not in self._kept:
            methods = self._methods(kind)
            entering, leaving = self._names_in(methods, "__enter__"), self._names_in(methods, "__exit__")
            # A readers' lock takes its mutex only to count, and does so again on leaving.
            keeps = entering & _TAKES and not entering & _GIVES_UP
            gives_up = leaving & _GIVES_UP and not leaving & _TAKES
            self._kept[kind] = entering & leaving if keeps and gives_up else set()
        return self._kept[kind]

    def locks_in(self, wrapper: int, nesting: int = _MOST_NESTING) -> list[int]:
        """Return the plain locks that are held inside a `with` block of this object."""
        objects = self._objects
        if objects.type_name(wrapper) == "_thread.lock":
            return [wrapper]
        if not nesting or not (kept := self._kept_attributes(objects.field(wrapper, "ob_type"))):
            return []
        inner = (held for name, held in self._classes.attributes(wrapper).items() if name in kept)
        return [lock for held in inner for lock in self.locks_in(held, nesting - 1)]
