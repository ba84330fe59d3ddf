"""The files, folders, archives and standard input that `analyze` is given, within limits far above real use."""

import gzip
import io
import os
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import BinaryIO, NamedTuple

from hangdoctor.errors import InputError
from hangdoctor.phrases import GIB, MIB, size

MOST_FILES = 100_000
MOST_FILE_BYTES = 256 * MIB
MOST_TOTAL_BYTES = GIB
MOST_NESTING = 3
_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
GIVE_LESS = "Give only the stack dumps and the end of each log (tail -n 100000)."
_GIVE = "Give a bundle, or files with stack dumps or logs."


class Bundles(NamedTuple):
    """What it takes to tell a bundle from another archive."""

    is_bundle: Callable[[bytes], bool]
    limits: Mapping[str, int]
    """The most bytes, by name, of a bundle's members that may be larger than other files."""


def _too_large(name: str, limit: int) -> InputError:
    return InputError(f"{name} is larger than {size(limit)}.", GIVE_LESS)


def _bounded(name: str, file: BinaryIO | gzip.GzipFile, limit: int) -> bytes:
    parts, total = [], 0
    while part := file.read(1 << 16):
        total += len(part)
        if total > limit:
            raise _too_large(name, limit)
        parts.append(part)
    return b"".join(parts)


def _gunzipped(name: str, data: bytes) -> bytes:
    if not data.startswith(b"\x1f\x8b"):
        return data
    try:
        # A tar file holds many files, each with a limit of its own.
        limit = MOST_TOTAL_BYTES if _is_tar(gzip.GzipFile(fileobj=io.BytesIO(data)).read(512)) else MOST_FILE_BYTES
        return _bounded(name, gzip.GzipFile(fileobj=io.BytesIO(data)), limit)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError(f"{name} is a gzip file that is damaged or cut short.", "Download or copy it again.") from None


def _is_tar(data: bytes) -> bool:
    return data[257:263] in (b"ustar\0", b"ustar ") and b"\0" in data[:257]


def _content(path: str, name: str) -> bytes:
    try:
        if path == "-":
            return _bounded(name, sys.stdin.buffer, MOST_FILE_BYTES)
        with open(path, "rb", buffering=0) as file:
            return _bounded(name, file, MOST_FILE_BYTES)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Check the path and its permissions.") from None


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX")) and name not in (".", "..")


def _files_in(top: str) -> Iterator[tuple[str, str]]:
    for folder, folders, names in os.walk(top):
        folders[:] = sorted(name for name in folders if not _is_hidden(name))
        inner = folder[len(top) :].replace(os.sep, "/").strip("/")
        for name in sorted(names):
            path = os.path.join(folder, name)
            if not _is_hidden(name) and os.path.isfile(path):
                yield path, f"{inner}/{name}" if inner else name


def _paths(given: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each file's path, and the part of the path that may say which rank it is of."""
    counts = Counter(map(os.path.basename, given))
    for path in given:
        name = os.path.basename(path)
        if path == "-":
            yield path, "standard input"
        elif os.path.isdir(path):
            yield from _files_in(path)
        elif counts[name] > 1 and len(given) < 1000:
            yield path, "/".join(path.replace(os.sep, "/").split("/")[-3:])
        else:
            yield path, name


def _is_opened(name: str, data: bytes, bundles: Bundles, is_named: bool, depth: int) -> bool:
    """Return whether a file is an archive whose members are to be read."""
    if not data.startswith(_ZIP):
        return _is_tar(data)
    if bundles.is_bundle(data):
        return depth > 0  # inside an archive, so that its unpacked size is counted
    # Checkpoints, .npz files and wheels are zip files too, and lie about in a job's folder.
    return is_named or name.lower().endswith(".zip")


class _Reader:
    """Counts what has been read, inside archives and outside, against the same limits."""

    def __init__(self, bundles: Bundles | None) -> None:
        self._bundles = bundles
        self._files = self._bytes = 0

    def count_file(self) -> None:
        self._files += 1
        if self._files > MOST_FILES:
            raise InputError(f"There are more than {MOST_FILES:,} files.", "Give only the folder that holds the dumps.")

    def _count_bytes(self, name: str, total: int) -> None:
        self._bytes = max(self._bytes, total)
        if total > MOST_TOTAL_BYTES:
            raise _too_large(f"The input up to and including {name}", MOST_TOTAL_BYTES)

    def contents(self, name: str, packed: bytes, is_named: bool, depth: int = 0) -> Iterator[tuple[str, bytes]]:
        before, data = self._bytes, _gunzipped(name, packed)
        if self._bundles and _is_opened(name, data, self._bundles, is_named, depth):
            yield from self._members(name, data, self._bundles, depth)
            self._count_bytes(name, before + max(len(packed), len(data)))
        else:
            self._count_bytes(name, before + max(len(packed), len(data)))
            yield name, data

    def _members(self, name: str, data: bytes, bundles: Bundles, depth: int) -> Iterator[tuple[str, bytes]]:
        from hangdoctor.importers.archives import tar_members, zip_members

        if depth == MOST_NESTING:
            raise InputError(
                f"{name} is nested too deep: it is inside {depth} other archives.",
                "Unpack them, and give the folder.",
            )
        members = []
        for member in (zip_members if data.startswith(_ZIP) else tar_members)(name, data):
            self.count_file()
            if member.read and not any(map(_is_hidden, member.path.split("/"))):
                members.append((f"{name}/{member.path.removeprefix('./').lstrip('/')}", member.size, member.read))
        if not members and not depth:
            raise InputError(f"There are no files in {name}.", _GIVE)
        for path, length, read in sorted(members, key=lambda member: member[0]):
            limit = bundles.limits.get(path.rpartition("/")[2], MOST_FILE_BYTES)
            if length > limit:
                raise _too_large(path, limit)
            yield from self.contents(path, read(), False, depth + 1)


def read_files(given: Sequence[str], bundles: Bundles | None = None) -> Iterator[tuple[str, bytes]]:
    """Yield each file's name and content. With `bundles`, an archive that is no bundle yields its members."""
    reader, paths, named = _Reader(bundles), [], set(given)
    for path, name in _paths(given):
        paths.append((path, name))
        reader.count_file()
    if not paths:
        raise InputError(f"There are no files in {', '.join(given)}.", _GIVE)
    for path, name in paths:
        shown = os.fsencode(name).decode(errors="backslashreplace")
        yield from reader.contents(shown, _content(path, name), path in named)
