"""The modules of the user's own, found from the globals of the frames. A module is known by its dict of globals."""

import contextlib
import os

from hangdoctor.knowledge.paths import owner
from hangdoctor.observe.cpython import modules
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.cpython.variables.members import Members
from hangdoctor.observe.memory.reader import Unreadable

_FIRST_ENTRIES = 12
_MOST_MODULES = 12


def _first_entries(objects: Objects, dictionary: int) -> list[tuple[int, int]]:
    start, count, width = objects.table(objects.field(dictionary, "dict_keys"))
    words = objects.memory.words(start, min(count, _FIRST_ENTRIES) * width)
    return list(zip(words[width - 2 :: width], words[width - 1 :: width], strict=True))


def _early_text(objects: Objects, scope: int, name: str) -> str:
    """Return a global that is among a module's first, as `__file__` is. A library's module has thousands."""
    return next((objects.text(value) for key, value in _first_entries(objects, scope) if objects.text(key) == name), "")


def file_of(objects: Objects, scope: int) -> str:
    return _early_text(objects, scope, "__file__")


def is_own(objects: Objects, scope: int) -> bool:
    file = file_of(objects, scope)
    return file.endswith(".py") and owner(file) == "user"


def short_file(objects: Objects, scope: int) -> str:
    """Return a module's file with the folders of its packages, which is the same on every host."""
    folders = _early_text(objects, scope, "__name__").split(".")
    name = os.path.basename(file_of(objects, scope)) or folders[-1]
    return "/".join((*(folders if name == "__init__.py" else folders[:-1]), name))


def _defined_in(members: Members, address: int) -> int:
    """Return the globals of a module, or of the module that defines a function or a class; or 0."""
    objects, kind = members.objects, members.objects.type_name(address)
    if kind == "function":
        return objects.field(address, "function_globals")
    if kind == "module":
        return modules.globals_of(objects, address)
    if kind and members.is_class(address):
        defined = (value for _, value in _first_entries(objects, objects.field(address, "tp_dict")))
        return _defined_in(members, next((value for value in defined if objects.type_name(value) == "function"), 0))
    return 0


def with_imported(members: Members, scopes: list[int]) -> list[int]:
    """Return these modules, and those of the user's own that they have imported anything from."""
    is_wanted = dict.fromkeys(scopes, True)
    for address in (value for scope in scopes for _, value in members.objects.entries(scope)):
        with contextlib.suppress(Unreadable):
            if (scope := _defined_in(members, address)) and scope not in is_wanted:
                is_wanted[scope] = is_own(members.objects, scope)
    return [scope for scope in is_wanted if is_wanted[scope]][:_MOST_MODULES]
