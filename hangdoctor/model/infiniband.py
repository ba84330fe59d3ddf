"""What was seen of the ports of RDMA devices: InfiniBand, RoCE and the like."""

from hangdoctor.model.record import Record


class PortSample(Record, frozen=True):
    at_s: float
    state: str | None = None
    """The kernel's word, such as ACTIVE or DOWN."""
    counters: dict[str, int] = {}
    """By the kernel's names, in its units. They cover the whole host."""


class Port(Record, frozen=True):
    device: str
    number: int
    opened: bool | None = None
    """The job has this device open. None where it has some device open, and sysfs does not say which."""
    samples: tuple[PortSample, ...] = ()
