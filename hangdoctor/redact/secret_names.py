"""Finds the names that tell of a secret. In a training job most keys and tokens are no secrets."""

import functools
import re
import string
from typing import NamedTuple

from hangdoctor.redact.shapes import Suspicion

# Every telling name holds one of these.
_HINT = re.compile(
    r"pass|pw|secret|token|key|cred|auth|cookie|sess|sig|bearer|jwt|login|webhook|licen|[-_](?:pat|sk)\b"
)

_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_IN_A_NAME = string.ascii_letters + string.digits + "_.-"
_REST_OF_NAME = re.compile(r"\w{0,60}(?:[.-]\w{1,60}){0,8}")
_WORD_BEFORE = re.compile(r"(?:^|[^\w])([A-Za-z]{1,20}) $")
_LONGEST = 80
_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_PASSWORD = re.compile(r"\w*(?:passw(?:or)?d|passphrase|passcode)s?|(?:ssh|pg|db|require|store|key)pass|\w{0,5}pwd|pw")
_SECRET = re.compile(r"\w*secrets?|credentials?|creds|authorization|cookies?|jwt|bearer|(?:master|basic)auth")
_KEY = re.compile(r"(\w*?)(key|token)(s?)")
_OTHER = {
    **dict.fromkeys(("auth", "pat", "sessionid", "sessid", "jsessionid", "phpsessid", "webhook"), Suspicion.MIXED),
    **dict.fromkeys(("sig", "signature", "session", "oauth", "authentication", "sk", "license"), Suspicion.RANDOM),
    "login": Suspicion.RANDOM,
}
# These words make a secret of the `key`, `token` or `pass` after them. The ordinary words rule a secret out.
_GUARDED = re.compile(
    r"api|access|secret|private|priv|auth|oauth|account|app|application|client|master|admin|root|signing|encryption"
    r"|license|licence|subscription|session|refresh|bearer|security|service|deploy|bot|sas|csrf|xsrf|shared|consumer"
    r"|hf|hub|huggingface|wandb|openai|anthropic|comet|neptune|mlflow|github|gh|gitlab|git|slack|aws|azure|ngc|kaggle"
    r"|db|database|mysql|pg|postgres|redis|mongo|smtp|mail|ftp|ssh|proxy|registry|docker|vault|jupyter|pypi|npm|hmac"
)
_ORDINARY = re.compile(
    r"pad|eos|bos|eod|eot|unk|sep|cls|mask|max|min|num|n|per|new|start|end|stop|special|image|video|audio|vision|next"
    r"|first|last|input|output|prompt|completion|total|generated|added|cache|cached|store|barrier|sort|primary|foreign"
    r"|partition|public|pub|host|object|metric|label|text|dict|state|prng|rng|group|hash|graph|idempotency|missing"
    r"|unexpected|forward|backward|fwd|bwd|second|compile|compilation|query|lookup|routing|shard|tuning|config"
    r"|think|tool|fim|prefix|suffix|sentinel|blank|delimiter|padding|separator|placeholder"
)
# A name that ends in one of these words holds a fact about a secret, and not the secret.
_ABOUT = re.compile(
    r"files?|path|dir|folder|names?|types?|len|length|size|count|dim|env|var|ref|mode|method|url|uri|endpoint|sock"
    r"|timeout|ttl|expiry|expires|index|idx|budget|limit|prefix|format|provider|source|stdin|policy|helper|prompt"
    r"|lock|error|heads|version|arn"
)


def _of_key(before: str, word: str, is_plural: bool, is_variable: bool) -> Suspicion:
    if _GUARDED.fullmatch(before):
        return Suspicion.TEXT
    if _ORDINARY.fullmatch(before):
        return Suspicion.NONE
    if is_plural:
        return Suspicion.RANDOM
    if is_variable and before:
        return Suspicion.TEXT if word == "token" else Suspicion.MIXED
    return Suspicion.MIXED if word == "token" else Suspicion.RANDOM


def _of_word(before: str, word: str, is_variable: bool) -> Suspicion:
    if word in ("pwd", "oldpwd") and not before:
        # PWD is also the shell's folder.
        return Suspicion.TEXT
    if _PASSWORD.fullmatch(word):
        return Suspicion.ANY
    if _SECRET.fullmatch(word):
        return Suspicion.TEXT
    if word == "pass" and not _ORDINARY.fullmatch(before):
        if _GUARDED.fullmatch(before):
            return Suspicion.ANY
        return Suspicion.TEXT if is_variable and before else Suspicion.MIXED
    if key := _KEY.fullmatch(word):
        return _of_key(key[1] or before, key[2], bool(key[3]), is_variable)
    return _OTHER.get(word, Suspicion.NONE)


@functools.lru_cache(maxsize=8192)
def suspicion_of(name: str, word_before: str = "") -> Suspicion:
    """Return how surely a name tells of a secret. `word_before` is for names in prose: API key, forward pass."""
    words = [word_before.lower(), *(piece.lower() for piece in _PIECE.findall(name))]
    if len(words) < 2 or _ABOUT.fullmatch(words[-1]):
        return Suspicion.NONE
    *inner, last = (_of_word(words[at - 1], words[at], name.isupper()) for at in range(1, len(words)))
    most = max(inner, default=Suspicion.NONE)
    if words[-1] in ("id", "ids"):
        return Suspicion.RANDOM if most >= Suspicion.TEXT or words[-2] == "session" else Suspicion.NONE
    if most >= Suspicion.TEXT and words[-1] in ("value", "str", "string", "data", "b", "hash", "base", "json"):
        return most
    # A telling word within a name counts for less: API_KEY_PROD is a secret, and password_attempts is not.
    return max(last, Suspicion.MIXED if most >= Suspicion.TEXT else min(most, Suspicion.RANDOM))


class Name(NamedTuple):
    start: int
    end: int
    suspicion: Suspicion
    word: str = ""
    is_flag: bool = False

    def suspicion_if(self, is_its_value: object) -> Suspicion:
        """Return the name's suspicion, lowered for a text that may not be the name's value."""
        return self.suspicion if is_its_value else min(self.suspicion, Suspicion.MIXED)


def lowered(text: str) -> str:
    """Return the text in lower case and of the same length, which str.lower() does not promise."""
    return text.lower() if text.isascii() else text.translate(_LOWER)


@functools.lru_cache(maxsize=1)
def telling_names(text: str) -> list[Name]:
    names, end, lower = [], 0, lowered(text)
    while hint := _HINT.search(lower, end):
        before = text[max(end, hint.start() - _LONGEST) : hint.start()]
        start = hint.start() - len(before) + len(before.rstrip(_IN_A_NAME))
        if start < hint.start():
            # Skip the n of an escaped line break, or the 22 of an encoded quote.
            start += {"\\": 1, "%": 2}.get(text[start - 1 : start], 0)
        rest = _REST_OF_NAME.match(text, hint.end())
        end = rest.end() if rest else hint.end()
        word = text[start:end]
        previous = text[start - 1 : start] == " " and _WORD_BEFORE.search(text[max(0, start - 22) : start])
        if suspicion := suspicion_of(word, previous[1] if previous and word.isalpha() else ""):
            names.append(Name(start, end, suspicion, word, is_flag=word.startswith("-")))
    return names
