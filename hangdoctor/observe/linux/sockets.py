"""A socket's peer and counters, from the kernel's sock_diag, which neither wakes the job nor takes its data."""

import contextlib
import socket
import struct
import time
from collections.abc import Iterator
from typing import Literal

from msgspec.structs import replace

from hangdoctor.model import Socket, SocketState
from hangdoctor.system import procfs
from hangdoctor.system.libc import LIBC, last_error

_NETLINK_SOCK_DIAG, _BY_FAMILY, _DUMP_REQUEST = 4, 20, 0x301
_CLONE_NEWNET = 0x40000000
_TCP_INFO, _UNIX_NAME, _UNIX_PEER, _UNIX_QUEUES, _UNIX_SHUTDOWN = 2, 0, 2, 4, 6
_SHOW_NAME_PEER_AND_QUEUES = 0x15
_BOTH_WAYS = b"\x03"
_ALL_BUT_TIME_WAIT = 0xFFFFFFFF & ~(1 << 6)
_STATES: dict[int, SocketState] = {
    1: "connected",
    2: "connecting",
    7: "closed",
    8: "closed by its peer",
    10: "listening",
}
_PROTOCOLS: dict[int, Literal["tcp", "udp"]] = {socket.IPPROTO_TCP: "tcp", socket.IPPROTO_UDP: "udp"}
_FRESH_S = 0.2

_tables: dict[str, tuple[float, dict[int, Socket]]] = {}


def sockets_of(pid: int, fresh: bool = False) -> dict[int, Socket]:
    """Return every socket in the process's network namespace, by inode."""
    namespace = procfs.link(f"/proc/{pid}/ns/net")
    read_at, table = _tables.get(namespace, (0.0, {}))
    if time.monotonic() - read_at > (0.01 if fresh else _FRESH_S):
        try:
            # A netlink socket stays in the namespace where it was made.
            with in_network_of(pid):
                diag = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG)
            with diag:
                internet, local = list(_internet_sockets(diag)), dict(_unix_sockets(diag))
        except OSError:
            internet, local = list(_listed_sockets(pid)), {}
        inodes = {(end.local, end.peer): inode for inode, end in internet}
        table = local | {inode: replace(end, peer_inode=inodes.get((end.peer, end.local))) for inode, end in internet}
        _tables[namespace] = time.monotonic(), table
    return table


@contextlib.contextmanager
def in_network_of(pid: int) -> Iterator[None]:
    """Enter the process's network namespace for a while. That takes root, unless the namespace is our own."""
    if procfs.link(f"/proc/{pid}/ns/net") == procfs.link("/proc/self/ns/net"):
        yield
        return
    with open("/proc/self/ns/net") as ours, open(f"/proc/{pid}/ns/net") as theirs:
        if LIBC.setns(theirs.fileno(), _CLONE_NEWNET):
            raise last_error()
        try:
            yield
        finally:
            LIBC.setns(ours.fileno(), _CLONE_NEWNET)


def _dump(diag: socket.socket, request: bytes, header_size: int) -> Iterator[tuple[bytes, dict[int, bytes]]]:
    """Yield the header and the attributes of each socket in sock_diag's reply."""
    diag.send(struct.pack("=IHHII", 16 + len(request), _BY_FAMILY, _DUMP_REQUEST, 0, 0) + request)
    while True:
        data, start = diag.recv(1 << 16), 0
        while start < len(data):
            length, kind = struct.unpack_from("=IH", data, start)
            if kind != _BY_FAMILY:
                return
            attributes, position = {}, start + 16 + header_size
            while position + 4 <= start + length:
                size, name = struct.unpack_from("=HH", data, position)
                attributes[name] = data[position + 4 : position + size]
                position += max(4, size + 3 & ~3)
            yield data[start + 16 : start + 16 + header_size], attributes
            start += length + 3 & ~3


def _address(raw: bytes, port: int) -> str:
    if len(raw) == 16 and not raw.startswith(bytes(10) + b"\xff\xff"):
        return f"[{socket.inet_ntop(socket.AF_INET6, raw)}]:{port}"
    return f"{socket.inet_ntoa(raw[-4:])}:{port}"


def _with_counters(connection: Socket, tcp_info: bytes, unsent: int) -> Socket:
    since_sent, since_received = struct.unpack_from("=I4xI", tcp_info, 44)
    sent, received = struct.unpack_from("=QQ", tcp_info, 120)
    silent_s = min(since_sent, since_received) / 1000 if connection.state != "connecting" else None
    unanswered = received > 0 and (not sent or since_received < since_sent)
    # Data that cannot even leave the host counts as probes. A peer that only does not read answers each probe.
    retransmits, probes = tcp_info[2:4]
    connection = replace(connection, received=received, sent=sent, unsent=unsent, retries=max(retransmits, probes))
    return replace(connection, silent_s=silent_s, unanswered=unanswered)


def _internet_sockets(diag: socket.socket) -> Iterator[tuple[int, Socket]]:
    for family, width in ((socket.AF_INET, 4), (socket.AF_INET6, 16)):
        for protocol, name in _PROTOCOLS.items():
            request = struct.pack("=BBBxI48x", family, protocol, 1 << _TCP_INFO - 1, _ALL_BUT_TIME_WAIT)
            for row, attributes in _dump(diag, request, 72):
                local_port, peer_port, local, peer = struct.unpack_from("!HH16s16s", row, 4)
                unread, unsent, _, inode = struct.unpack_from("=IIII", row, 56)
                far = _address(peer[:width], peer_port) if peer_port else None
                near = _address(local[:width], local_port)
                end = Socket(name, _STATES.get(row[1], "closing"), near, far, unread=unread)
                tcp_info = attributes.get(_TCP_INFO, b"")
                yield inode, _with_counters(end, tcp_info, unsent) if peer_port and len(tcp_info) >= 136 else end


def _unix_sockets(diag: socket.socket) -> Iterator[tuple[int, Socket]]:
    request = struct.pack("=B3xIII8x", socket.AF_UNIX, 0xFFFFFFFF, 0, _SHOW_NAME_PEER_AND_QUEUES)
    for row, attributes in _dump(diag, request, 16):
        name, peer = attributes.get(_UNIX_NAME), attributes.get(_UNIX_PEER)
        state = "closed by its peer" if attributes.get(_UNIX_SHUTDOWN) == _BOTH_WAYS else _STATES.get(row[2])
        path = procfs.decode(name.rstrip(b"\0").replace(b"\0", b"@")) if name else None
        peer_inode = int.from_bytes(peer, "little") if peer else None
        unread = int.from_bytes(attributes.get(_UNIX_QUEUES, b"")[:4], "little")
        yield int.from_bytes(row[4:8], "little"), Socket("unix", state, path, peer_inode=peer_inode, unread=unread)


def _listed_sockets(pid: int) -> Iterator[tuple[int, Socket]]:
    """Yield the TCP sockets from /proc/PID/net, which has their addresses but no counters."""

    def address(text: str) -> str:
        host, _, port = text.partition(":")
        words = [int(host[start : start + 8], 16) for start in range(0, len(host), 8)]
        return _address(struct.pack(f"={len(words)}I", *words), int(port, 16))

    for name in ("tcp", "tcp6"):
        for row in map(str.split, procfs.read(f"/proc/{pid}/net/{name}").splitlines()[1:]):
            peer = None if row[2].endswith(":0000") else address(row[2])
            yield int(row[9]), Socket("tcp", _STATES.get(int(row[3], 16), "closing"), address(row[1]), peer)
