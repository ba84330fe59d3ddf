"""Look-ups in the tables of basic waits, causes and Xids."""

import functools
from collections.abc import Sequence

import msgspec

from hangdoctor.knowledge import libraries, toml
from hangdoctor.knowledge.libraries import GpuDriver, Library, LibraryRemedy
from hangdoctor.knowledge.mechanisms import Mechanism, Trait
from hangdoctor.knowledge.paths import package_of
from hangdoctor.knowledge.rows import pattern
from hangdoctor.model import Cause, Frame


class WaitKind(msgspec.Struct, frozen=True):
    """What a thread waits in, by basic_waits.toml or by the rule rows that are named in `rules`."""

    mechanism: Mechanism
    label: str
    traits: tuple[Trait, ...] = ()
    operation: str = ""
    rules: tuple[str, ...] = ()


class BasicWaits(msgspec.Struct, frozen=True):
    waits: dict[str, WaitKind]
    system_calls: dict[str, str]


class Remedy(msgspec.Struct, frozen=True):
    now: str
    fix: str
    outlasts: bool = False
    """`now` holds even after the job has ended."""
    if_slow: str = ""


class XidMeaning(msgspec.Struct, frozen=True):
    meaning: str
    action: str
    fatal: bool = False
    contained: bool = False


@functools.cache
def basic_waits() -> BasicWaits:
    return msgspec.convert(toml.own_file("knowledge/basic_waits.toml"), BasicWaits)


@functools.cache
def gpu_driver() -> GpuDriver:
    return libraries.only(lambda library: library.gpu_driver)


@functools.cache
def remedies() -> dict[Cause, Remedy]:
    return msgspec.convert(toml.own_file("knowledge/causes.toml"), dict[Cause, Remedy])


def _text(frame: Frame) -> str:
    return f"{frame.name} {frame.file}" if frame.file else f"{frame.function} [{frame.library}]"


def _package(frame: Frame) -> str | None:
    """Return a frame's package. A native frame in libtorch_cpu.so is torch's."""
    if frame.file:
        return package_of(frame.file)
    return (frame.library or "").removeprefix("lib").partition(".")[0].partition("_")[0]


def advice_rows(library: Library, cause: Cause) -> tuple[LibraryRemedy, ...]:
    rows = library.advice.get(cause, ())
    return rows if isinstance(rows, tuple) else (rows,)


def library_remedy(cause: Cause, at_end: Sequence[Frame], on_the_way: Sequence[Frame], on_amd: bool) -> LibraryRemedy:
    """Return the libraries' advice. The highest priority wins, and then the library whose frame comes first."""
    texts = list(map(_text, at_end))
    packages = list(map(_package, (*at_end, *on_the_way)))
    positioned: list[tuple[LibraryRemedy, int]] = []
    for library in libraries.built_in():
        for row in advice_rows(library, cause):
            if row.on_amd:
                matches = [on_amd]
            elif row.frames:
                matches = [bool(pattern(row.frames).search(text)) for text in texts]
            else:
                matches = [package in library.packages for package in packages]
            if any(matches):
                positioned.append((row, matches.index(True)))
    best = libraries.by_priority(row for row, _ in sorted(positioned, key=lambda pair: pair[1]))
    now = next((row.now for row in best if row.now), None)
    fix = next((row.fix for row in best if row.fix), None)
    return LibraryRemedy(now=now, fix=fix)


@functools.cache
def xid_meanings() -> dict[int, XidMeaning]:
    return msgspec.convert(toml.own_file("knowledge/xids.toml"), dict[int, XidMeaning], str_keys=True)
