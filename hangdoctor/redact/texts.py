"""Rewrites every text in a capture, whatever field it is in, so that a new field cannot be forgotten."""

import re
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from hangdoctor.model import Capture

_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*":?')


def distinct_texts(encoded: bytes) -> dict[bytes, str]:
    """Values alone: a string that a colon follows is a key."""
    tokens: dict[bytes, None] = {}
    # In pieces, since a list of all the strings of 16,384 ranks would be larger than the capture. Within a string
    # a quote has a backslash before it, so this mark cannot be inside one.
    start = 0
    while start < len(encoded):
        end = encoded.find(b'},{"pid":', start + (1 << 20))
        end = len(encoded) if end < 0 else end
        tokens.update(dict.fromkeys(_STRING.findall(encoded, start, end)))
        start = end
    return {token: msgspec.json.decode(token, type=str) for token in tokens if not token.endswith(b":")}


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
    encoded = _STRING.sub(lambda found: changes.get(found[0], found[0]), encoded)
    return replace(msgspec.json.decode(encoded, type=Capture), rules=capture.rules)
