"""The descriptor behind a stream, a protocol or a transport."""

import contextlib
from collections.abc import Iterable

from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.cpython.state.classes import Classes
from hangdoctor.observe.memory.reader import Unreadable

# The attributes that lead to a descriptor in asyncio's streams, and in uvicorn, aiohttp, anyio and websockets.
_TOWARDS = ("_transport", "transport", "_protocol", "protocol", "_ssl_protocol", "_writer", "_pipe")
_MOST_OBJECTS = 24
# Where io_watcher.fd is in a uv_stream_t, whose layout is fixed for libuv 1.x.
_UV_STREAM_FD = 184


def _of_uvloop(objects: Objects, transport: int) -> int | None:
    """Return a uvloop transport's descriptor. Its libuv handle is the field whose first word points back to it."""
    for handle in objects.fields(transport):
        if objects.memory.read_some(handle, 8) == transport.to_bytes(8, "little"):
            return objects.memory.integer(handle + _UV_STREAM_FD)
    return None


def _is_part_of_tls(kind: str) -> bool:
    return kind.startswith("uvloop.") and kind.endswith(("Transport", "SSLProtocol"))


def descriptor_behind(objects: Objects, classes: Classes, starts: Iterable[int]) -> int | None:
    pending = list(starts)[:_MOST_OBJECTS]
    for address in pending:
        with contextlib.suppress(Unreadable):
            kind, own = objects.type_name(address), classes.attributes(address)
            if kind == "socket":
                return objects.memory.integer(address + objects.header)
            if isinstance(fd := objects.number(own.get("_sock_fd") or own.get("_fileno") or 0), int):
                return fd
            following = [own[name] for name in _TOWARDS if name in own]
            if _is_part_of_tls(kind):
                if "SSL" not in kind:
                    return _of_uvloop(objects, address)
                following = [field for field in objects.fields(address) if _is_part_of_tls(objects.type_name(field))]
            pending += [link for link in following if link not in pending][: 2 * _MOST_OBJECTS - len(pending)]
    return None
