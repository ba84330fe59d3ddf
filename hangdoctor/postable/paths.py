"""The paths and addresses of open files. Only those that the verdict rests on stay."""

import re
from collections.abc import Iterator

from hangdoctor.model import Capture, MemberAddress, OpenFile, Snapshot, Socket
from hangdoctor.postable.names import Names

_OF_THE_SYSTEM = re.compile(
    r"(?:pipe|socket):\[\d+\]|anon_inode:\[?[\w-]+\]?"
    r"|/dev/(?:null|zero|u?random|tty\w*|pts/\d+|ptmx|fuse|kfd|nvidia[\w/-]*|dri/\w+|infiniband/\w+)"
)
_PATH_AT_THE_END = re.compile(r"(?<![^ ])[^ /]*/.*", re.S)
# RFC 1918, 4193, 6598 and 2544. Bundles of several hosts are joined by these.
_PRIVATE_ADDRESS = re.compile(
    r"(?:10|127|172\.(?:1[6-9]|2\d|3[01])|192\.168|169\.254|198\.18|100\.(?:6[4-9]|[7-9]\d|1[01]\d|12[0-7]))\."
    r"|\[(?:f[cde]|::1?\])"
)


def _awaited_files(snapshot: Snapshot) -> Iterator[OpenFile | None]:
    """Yield the files that something waits on, or holds a lock on."""
    for process in snapshot.processes:
        yield from (file for file in process.files if file.locked)
        yield from (sample.awaited_file for sample in process.samples)
        yield from (sample.file for task in process.tasks for sample in task.samples)
        for thread in process.threads:
            yield from (file for sample in thread.samples if sample.call for file in sample.call.files)


def _kept_members(capture: Capture, verdict_text: str) -> set[str]:
    """Return the addresses of the hosts that were read, and those of ranks that the verdict names."""
    members = {member.address for snapshot in capture.snapshots for member in snapshot.member_addresses}
    own = {address for snapshot in capture.snapshots for address in snapshot.machine.addresses}
    return own | {address for address in members if address in verdict_text}


def _files_of_frames(capture: Capture) -> set[str | None]:
    return {frame.file for snapshot in capture.snapshots for stack in snapshot.stacks for frame in stack}


class Paths:
    def __init__(self, capture: Capture, verdict_text: str, names: Names) -> None:
        awaited = {file for snapshot in capture.snapshots for file in _awaited_files(snapshot) if file}
        sockets = [file.socket for file in awaited if file.socket]
        addresses = (address for socket in sockets for address in (socket.local, socket.peer))
        # A log line that the verdict quotes may name any file, so being named is not enough.
        self._named = {name for name in {*(file.path for file in awaited), *addresses} if name and name in verdict_text}
        files = (file for snapshot in capture.snapshots for process in snapshot.processes for file in process.files)
        local_addresses = filter(None, (file.socket.local for file in files if file.socket))
        self._local_hosts = {address.rpartition(":")[0] for address in local_addresses}
        self._kept_members = _kept_members(capture, verdict_text)
        self._public = {"/proc", "/dev/shm", *_files_of_frames(capture)}
        self._names = names

    def path(self, path: str, owner: object) -> str:
        return path if path in self._named or _OF_THE_SYSTEM.fullmatch(path) else self._names.alias(path)

    def operation(self, what: str, gap: object) -> str:
        """Return what a gap says was not read. A path in it is cut like any other, unless the bundle has it anyway."""
        return _PATH_AT_THE_END.sub(lambda path: path[0] if path[0] in self._public else self.path(path[0], gap), what)

    def address(self, address: str, owner: Socket | MemberAddress) -> str:
        """Return an address, unless it is a stranger's on the internet, such as a client's."""
        if isinstance(owner, MemberAddress):
            return self._member_address(address)
        if owner.protocol == "unix":
            return self.path(address, owner)
        host, _, port = address.rpartition(":")
        is_the_jobs = address in self._named or host in self._local_hosts or _PRIVATE_ADDRESS.match(host)
        return address if is_the_jobs else f"{self._names.alias(host)}:{port}"

    def _member_address(self, address: str) -> str:
        """Return a rank's address, which has no port, or the alias that its host has in the address of a socket."""
        host = f"[{address}]" if ":" in address else address
        is_the_jobs = address in self._kept_members or host in self._local_hosts or _PRIVATE_ADDRESS.match(host)
        return address if is_the_jobs else self._names.alias(host)
