"""The state and counters of the RDMA ports that a job has open, at both ends of the window.

Each counter is a query to the card's firmware, so a sick card can block the read.
"""

import contextlib
import os
import time
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from hangdoctor.knowledge.infiniband import COUNTERS
from hangdoctor.model import Gap, Port, PortSample, Process
from hangdoctor.observe import programs
from hangdoctor.observe.workers import Worker, unkillable_probes
from hangdoctor.system import procfs
from hangdoctor.system.child import Outcome
from hangdoctor.system.child_main import Operation

_OPERATION = "InfiniBand's counters"
_DEVICES = "/sys/class/infiniband"
_VERBS = "/sys/class/infiniband_verbs"


def open_devices(processes: Iterable[Process]) -> list[str]:
    """Return the verbs devices that the job has open, such as uverbs0."""
    paths = {file.path for process in processes if process.in_job for file in process.files}
    return sorted(os.path.basename(path) for path in paths if path.startswith("/dev/infiniband/uverbs"))


def _entries(folder: str) -> list[str]:
    with contextlib.suppress(OSError):
        return sorted(os.listdir(folder))
    return []


def read_ports(verbs: list[str], began: float) -> Iterator[Port | Operation]:
    yield Operation(_OPERATION)
    opened = {procfs.read(f"{_VERBS}/{name}/ibdev").strip() for name in verbs} - {""}
    devices = [device for device in _entries(_DEVICES) if device in opened or not opened]
    for device in devices:
        for number in filter(str.isdecimal, _entries(f"{_DEVICES}/{device}/ports")):
            yield Operation(_OPERATION)
            folder = f"{_DEVICES}/{device}/ports/{number}"
            # As in "4: ACTIVE". A counter that the card lacks reads "N/A (no PMA)".
            state = procfs.read(f"{folder}/state").partition(":")[2].strip()
            texts = {name: procfs.read(f"{folder}/{name}").strip() for name in COUNTERS}
            counters = {name: int(text) for name, text in texts.items() if text.isdecimal() and len(text) <= 20}
            sample = PortSample(round(time.monotonic() - began, 3), state or None, counters)
            yield Port(device, int(number), True if opened else None, (sample,))


class PortWatcher:
    """Reads the ports in a child of its own, so that a blocked read holds up no sample of the job."""

    def __init__(self, verbs: list[str], limit_s: float, deadline: float, began: float) -> None:
        self._arguments = verbs, began
        self._worker = Worker(programs.READER, limit_s, deadline)
        # A watchdog would otherwise leave one more child in the kernel at each check.
        is_stuck = _OPERATION in unkillable_probes().values()
        self._readings = [] if is_stuck else [self._worker.begin(read_ports, *self._arguments)]

    def stop(self) -> None:
        """Take the second reading, if the first came back whole."""
        if self._readings:
            self._readings.append(self._worker.submit(self._read_again))

    def _read_again(self) -> Outcome[Port]:
        return Outcome() if self._readings[0].result().gap() else self._worker.child.run(read_ports, *self._arguments)

    def result(self) -> tuple[tuple[Port, ...], list[Gap]]:
        outcomes = [reading.result() for reading in self._readings]
        ports: dict[tuple[str, int], Port] = {}
        for port in (port for outcome in outcomes for port in outcome.values):
            earlier = ports.get((port.device, port.number))
            ports[port.device, port.number] = replace(port, samples=(earlier.samples if earlier else ()) + port.samples)
        return tuple(ports.values()), [gap for outcome in outcomes if (gap := outcome.gap())]

    def close(self) -> None:
        self._worker.close()
