"""What a line of code is called, and where a thread is in the library that such a line has called."""

import functools
from itertools import takewhile

from hangdoctor.knowledge.libraries import rows_for
from hangdoctor.knowledge.paths import owner, package_of
from hangdoctor.knowledge.rows import type_of
from hangdoctor.model import Culprit, Frame, Link, RankCall, Stack


@functools.lru_cache(maxsize=1024)  # thousands of ranks wait in a few files
def _short_file(file: str) -> str:
    """Return a file's name, with its package for a library's: a bare utils.py would pass for the user's own."""
    *folders, name = file.split("/")
    folder = folders[-1] if folders else ""
    if not folder:
        return name
    package = package_of(file)
    if package and package in folders:
        below = folders[len(folders) - folders[::-1].index(package) :]
        return "/".join((package, *(below if len(below) < 2 else ["..."]), name))
    in_a_package = owner(file) == "stdlib" and not folder.lower().startswith(("python", "pypy", "lib"))
    return f"{folder}/{name}" if in_a_package or name.startswith("__") else name


def short_place(place: Frame | Link | RankCall | Culprit) -> str:
    return _short_file(place.file or "") + (f":{place.line}" if place.line else "")


def at_place(place: Frame | None) -> str:
    return f" at {short_place(place)}" if place else ""


def below_own_code(stack: Stack) -> list[Frame]:
    """Return the frames that the user's innermost line has called, innermost first."""
    return list(takewhile(lambda frame: owner(frame.file or "") != "user", stack))


def _method(frame: Frame) -> str:
    return frame.function.rpartition("<locals>.")[2]


def within(stack: Stack) -> str | None:
    """Return a text such as "transformers: Trainer._run_epoch > training_step (trainer.py:4012)"."""
    landmarks = [frame for frame in below_own_code(stack) if rows_for(frame, lambda library: library.landmark)]
    if not landmarks:
        return None
    package = package_of(landmarks[-1].file or "")
    inner, *callers = (frame for frame in landmarks if package_of(frame.file or "") == package)
    calls = _method(inner)
    if outer := next((frame for frame in callers if frame.name != inner.name), None):
        calls = f"{_method(outer)} > {inner.name if type_of(outer) == type_of(inner) else calls}"
    return f"{package}: {calls} ({short_place(inner).rpartition('/')[2]})"
