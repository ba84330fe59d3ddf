"""What a watchdog knows that one check cannot: which thread and counter did the work, and until when."""

from typing import Literal

from hangdoctor.model.record import Record

Trigger = Literal[
    "timeout",  # nothing has moved for the timeout
    "step",  # the step has not changed while something else moves
    "silence",  # declared progress is missing, but the job's own step moves, or none was ever declared
    "member",  # one process is hung while the rest of the job goes on
    "collective",  # a collective is about to time out
    "ended",  # the job has died
]
"""Why a watchdog writes a bundle."""


class StepSource(Record, frozen=True):
    """Something that changes with each of the job's steps, and that can be read without a capture."""

    kind: Literal["counter", "collectives", "requests"]
    host: str | None
    pid: int
    tid: int | None = None
    ident: int | None = None
    task: int | None = None
    """The address of the asyncio task whose frame has the counter."""
    depth: int = 0
    function: str = ""
    name: str = ""
    """`depth`, `function` and `name` find the counter, as in its `Value`."""
    lines: tuple[int, int] | None = None
    """The first and last line of the loop that the counter's frame was in."""


class Work(Record, frozen=True):
    """What a check of a healthy job showed."""

    host: str | None
    pid: int
    tid: int | None
    """The thread that did the work."""
    active: tuple[int, ...] = ()
    """The other threads of its process that ran or ticked meanwhile."""


class Silence(Record, frozen=True):
    """A sign of progress that the job's owner declared, and for how long it has been missing."""

    what: str
    seconds: float
    was_ever_seen: bool = True


class Slowdown(Record, frozen=True):
    """A pace that has fallen to half and stayed there."""

    usual_steps_per_s: float
    steps_per_s: float
    seconds: float
    """For how long it has been that slow."""


class History(Record, frozen=True):
    trigger: Trigger
    stood_s: float | None = None
    """None for a job that has died, where its last check was from before the stall."""
    work: Work | None = None
    step: StepSource | None = None
    value: int | None = None
    """The step counter's last value."""
    longest_pause_s: float | None = None
    """The longest time between two steps. Only where the timeout was learned from it."""
    silence: Silence | None = None
    """Declared progress that is missing without showing a hang. Where it shows one, it is the capture's `silence`."""
    member: int | None = None
    """The PID of the process that the trigger `member` is about."""
    exit_status: int | None = None
    """Of a job that has died under `run`. A negative one is a signal."""
