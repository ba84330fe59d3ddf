"""Packs and unpacks a bundle, in memory."""

import io
import re
import time
import zipfile
import zlib

import msgspec

from hangdoctor.bundle import limits, upgrade
from hangdoctor.errors import InputError
from hangdoctor.model import CAPTURE_FORMAT, Capture
from hangdoctor.phrases import MIB, size
from hangdoctor.version import __version__

MANIFEST, CAPTURE = "manifest.json", "capture.json"
REPORTS = ("report.md", "report.html", "verdict.json", "stacks.txt", "contents.txt")
CONTENTS_TITLE = "hangdoctor: the text in this bundle"
MOST_CAPTURE_BYTES = 768 * MIB
# A part that fits the processor's cache is inflated, checked and weighed in one go.
_PART_BYTES = MIB // 8
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError, msgspec.DecodeError)


class _Versioned(msgspec.Struct):
    format: int


def pack(capture: Capture, reports: dict[str, str]) -> bytes:
    members = {name: text.encode(errors="backslashreplace") for name, text in reports.items()}
    members[CAPTURE] = msgspec.json.encode(capture)
    manifest = {
        "format": capture.format,
        "hangdoctor": __version__,
        "py_spy": next((host.machine.py_spy for host in capture.snapshots if host.machine.py_spy), None),
        "written": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "members": {name: len(data) for name, data in members.items()},
        "removed": capture.removed,
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=4) as archive:
        for name, data in {MANIFEST: msgspec.json.format(msgspec.json.encode(manifest)), **members}.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def is_zip(data: bytes) -> bool:
    return data.startswith((b"PK\x03\x04", b"PK\x05\x06"))


def is_bundle(data: bytes) -> bool:
    """Return whether this is a zip file of one bundle's members and nothing else, perhaps in a folder."""
    try:
        paths = zipfile.ZipFile(io.BytesIO(data)).namelist() if is_zip(data) else []
    except _DAMAGE:
        return False
    names = [path.rpartition("/")[2] for path in paths if not path.endswith("/")]
    return names.count(MANIFEST) == 1 and all(name in (MANIFEST, CAPTURE, *REPORTS) for name in names)


def is_manifest(data: bytes) -> bool:
    return data.startswith(b'{\n  "format":') and b'"hangdoctor":' in data[:60]


def is_list_of_contents(data: bytes) -> bool:
    return data.startswith(CONTENTS_TITLE.encode())


def is_capture(data: bytes) -> bool:
    """Return whether this is a capture.json, as a browser unpacks it and an editor may have indented it."""
    return bool(re.match(rb'\{\s*"format": ?[^,]*,\s*"snapshots":', data[:80]))


def decode_capture(name: str, data: bytes, allowance: limits.Allowance | None = None) -> Capture:
    (allowance or limits.Allowance()).take(name, data)
    return _decoded(name, data)


def _decoded(name: str, data: bytes) -> Capture:
    try:
        # The number comes first, so that a large capture need not be parsed twice.
        _check_format(name, data[:80].partition(b",")[0] + b"}" if is_capture(data) else data)
        capture = upgrade.decode(name, data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"The capture in {name} is damaged: {error}.", "Ask for the bundle again.") from None
    limits.check_counts(name, capture)
    return capture


def _check_format(name: str, data: bytes) -> None:
    number = msgspec.json.decode(data, type=_Versioned).format
    if number > CAPTURE_FORMAT:
        raise InputError(
            f"{name} has format {number}, from a newer hangdoctor; version {__version__} reads up to {CAPTURE_FORMAT}.",
            "Upgrade hangdoctor.",
        )


def _member(name: str, archive: zipfile.ZipFile, member: str, limit: int, allowance: limits.Allowance) -> bytes:
    # A bundle that was unpacked and zipped again has its members in a folder.
    info = next((info for info in archive.infolist() if info.filename.rpartition("/")[2] == member), None)
    if info is None:
        raise InputError(f"{name} is not a complete bundle: it has no {member}.", "Ask for the bundle again.")
    # zipfile bounds what it inflates at a time for deflate alone.
    if info.file_size > limit or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(
            f"{member} in {name} would be larger than {size(limit)}, or is packed in an unknown way.",
            "hangdoctor writes no such bundle. Ask for it again.",
        )
    unpacked = io.BytesIO()
    with archive.open(info) as file:
        while part := file.read(_PART_BYTES):
            allowance.take(name, part)
            unpacked.write(part)
    return unpacked.getvalue()


def unpack(name: str, data: bytes, allowance: limits.Allowance | None = None) -> Capture:
    allowance = allowance or limits.Allowance()
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            _check_format(name, _member(name, archive, MANIFEST, MIB, allowance))
            return _decoded(name, _member(name, archive, CAPTURE, MOST_CAPTURE_BYTES, allowance))
    except _DAMAGE as error:
        raise InputError(f"{name} is damaged or cut short: {error}.", "Download or copy it again.") from None
