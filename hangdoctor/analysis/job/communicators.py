"""What one process's readings of NCCL's communicators say."""

from itertools import chain

from hangdoctor.analysis.job.nodes import ProcessNode
from hangdoctor.model.communicators import Communicator, Transfer

MESSAGE = "SendRecv"
"""The operation of a transfer that is a send or a receive, and no part of a collective."""


def communicators_of(proc: ProcessNode) -> tuple[Communicator, ...]:
    """Return the last reading of a living process's communicators, less those that have no other rank."""
    if not proc.communicator_readings or proc.dead:
        return ()
    return tuple(communicator for communicator in proc.communicator_readings[-1] if communicator.size > 1)


def counts_of(communicator: Communicator) -> dict[str | int, int] | None:
    """Return the launches of each kind of collective. Where the kinds have no names, their keys are numbers."""
    if communicator.launches is not None:
        return dict(communicator.launches.items())
    if communicator.unnamed_launches is not None:
        return dict(enumerate(communicator.unnamed_launches))
    return None


def own_transfers(communicator: Communicator) -> list[Transfer]:
    """Return a rank's open transfers, less those that its proxy carries for another rank of its host."""
    return [transfer for transfer in communicator.transfers or () if not transfer.relayed]


def has_failed(communicator: Communicator) -> bool:
    return bool(communicator.error or communicator.aborted)


def _counters(communicator: Communicator) -> dict[object, int]:
    """Return the numbers that were read and that only work can raise."""
    counters: dict[object, int] = {}
    if (counts := counts_of(communicator)) is not None:
        counters["launches"] = sum(counts.values())
    if communicator.total is not None:
        counters["total"] = communicator.total
    for transfer in communicator.transfers or ():
        counters[transfer.direction, connection_of(transfer), transfer.peer] = reached_step(transfer)
    return counters


def connection_of(transfer: Transfer) -> tuple[int, bool]:
    """Return what tells apart the connections from one rank to another. Messages have their own on each channel."""
    return transfer.channel, transfer.operation == MESSAGE


def reached_step(transfer: Transfer) -> int:
    """Return how many steps one end has moved over its connection in all. Both ends count alike."""
    return transfer.first_step + transfer.moved


def advancing(proc: ProcessNode) -> set[str]:
    """Return the names of the communicators in which the process launched, or its proxy moved data, while watched."""
    earliest: dict[object, int] = {}
    names = set()
    for communicator in chain.from_iterable(proc.communicator_readings):
        for key, count in _counters(communicator).items():
            if count > earliest.setdefault((communicator.name, communicator.rank, key), count):
                names.add(communicator.name)
    return names


def have_advanced(proc: ProcessNode) -> bool:
    return bool(advancing(proc))


def is_forming(proc: ProcessNode) -> bool:
    """Return whether each reading found the process with a communicator whose ranks have not all met."""
    readings = proc.communicator_readings
    return bool(readings) and all(any(part.forming for part in reading) for reading in readings)


def awaits_its_gpu(transfers: list[Transfer]) -> bool:
    """Return whether there are transfers, and the rank's GPU has not begun any of them.

    NCCL's proxy takes up a call at its launch, and receives before the kernel has started (2.30.7). So data that has
    arrived and lies untouched shows it; an empty receive does not.
    """
    sends = [transfer for transfer in transfers if transfer.direction == "send"]
    has_begun = any(transfer.done for transfer in transfers) or any(send.moved for send in sends)
    has_data_waiting = any(transfer.direction == "recv" and transfer.waits_for == "gpu" for transfer in transfers)
    return has_data_waiting and not has_begun
