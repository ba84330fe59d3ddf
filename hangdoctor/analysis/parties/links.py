"""The links between ranks on which data was sent and does not arrive, by NCCL's proxies and by the kernel's sockets."""

from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.analysis.job import Job, ProcessNode
from hangdoctor.analysis.job.communicators import (
    communicators_of,
    connection_of,
    has_failed,
    have_advanced,
    own_transfers,
    reached_step,
)
from hangdoctor.model import Socket
from hangdoctor.model.communicators import Communicator, Transfer

# Linux sends again after 0.2 s at the least, and then waits twice as long each time. Congestion seldom costs a third.
_LEAST_RETRIES = 3
# gloo and NCCL let the kernel choose both ports, and Linux by default chooses from here on.
_FIRST_EPHEMERAL_PORT = 32768


class BrokenLink(NamedTuple):
    sender: ProcessNode
    receiver: ProcessNode | None
    """None where it is not in the capture."""
    steps: int | None = None
    """How many more steps NCCL has handed to the network than the receiver has taken from it."""
    socket: Socket | None = None
    """The sender's connection, whose data is not acknowledged."""


class UnseenSender(NamedTuple):
    """A rank that was not read, and from which a rank that was read awaits data."""

    receiver: ProcessNode
    communicator: Communicator
    rank: int
    """Its number in that communicator."""


def _receives(procs: list[ProcessNode]) -> Iterator[tuple[ProcessNode, Communicator, Transfer]]:
    """Yield each receive for which a proxy awaits data from the network."""
    for proc in procs:
        for communicator in communicators_of(proc):
            waiting = (transfer for transfer in own_transfers(communicator) if transfer.waits_for == "network")
            yield from ((proc, communicator, transfer) for transfer in waiting if transfer.direction == "recv")


def _steps_under_way(procs: list[ProcessNode]) -> dict[tuple[ProcessNode, ProcessNode | None], int]:
    """Return, by sender and receiver, the steps that the one has sent and the other still waits for."""
    # Ranks are read one after another, so the steps of ranks that get on do not compare.
    procs = [proc for proc in procs if not have_advanced(proc) and not proc.main.has("halted")]
    sends = {
        (communicator.name, communicator.rank, transfer.peer, connection_of(transfer)): (proc, transfer)
        for proc in procs
        for communicator in communicators_of(proc)
        for transfer in own_transfers(communicator)
        if transfer.direction == "send"
    }
    steps: dict[tuple[ProcessNode, ProcessNode | None], int] = {}
    for receiver, communicator, receive in _receives(procs):
        if found := sends.get((communicator.name, receive.peer or 0, communicator.rank, connection_of(receive))):
            sender, send = found
            if receive.peer is not None and (missing := reached_step(send) - reached_step(receive)) > 0:
                steps[sender, receiver] = steps.get((sender, receiver), 0) + missing
    return steps


def _may_lead_to_a_rank(socket: Socket) -> bool:
    """Return whether a connection to a process that was not seen is like one between ranks, and not one to a server."""
    ports = ((address or "").rpartition(":")[2] for address in (socket.local, socket.peer))
    return all(port.isdecimal() and int(port) >= _FIRST_EPHEMERAL_PORT for port in ports)


def _unacknowledged(job: Job, procs: list[ProcessNode], has_unseen: bool) -> Iterator[BrokenLink]:
    members = set(procs)
    for proc in procs:
        sockets = (file.socket for file in proc.record.files if file.socket and file.socket.unsent)
        for socket in sockets:
            if socket.retries < _LEAST_RETRIES or socket.state == "connecting":
                continue
            peer = job.tcp_peer(proc, socket)
            is_to_a_member = peer in members and peer is not proc
            may_be_to_an_unseen_rank = peer is None and has_unseen and _may_lead_to_a_rank(socket)
            if is_to_a_member or may_be_to_an_unseen_rank:
                yield BrokenLink(proc, peer, socket=socket)


def _bytes_lost(link: BrokenLink) -> int:
    """Return how much of what was written to a connection its far end is not seen to have received."""
    if (near := link.socket) is None:
        return 0
    sockets = (file.socket for file in link.receiver.record.files if file.socket) if link.receiver else ()
    far = next((socket for socket in sockets if (socket.local, socket.peer) == (near.peer, near.local)), None)
    acknowledged = near.sent or 0
    return acknowledged + (near.unsent or 0) - ((far and far.received) or acknowledged)


def broken_links(job: Job, procs: list[ProcessNode], has_unseen: bool) -> list[BrokenLink]:
    """Return the broken links among these ranks; and with `has_unseen`, also those to ranks that were not read.

    A proxy stops at its first error, after which its sound links look dead too. So an error rules out every link.
    """
    if any(has_failed(communicator) for proc in procs for communicator in communicators_of(proc)):
        return []
    by_socket = sorted(_unacknowledged(job, procs, has_unseen), key=_bytes_lost)
    links = {(link.sender, link.receiver): link for link in by_socket}
    for ends, steps in _steps_under_way(procs).items():
        links[ends] = links.get(ends, BrokenLink(*ends))._replace(steps=steps)
    # Where one direction is cut, the other loses its acknowledgements. That is one link, and the cut one is kept.
    worst_last = sorted(links.values(), key=lambda link: (link.steps or 0, _bytes_lost(link)))
    return list({frozenset((link.sender, link.receiver)): link for link in worst_last}.values())


def unseen_senders(procs: list[ProcessNode]) -> list[UnseenSender]:
    seen = {(communicator.name, communicator.rank) for proc in procs for communicator in communicators_of(proc)}
    awaited = ((proc, communicator, receive.peer) for proc, communicator, receive in _receives(procs))
    known = (UnseenSender(proc, communicator, peer) for proc, communicator, peer in awaited if peer is not None)
    return [sender for sender in known if (sender.communicator.name, sender.rank) not in seen]


def address_of(proc: ProcessNode, communicator: Communicator, rank: int) -> str | None:
    """Return the IP address of a rank of one of the process's communicators."""
    members = (member for member in proc.host.snapshot.member_addresses if member.communicator == communicator.name)
    runs = ((member.address, run) for member in members for run in member.ranks if run[2] > 0)
    return next((address for address, run in runs if rank in range(*run)), None)
