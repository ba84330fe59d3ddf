"""Whose code a file is: the standard library's, a framework's, another package's, or the user's own."""

import functools
import re
from collections.abc import Sequence
from typing import Literal

from hangdoctor.knowledge import libraries, toml

Owner = Literal["stdlib", "framework", "package", "user"]

_INSTALLED = re.compile(r"(?:site|dist)-packages/([^/.]+)")
_STANDARD = re.compile(
    r"/lib(?:64)?/(?:python|pypy)\d[\d.]*t?/|^<frozen |^<string>$|^<built-in"
    r"|^[A-Za-z]:/(?:.*/)?(?:Lib|(?i:python\d*|\w*conda\d?|envs/[^/]+)/lib)/"  # on Windows
)
_GENERATED = libraries.AnyOf(lambda library: library.generated, "(?:^|/){}$")


@functools.cache
def _standard_modules() -> frozenset[str]:
    """Return a fixed list, so that a verdict does not depend on the Python that makes it."""
    return frozenset(toml.own_file("knowledge/standard_modules.toml")["names"].split())


@functools.lru_cache(maxsize=65536)
def owner(file: str) -> Owner:
    frameworks = libraries.texts(lambda library: library.packages)
    if installed := _INSTALLED.findall(file):
        return "framework" if installed[-1] in frameworks else "package"
    if _STANDARD.search(file):
        return "stdlib"
    if _GENERATED.search(file):
        return "framework"
    # py-spy prints a path from its package on: torch/nn/module.py, threading.py.
    top, slash, _ = file.partition("/")
    if slash and top in frameworks:
        return "framework"
    return "stdlib" if top.removesuffix(".py") in _standard_modules() else "user"


def package_of(file: str) -> str | None:
    """Return the top-level package of a file that is neither the user's nor the standard library's."""
    if installed := _INSTALLED.findall(file):
        return str(installed[-1])
    return file.partition("/")[0] if owner(file) == "framework" else None


def is_library(file: str) -> bool:
    return owner(file) in ("stdlib", "framework")


def worth_reading(files: Sequence[str], most: int) -> list[int]:
    """Return the depths of at most `most` frames outside the known libraries, innermost first.

    `files` has the outermost frame first. Half of the places are reserved for the user's own frames, which the deep
    stack of an unknown package would otherwise crowd out.
    """
    depths = [depth for depth, file in enumerate(files) if not is_library(file)][::-1]
    users = [depth for depth in depths if owner(files[depth]) == "user"][: most // 2]
    return sorted(list(dict.fromkeys(users + depths))[:most], reverse=True)
