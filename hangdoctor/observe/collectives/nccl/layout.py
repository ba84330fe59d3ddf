"""Where a build of NCCL keeps the fields that are read. Every number is an offset or a size in bytes."""

import functools
import struct
from typing import NamedTuple

import msgspec

from hangdoctor.knowledge.toml import own_file

MAGIC = struct.pack("<Q", 0x0280028002800280)
"""The first and the last word of a communicator, from NCCL 2.21. Destroying it wipes both."""
OPERATIONS = ("Broadcast", "Reduce", "AllGather", "ReduceScatter", "AllReduce")
"""The first values of ncclFunc_t."""


class ProxyLayout(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Of struct ncclProxyState, and of the total that numbers its operations."""

    shared: int
    """The communicator's `sharedRes`."""
    total: int
    """Those resources' `collOpCount`."""
    state: int
    """The communicator's `proxyState`."""
    abort_flag: int
    """The communicator's `abortFlag`."""
    addresses: int
    """The state's `peerAddresses`."""


class TransferLayout(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Of struct ncclProxyArgs, which is an operation, and of the ncclProxySubArgs that are its parts."""

    active: int
    """The proxy state's `progressState.active`."""
    progress: int
    """An operation's `progress`, which follows its parts."""
    number: int
    """Its `opCount`."""
    next: int
    part_size: int
    channel: int
    peer: int
    first_step: int
    """A part's `base`."""
    collectives_have_peer: bool = True
    """Before 2.23, a collective has its root in that field."""


class PlanLayout(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Of struct ncclKernelPlan, which holds the calls of one launch."""

    queue: int
    """The communicator's `callbackQueue`."""
    tasks: int
    """A plan's `collTaskQueue`."""


class Layout(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Of struct ncclComm. A part that is None is not read."""

    size: int
    rank: int
    proxy: ProxyLayout | None = None
    launches: int | None = None
    """`seqNumber`."""
    unnamed_launches: int | None = None
    """Six words that hold `seqNumber`, which a search cannot place more exactly."""
    transfers: TransferLayout | None = None
    plans: PlanLayout | None = None
    releases: tuple[str, ...] = ()
    """Those on which it was checked. Empty if it was only searched for in the job's memory."""


class Library(NamedTuple):
    """What has been learnt of one libnccl. These are hints: what they lead to is checked on each use."""

    release: str | None
    """None if the file is not NCCL after all."""
    list_at: int | None = None
    """From the library's start, the static pointer to RAS's array of communicators."""
    layout: Layout | None = None


Libraries = dict[tuple[str, int], Library]
"""By the file's device and inode."""


def release_numbers(release: str) -> tuple[int, ...]:
    return tuple(map(int, release.split(".")))


@functools.cache
def known_layouts() -> list[Layout]:
    return msgspec.convert(own_file("observe/collectives/nccl/layouts.toml")["layout"], list[Layout])


def known_layout(release: str, size: int) -> Layout | None:
    """Return the layout that was checked on a release with the same first two numbers and a structure of that size."""
    series = release_numbers(release)[:2]
    alike = (layout for layout in known_layouts() if layout.size == size)
    return next((layout for layout in alike if series in (release_numbers(name)[:2] for name in layout.releases)), None)
