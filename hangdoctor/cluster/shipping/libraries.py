"""The libraries that the collector needs, and which builds of them fit a host's Python (PEP 425, 600 and 656)."""

import contextlib
import importlib.metadata
import importlib.util
import platform
import re
from pathlib import Path
from typing import NamedTuple

from hangdoctor.cluster.protocol import Python
from hangdoctor.observe.cpython.pyspy import find_py_spy

PY_SPY = "py-spy"
_OLD_NAMES = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


class Library(NamedTuple):
    name: str
    module: str | None
    """None for py-spy, which is a program."""
    members: str
    """A pattern for the files to send, by their names in its wheel."""
    runs_anywhere: bool = False
    """The members are source files, so they fit every Python whatever the wheel's tag."""

    @property
    def version(self) -> str | None:
        try:
            return importlib.metadata.version(self.name)
        except importlib.metadata.PackageNotFoundError:
            return None

    @property
    def requirement(self) -> str:
        return f"{self.name}=={version}" if (version := self.version) else self.name

    def platforms(self, python: Python) -> list[str]:
        """Return the platform tags, best first."""
        # py-spy 0.4 is linked statically on x86-64 alone. It then needs no libc, whatever its wheel is called.
        is_static = self.name == PY_SPY and python.machine == "x86_64"
        names = [] if python.glibc else ["musllinux_1_2", "musllinux_1_1"]
        newest = 17 if is_static and not python.glibc else python.glibc
        for minor in range(newest, 4, -1):
            names += filter(None, (f"manylinux_2_{minor}", _OLD_NAMES.get(minor)))
        return [f"{name}_{python.machine}" for name in names]

    def wants(self, member: str) -> bool:
        return bool(re.fullmatch(self.members, member))


NEEDED = (
    Library("msgspec", "msgspec", r"msgspec/\w+(\.py|\.[\w.-]*so)"),
    Library("psutil", "psutil", r"psutil/(?!_ps(aix|bsd|osx|sunos|windows))\w+(\.py|\.[\w.-]*so)"),
    Library("nvidia-ml-py", "pynvml", r"pynvml\.py"),
    Library(PY_SPY, None, r".*\.data/scripts/py-spy"),
    # tomli's compiled wheels hold the source too, which is enough.
    Library("tomli", "tomli", r"tomli/\w+\.py", runs_anywhere=True),
)


def tag_fits(tag: str, python: Python, accepted_platforms: list[str]) -> bool:
    """Return whether that Python takes a wheel with a tag such as cp36-abi3-manylinux2014_x86_64."""
    from packaging.tags import compatible_tags, cpython_tags, parse_tag

    names = [*accepted_platforms, "any"]
    accepted = {*cpython_tags(python.version, [python.abi], names), *compatible_tags(python.version, platforms=names)}
    with contextlib.suppress(ValueError):
        return not accepted.isdisjoint(parse_tag(tag))
    return False


def _fits(library: Library, python: Python) -> bool:
    try:
        wheel = importlib.metadata.distribution(library.name).read_text("WHEEL") or ""
    except importlib.metadata.PackageNotFoundError:
        return False
    accepted = library.platforms(python)
    # What conda or the user has built promises only to run on a system like this one.
    libc, version = platform.libc_ver()
    if libc == "glibc" and python.glibc >= int(version.split(".")[1]):
        accepted.append(f"linux_{python.machine}")
    return any(tag_fits(tag, python, accepted) for tag in re.findall(r"^Tag: *(\S+)", wheel, re.M))


def installed_files(library: Library, python: Python) -> dict[str, Path]:
    """Return the library's files here, by name; or nothing, if they would not run under that Python."""
    if not library.runs_anywhere and not _fits(library, python):
        return {}
    if library.module is None:
        return {PY_SPY: Path(program)} if (program := find_py_spy()) else {}
    spec = importlib.util.find_spec(library.module)
    if not spec or not spec.origin:
        return {}
    origin = Path(spec.origin)
    if spec.submodule_search_locations:
        paths = {f"{origin.parent.name}/{path.name}": path for path in origin.parent.iterdir()}
    else:
        paths = {origin.name: origin}
    return {name: path for name, path in paths.items() if library.wants(name)}
