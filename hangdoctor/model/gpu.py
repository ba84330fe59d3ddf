"""What was seen of the GPUs and their driver."""

from typing import Literal

from hangdoctor.model.record import Record

HolderKind = Literal["compute", "graphics", "mps"]


class GpuSample(Record, frozen=True):
    at_s: float | None = None
    utilization: int | None = None
    memory_utilization: int | None = None
    power_w: float | None = None
    used_bytes: int | None = None
    nvlink_bytes: int | None = None
    clock_events: int | None = None
    temperature_c: int | None = None
    used_percent: int | None = None
    """The share of its memory in use, where the amount is not given."""


class GpuHolder(Record, frozen=True):
    """A row of the driver's process list."""

    reported_id: int
    """May be a PID of the host, a thread id, or a process that is gone."""
    pid: int | None = None
    gone: bool = False
    """The process has ended. That is known only where the id belongs to our PID namespace."""
    kind: HolderKind = "compute"
    name: str | None = None
    used_bytes: int | None = None
    utilization: int | None = None
    mig_uuid: str | None = None
    draws: bool = False
    """It is listed for graphics as well as for computing, as a desktop's programs are."""


class Gpu(Record, frozen=True):
    index: int
    uuid: str | None = None
    name: str | None = None
    bus_id: str | None = None
    minor: int | None = None
    total_bytes: int | None = None
    power_limit_w: float | None = None
    compute_mode: Literal["default", "exclusive", "prohibited"] | None = None
    mig: bool | None = None
    uncorrected_ecc: int | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    recovery_action: int | None = None
    fault: str | None = None
    """The driver's own word for a GPU that it cannot reach."""
    samples: tuple[GpuSample, ...] = ()
    holders: tuple[GpuHolder, ...] | None = None
    missing: dict[str, str] = {}
    """For each reading that is None, why."""


class Xid(Record, frozen=True):
    text: str
    code: int | None = None
    bus_id: str | None = None
    pid: int | None = None
    switch: bool = False
    """An NVSwitch SXid, whose numbers are a series of their own."""


class Driver(Record, frozen=True):
    version: str | None = None
    cuda: str | None = None
    gpus: tuple[Gpu, ...] = ()
    absent: str | None = None
    """Why there is nothing to ask: no library, or no driver loaded."""
    stalled_call: str | None = None
    stalled_gpu: int | None = None
    vendor: Literal["nvidia", "amd"] = "nvidia"
