"""Look-ups in the tables of causes and Xids."""

import functools
from collections.abc import Sequence

import msgspec

from hangdoctor.knowledge import libraries, toml
from hangdoctor.knowledge.libraries import LibraryRemedy
from hangdoctor.knowledge.paths import package_of
from hangdoctor.knowledge.rows import pattern
from hangdoctor.model import Cause, Frame


class Remedy(msgspec.Struct, frozen=True):
    now: str
    fix: str
    outlasts: bool = False
    """`now` holds even after the job has ended."""


class XidMeaning(msgspec.Struct, frozen=True):
    meaning: str
    action: str
    fatal: bool = False
    contained: bool = False


@functools.cache
def remedies() -> dict[Cause, Remedy]:
    return msgspec.convert(toml.beside(__file__, "causes.toml"), dict[Cause, Remedy])


def _text(frame: Frame) -> str:
    return f"{frame.name} {frame.file}" if frame.file else f"{frame.function} [{frame.library}]"


def _package(frame: Frame) -> str | None:
    """A native frame in libtorch_cpu.so is torch's."""
    if frame.file:
        return package_of(frame.file)
    return (frame.library or "").removeprefix("lib").partition(".")[0].partition("_")[0]


def library_remedy(cause: Cause, at_end: Sequence[Frame], on_the_way: Sequence[Frame], on_amd: bool) -> LibraryRemedy:
    """Of several that apply, the highest priority wins, and then the library whose frame comes first."""
    texts, packages = list(map(_text, at_end)), list(map(_package, (*at_end, *on_the_way)))
    found: list[tuple[int, int, LibraryRemedy]] = []
    for library in libraries.built_in():
        rows = library.advice.get(cause, ())
        for row in rows if isinstance(rows, tuple) else (rows,):
            hits = map(pattern(row.frames).search, texts) if row.frames else map(library.packages.count, packages)
            if (at := next((at for at, hit in enumerate([on_amd] if row.on_amd else hits) if hit), None)) is not None:
                found.append((-row.priority, at, row))
    best = [row for _, _, row in sorted(found, key=lambda each: each[:2])]
    now, fix = (next(filter(None, each), None) for each in ([row.now for row in best], [row.fix for row in best]))
    return LibraryRemedy(now=now, fix=fix)


@functools.cache
def xid_meanings() -> dict[int, XidMeaning]:
    return msgspec.convert(toml.beside(__file__, "xids.toml"), dict[int, XidMeaning], str_keys=True)
