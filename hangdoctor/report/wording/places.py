"""What a line of code is called."""

from hangdoctor.knowledge.paths import owner, package_of
from hangdoctor.model import Culprit, Frame, Link, RankCall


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
