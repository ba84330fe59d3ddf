"""Rewrites every text in a capture, whatever field it is in, so that a new field cannot be forgotten."""

import re
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from hangdoctor.model import Capture

_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*":?')


def distinct_texts(encoded: bytes) -> dict[bytes, str]:
    """Each string of a JSON text, by its encoded form."""
    found: dict[bytes, None] = {}
    start = 0
    while start < len(encoded):
        # In pieces, since a list of all the strings of 16,384 ranks would be larger than the capture. Within a string
        # a quote has a backslash before it, so this mark cannot be inside one.
        end = encoded.find(b'},{"pid":', start + (1 << 18))
        end = len(encoded) if end < 0 else end
        # JSON has no raw control bytes, so two of them can stand in for the escapes while the quotes are counted.
        piece = encoded[start:end].replace(b"\\\\", b"\0").replace(b'\\"', b"\1")
        found.update(dict.fromkeys(piece.split(b'"')[1::2]))
        start = end
    tokens = (b'"%s"' % each.replace(b"\0", b"\\\\").replace(b"\1", b'\\"') for each in found)
    return {token: msgspec.json.decode(token, type=str) for token in tokens}


def rewritten(capture: Capture, rewrite: Callable[[str], str]) -> Capture:
    """The user's own rules are left alone: a change could break their syntax."""
    encoded = msgspec.json.encode(replace(capture, rules=()))
    changes = {
        token: msgspec.json.encode(new)
        for token, text in distinct_texts(encoded).items()
        if (new := rewrite(text)) != text
    }
    if not changes:
        return capture
    # A key is matched with its colon, and so is never changed.
    encoded = _STRING.sub(lambda found: changes.get(found[0], found[0]), encoded)
    return replace(msgspec.json.decode(encoded, type=Capture), rules=capture.rules)
