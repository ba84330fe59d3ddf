"""When each rank came to its recent collectives, where its threads spent the window, and the verdict's word on that."""

from typing import Literal

from msgspec import Struct

from hangdoctor.model.record import Record


class Arrivals(Record, frozen=True):
    """When one rank made its recent calls in one backend of a group. With NCCL, that is when its CPU queued them."""

    group: str
    backend: str
    read_at: float
    """The time of day on the rank's host."""
    first: int = 0
    """The sequence number of the first call in `ages_us`."""
    ages_us: tuple[int | None, ...] = ()
    """For each sequence number in turn, how long before `read_at` the call was made. None if it has no entry."""
    has_transfers: bool = False
    """The rank has also made sends or receives there. gloo does not record those (torch 2.13)."""


class RankWaiting(Struct, frozen=True):
    """Ranks that spend about the same share of their time waiting for the others."""

    ranks: tuple[int, ...]
    share: float


class Lateness(Struct, frozen=True, kw_only=True):
    """The ranks that keep coming late to a group's collectives, on the CPU's side."""

    ranks: tuple[int, ...]
    share: float
    """The share of the job's time for which only those ranks were missing."""
    span_s: float
    calls: int
    """How many collectives there were in that span."""
    group: str
    read_from: Literal["records", "stacks"]
    """`stacks` where the hosts' clocks could not be compared, so that the times of the calls did not tell."""
    waiting: tuple[RankWaiting, ...]
