"""Who is to blame, and where it stands."""

from msgspec import Struct


class Culprit(Struct, frozen=True):
    host: str | None = None
    rank: int | None = None
    pid: int | None = None
    tid: int | None = None
    file: str | None = None
    line: int | None = None
    function: str | None = None
