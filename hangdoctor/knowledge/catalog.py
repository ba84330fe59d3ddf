"""Look-ups in the tables of causes and Xids."""

import functools

import msgspec

from hangdoctor.knowledge import toml
from hangdoctor.model import Cause


class Remedy(msgspec.Struct, frozen=True):
    now: str
    fix: str


class XidMeaning(msgspec.Struct, frozen=True):
    meaning: str
    action: str
    fatal: bool = False
    contained: bool = False


@functools.cache
def remedies() -> dict[Cause, Remedy]:
    return msgspec.convert(toml.beside(__file__, "causes.toml"), dict[Cause, Remedy])


@functools.cache
def xid_meanings() -> dict[int, XidMeaning]:
    return msgspec.convert(toml.beside(__file__, "xids.toml"), dict[int, XidMeaning], str_keys=True)
