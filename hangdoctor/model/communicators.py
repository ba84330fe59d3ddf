"""NCCL's own communicators, as read from a rank's memory. Every rank here is a rank within the communicator."""

from typing import Literal

from hangdoctor.model.collectives import Runs
from hangdoctor.model.record import Record

Direction = Literal["send", "recv"]
TransferWait = Literal["network", "gpu", "flush"]


class Transfer(Record, frozen=True):
    """One direction of one channel of a call across the network, which NCCL's proxy has begun and not finished."""

    direction: Direction
    peer: int | None
    """None for a collective before NCCL 2.23, which does not record it."""
    channel: int
    operation: str
    """NCCL's name, such as AllReduce. SendRecv for a send or a receive; empty if it is not known."""
    number: int
    """From 0: a collective's place in `Communicator.total`, or a message's among those of its channel."""
    steps: int
    """The number of pieces in which NCCL moves it."""
    first_step: int
    """The connection's step at which it began. Both ends count alike."""
    moved: int
    """The steps handed to the network, or taken from it."""
    done: int
    waits_for: TransferWait
    """Over InfiniBand, a send also waits for `gpu` until its receiver has asked for the data."""
    relayed: bool = False
    """The proxy carries it for another process on its host, as with PXN."""


class LaunchedCall(Record, frozen=True):
    """A collective that NCCL has launched, whether or not it has ended."""

    operation: str
    """As in `Communicator.launches`."""
    elements: int
    """NCCL's count. For an AllGather or a Broadcast NCCL keeps only bytes, so the type is then int8."""
    dtype: str
    """NCCL's name in lower case, such as float32."""


class Communicator(Record, frozen=True):
    """One rank's part in a communicator, at one instant."""

    name: str
    """Its hash in 16 hexadecimal digits, the same on every rank. Empty if NCCL has not yet set it."""
    rank: int
    size: int
    device: int | None = None
    """The GPU's index among those that the process can see."""
    nvml_device: int | None = None
    forming: bool = False
    """Its ranks have not all met yet. Nothing below is read then."""
    launches: dict[str, int] | None = None
    """The collectives launched, by NCCL's name for each kind; a kind with none is left out. From NCCL 2.26.

    Sends, receives and replays of a CUDA graph are not counted. While a graph of its calls exists, NCCL may count a
    launch only once the GPU's stream has reached it.
    """
    unnamed_launches: tuple[int, ...] | None = None
    """In place of `launches`, for a release that is not known: the same counts, which compare but have no names."""
    total: int | None = None
    """The collectives launched, replays of a CUDA graph included. From NCCL 2.27, only those that use the proxy."""
    error: int | None = None
    """Its asynchronous ncclResult_t, or its proxy's: 0 for none, 2 a system error, 6 a remote error.

    NCCL 2.26 and 2.27 record no error for a transfer that fails, and only drop it.
    """
    aborted: bool | None = None
    transfers: tuple[Transfer, ...] | None = None
    """Empty over NVLink and shared memory, which need no proxy. A proxy stops at its first error."""
    last_calls: tuple[LaunchedCall, ...] | None = None
    """The newest collectives, oldest first and with none left out between them. From NCCL 2.27, which keeps 0 to 10."""


class MemberAddress(Record, frozen=True):
    """The IP address at which some ranks of a communicator told the others to reach them."""

    communicator: str
    address: str
    ranks: Runs
