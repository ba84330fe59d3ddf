"""Pools of workers that a scheduler feeds, such as Ray's and Dask's: who runs and awaits which task."""

from typing import Literal

from hangdoctor.model.record import Record

PoolPart = Literal["client", "worker", "node", "daemon"]
"""`node` is the daemon that starts one node's workers."""


class PoolTask(Record, frozen=True):
    id: str
    actor: str | None = None
    """The id of the actor whose method it is."""


class PoolWork(Record, frozen=True):
    """A thread's dealings with a pool, in one sample."""

    pool: str
    """The library's name."""
    awaits: tuple[PoolTask, ...] = ()
    awaits_more: bool = False
    """The list was cut short."""
    serves: bool = False
    """It is a thread that runs the pool's tasks."""
    runs: tuple[PoolTask, ...] = ()
    taken: int | None = None
    """How many tasks its worker has been given so far."""
    slots: int | None = None
    """How many tasks its worker can run at once."""


class PoolMember(Record, frozen=True):
    """A process's place in a pool."""

    pool: str
    part: PoolPart
    job: str | None = None
    """Several jobs may share the pool."""
    actor: str | None = None

    @property
    def is_daemon(self) -> bool:
        return self.part in ("node", "daemon")


class PoolResource(Record, frozen=True):
    name: str
    total: float
    used: float
    reserved: float = 0
    """Set aside for placement groups, and not in use."""


class PoolDemand(Record, frozen=True):
    """Work that the scheduler has not placed."""

    bundles: tuple[dict[str, float], ...]
    strategy: str | None = None
    """Only a placement group has one."""
    in_group: bool = False
    """It draws on what a placement group has reserved."""


class PoolStatus(Record, frozen=True):
    """The scheduler's own latest account of its cluster."""

    pool: str
    nodes: int
    starting_nodes: int = 0
    resources: tuple[PoolResource, ...] = ()
    demands: tuple[PoolDemand, ...] = ()
    age_s: float | None = None
