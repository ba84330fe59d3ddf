"""The files, folders and standard input that `analyze` is given, within limits far above real use."""

import gzip
import io
import os
import sys
import zlib
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from hangdoctor.errors import InputError
from hangdoctor.model.phrases import GIB, MIB, size

MOST_FILES = 100_000
MOST_FILE_BYTES = 256 * MIB
MOST_TOTAL_BYTES = GIB


def _too_large(name: str, limit: int) -> InputError:
    return InputError(
        f"{name} is larger than {size(limit)}.", "Give only the dumps and the end of the log: tail -n 100000."
    )


def _bounded(name: str, file: BinaryIO | gzip.GzipFile) -> bytes:
    parts, total = [], 0
    while part := file.read(1 << 16 if not total else 16 * MIB):
        if (total := total + len(part)) > MOST_FILE_BYTES:
            raise _too_large(name, MOST_FILE_BYTES)
        parts.append(part)
    return b"".join(parts)


def _content(path: str, name: str) -> bytes:
    try:
        if path == "-":
            data = _bounded(name, sys.stdin.buffer)
        else:
            with open(path, "rb") as file:
                data = _bounded(name, file)
        return _bounded(name, gzip.GzipFile(fileobj=io.BytesIO(data))) if data.startswith(b"\x1f\x8b") else data
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError(f"{path} is a gzip file that is damaged or cut short.", "Fetch it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Check the path and its permissions.") from None


def _paths(given: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each with the part of its name that may say which rank it is."""
    for path in given:
        if not os.path.isdir(path) or path == "-":
            bare = os.path.basename(path)
            repeated = len(given) < 1000 and sum(os.path.basename(each) == bare for each in given) > 1
            yield path, "standard input" if path == "-" else "/".join(path.split("/")[-3:]) if repeated else bare
            continue
        for folder, folders, names in os.walk(path):
            folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
            inner = folder[len(path) :].strip("/")
            for name in sorted(names):
                if not name.startswith(".") and os.path.isfile(full := os.path.join(folder, name)):
                    yield full, f"{inner}/{name}" if inner else name


def read_files(given: Sequence[str]) -> Iterator[tuple[str, bytes]]:
    paths = []
    for found in _paths(given):
        paths.append(found)
        if len(paths) > MOST_FILES:
            raise InputError(f"There are more than {MOST_FILES:,} files.", "Give only the folder that holds the dumps.")
    if not paths:
        raise InputError(
            f"There are no files in {', '.join(given)}.", "Give a bundle, or files with stack dumps or logs."
        )
    total = 0
    for path, name in paths:
        data = _content(path, name)
        if (total := total + len(data)) > MOST_TOTAL_BYTES:
            raise _too_large("The input", MOST_TOTAL_BYTES)
        yield os.fsencode(name).decode(errors="backslashreplace"), data
