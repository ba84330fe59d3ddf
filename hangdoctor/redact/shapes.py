"""Whether a value could be a secret, by its own shape."""

import enum
import functools
import re


class Suspicion(enum.IntEnum):
    """Which values are removed. The more surely a name tells of a secret, the less the value must look like one."""

    NONE = 0
    RANDOM = 1
    """After `key`: only what a generator made."""
    MIXED = 2
    """After `token`: also one word of letters with digits or signs."""
    TEXT = 3
    """After `api_key`: all but numbers and paths."""
    ANY = 4
    """After `password`."""


# Enough to judge a value by, however long it is.
JUDGED_CHARACTERS = 200

_RUN = re.compile(r"[A-Za-z0-9]{8,}")
_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
# The letters that follow each letter: the 250 commonest pairs in the words of Python's standard library.
_FOLLOWERS = """
    a:bcdgiklmnprstuvwy b:aeilorsuy c:acehiklmorstu d:adeilorsu e:acdefglmnopqrstvwxy f:aefilorsu g:ehilnrsu h:aeio
    i:abcdefglmnoprstvxz j: k:eis l:adeilostuy m:abdeimopsu n:acdefgiklnopstuv o:bcdfgiklmnoprstuvw p:aeiloprstuy
    q:u r:acdefgiklmnoprstuy s:acehilopstuy t:acdefhilmoprstuy u:abcefilmnprst v:aei w:aeinor x:ept y:pst z:e
"""
_PAIRS = {row[0] + letter for row in _FOLLOWERS.split() for letter in row[2:]}
_HEX = re.compile(r"(?<![0-9A-Za-z])(?!\d+\b)(?:[0-9a-f]{16}|[0-9A-F]{16}|[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-)")
_NO_VALUE = re.compile(
    r"(?i:none|null|nil|true|false|yes|no|on|off|n/?a|auto|empty|unset|set|not|missing|required|optional|hidden|enabled"
    r"|disabled|present|found|ok|invalid|valid|expired|undefined|redacted|masked|str|string|bytes|bool|int|y/n"
    r"|and|or|if|is|to|the|requires|flag|option|argument)[.,`]?"
    r"|(?i:not \w+)|[\W_]{0,3}|[*x.#•-]+|\[\w+\]|<[\w /|-]+>|%(?:\(\w+\))?[sr]|\$(?:[A-Z_][A-Z_\d]*|[a-z_]+)"
    r"|\$?\{\{? ?[A-Za-z_.:!]* ?\}?\}|\$\{(?:oc\.env:)?[A-Z_\d]+\}|\([yY](?:es)?/[nN]o?\)\??:?|\[[yY]/[nN]\]\??:?"
)
_NUMBER = re.compile(r"[-+~]?(?:0x[0-9a-f]{1,16}|\d[\d,_]{0,14}(?:\.\d+)?(?:e[-+]?\d+)?)(?: ?[a-zA-Zµ%/]{1,6})?")
_PATH = re.compile(r"(?:(?:~|\.{1,2}|[a-z\d]{2,8}:/)?/|[A-Z]:\\+)[a-z._][a-z\d._-]*(?:[/\\]|$)")
# A store's key, or a frame's place.
_PLACE = re.compile(
    r"(?:[a-z_]{3,30}\.){2}|[a-z_]{3,30}/+[a-z._][a-z\d._-]*(?:/|$)|/\d*/|\(?[\w./-]+\.(?:py|so|cc|cpp)(?::\d+)?\)?$"
)
_WORDS = re.compile(r"[A-Za-z]+\d{0,3}(?:[-_./:]+(?:[A-Za-z]+(?:\d{1,3}[a-z]?)?|\d+[A-Za-z]?))+|<.*>|\W*[^\W\d]+\W*")
_NOT_A_LETTER = re.compile(r"[\d!@#$%^&*+?~]")


def _is_word(piece: str) -> bool:
    lower = piece.lower()
    odd = sum(lower[at : at + 2] not in _PAIRS for at in range(len(piece) - 1))
    return len(piece) > 2 + piece.isupper() and odd * 5 <= len(piece)


def _is_random_run(run: str) -> bool:
    pieces = _PIECE.findall(run)
    if len(pieces) < 4 and not any(len(piece) > 9 and piece.isalpha() for piece in pieces):
        return False
    return sum(len(piece) for piece in pieces if _is_word(piece)) < len(run) * 0.38


@functools.lru_cache(maxsize=4096)
def looks_random(value: str) -> bool:
    """Return whether a value looks generated, unlike Qwen2VLForConditionalGeneration or Llama-3.1-8B."""
    value = value[:JUDGED_CHARACTERS]
    return bool(_HEX.search(value)) or any(_is_random_run(run) for run in _RUN.findall(value) if run[:2] != "0x")


def is_placeholder(value: str) -> bool:
    return len(value) < JUDGED_CHARACTERS and bool(_NO_VALUE.fullmatch(value)) and not looks_random(value)


def is_path(value: str) -> bool:
    return bool(_PATH.match(value))


def is_secret(value: str, suspicion: Suspicion) -> bool:
    value = value.strip()[:JUDGED_CHARACTERS]
    if not suspicion or is_placeholder(value):
        return False
    if suspicion is Suspicion.ANY:
        return True
    if _NUMBER.fullmatch(value):
        return False
    if suspicion is Suspicion.TEXT:
        return not is_path(value) or looks_random(value.rpartition("/")[2])
    if is_path(value) or _PLACE.match(value):
        return False
    is_one_word = len(value) > 5 and " " not in value
    is_mixed = is_one_word and _NOT_A_LETTER.search(value) and re.search("[A-Za-z]{2}", value)
    return looks_random(value) or bool(suspicion is Suspicion.MIXED and is_mixed and not _WORDS.fullmatch(value))
