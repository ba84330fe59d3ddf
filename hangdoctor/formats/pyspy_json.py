"""`py-spy dump --json` (0.3 and 0.4)."""

import itertools

import msgspec

from hangdoctor.model import Frame, Stack


class SpyLocal(msgspec.Struct):
    name: str
    addr: int | None = None
    repr: str | None = None


class SpyFrame(msgspec.Struct):
    name: str
    filename: str
    module: str | None = None
    line: int = 0
    locals: list[SpyLocal] | None = None

    @property
    def is_native(self) -> bool:
        return self.module is not None and not self.filename.endswith((".py", ".pyx", ">"))


class SpyThread(msgspec.Struct):
    thread_id: int
    frames: list[SpyFrame]
    pid: int | None = None
    thread_name: str | None = None
    os_thread_id: int | None = None
    active: bool = False
    owns_gil: bool = False

    def stack(self) -> Stack:
        return tuple(Frame(each.name, each.filename, each.line or None) for each in self.frames if not each.is_native)

    def native_stack(self) -> Stack:
        inner = itertools.takewhile(lambda each: each.is_native, self.frames)
        return tuple(Frame(each.name, library=(each.module or "").rpartition("/")[2]) for each in inner)


def parse_dump(data: bytes) -> list[SpyThread] | None:
    try:
        return msgspec.json.decode(data.decode(errors="replace"), type=list[SpyThread])
    except (msgspec.DecodeError, RecursionError):
        return None
