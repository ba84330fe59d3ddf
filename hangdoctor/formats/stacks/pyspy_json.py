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

    def frame(self) -> Frame:
        if self.is_native:
            return Frame(self.name, library=(self.module or "").rpartition("/")[2])
        return Frame(self.name, self.filename, self.line or None)


class SpyThread(msgspec.Struct):
    thread_id: int
    frames: list[SpyFrame]
    pid: int | None = None
    thread_name: str | None = None
    os_thread_id: int | None = None
    active: bool = False
    owns_gil: bool = False

    def stack(self) -> Stack:
        return tuple(frame.frame() for frame in self.frames if not frame.is_native)

    def native_stack(self) -> Stack:
        return tuple(frame.frame() for frame in itertools.takewhile(lambda frame: frame.is_native, self.frames))


def parse_dump(data: bytes) -> list[SpyThread] | None:
    try:
        return msgspec.json.decode(data.decode(errors="replace"), type=list[SpyThread])
    except (msgspec.DecodeError, RecursionError):
        return None
