"""The members of zip and tar files. They are read in memory, so their paths are only names."""

import functools
import io
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hangdoctor.errors import InputError

_ENCRYPTED = 1
_TAR_BLOCK = 512


class Member(NamedTuple):
    path: str
    size: int
    read: Callable[[], bytes] | None
    """None for a folder, a link or a device."""


def _damaged(name: str, why: object) -> InputError:
    return InputError(f"{name} is damaged or cut short: {why}.", "Download or copy it again.")


def _from_zip(name: str, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> bytes:
    if info.flag_bits & _ENCRYPTED:
        raise InputError(f"{name} is encrypted.", "Unzip it with its password, and give the folder.")
    # zipfile bounds what it inflates at a time for deflate alone.
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(
            f"{name} uses a kind of compression that hangdoctor cannot read.", "Unzip it, and give the folder."
        )
    try:
        with archive.open(info) as file:
            return file.read(info.file_size + 1)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError) as error:
        raise _damaged(name, error) from None


def zip_members(name: str, data: bytes) -> Iterator[Member]:
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
    except (zipfile.BadZipFile, RuntimeError, ValueError, OverflowError) as error:
        raise _damaged(name, error) from None
    for info in archive.infolist():
        # PowerShell 5 writes backslashes.
        path = info.filename.replace("\\", "/")
        read = functools.partial(_from_zip, name, archive, info)
        yield Member(path, info.file_size, None if path.endswith("/") else read)


def _from_tar(name: str, archive: tarfile.TarFile, info: tarfile.TarInfo) -> bytes:
    try:
        file = archive.extractfile(info)
        return file.read() if file else b""
    except (tarfile.TarError, KeyError, ValueError, OverflowError, RecursionError) as error:
        raise _damaged(name, error) from None


def tar_members(name: str, data: bytes) -> Iterator[Member]:
    try:
        archive = tarfile.TarFile(fileobj=io.BytesIO(data), encoding="utf-8", errors="backslashreplace")
        for info in archive:
            if info.size < 0:
                raise _damaged(name, "a file in it has a negative size")
            read = functools.partial(_from_tar, name, archive, info)
            yield Member(info.name, info.size, read if info.isreg() else None)
    except (tarfile.TarError, ValueError, OverflowError, RecursionError, IndexError) as error:
        raise _damaged(name, error) from None
    # tarfile takes a bad or missing header for the end.
    if data[archive.offset : archive.offset + _TAR_BLOCK] != bytes(_TAR_BLOCK):
        raise _damaged(name, "the end of the archive is missing")
