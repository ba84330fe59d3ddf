"""Which wheels fit a host's Python (PEP 425, 600 and 656)."""

import contextlib

from hangdoctor.cluster.protocol import Python

_OLD_NAMES = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


def abi(python: Python) -> str:
    return "cp{}{}{}".format(*python.version, python.abi_flags)


def platforms(python: Python, static: bool = False) -> list[str]:
    """Return the platform tags, best first. A `static` program needs no libc, whatever its wheel is called."""
    names = [] if python.glibc else ["musllinux_1_2", "musllinux_1_1"]
    newest = 17 if static and not python.glibc else python.glibc
    for minor in range(newest, 4, -1):
        names += filter(None, (f"manylinux_2_{minor}", _OLD_NAMES.get(minor)))
    return [f"{name}_{python.machine}" for name in names]


def fits(tag: str, python: Python, accepted_platforms: list[str]) -> bool:
    """Return whether that Python takes a wheel with a tag such as cp36-abi3-manylinux2014_x86_64."""
    from packaging.tags import compatible_tags, cpython_tags, parse_tag

    names = [*accepted_platforms, "any"]
    accepted = {*cpython_tags(python.version, [abi(python)], names), *compatible_tags(python.version, platforms=names)}
    with contextlib.suppress(ValueError):
        return not accepted.isdisjoint(parse_tag(tag))
    return False
