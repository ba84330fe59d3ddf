"""What the readings of an RDMA port say. Its counters cover the whole host, storage and other jobs included."""

from hangdoctor.knowledge import infiniband, thresholds
from hangdoctor.model import Port


def name_of(port: Port) -> str:
    """Return the port's name as NCCL_IB_HCA writes it."""
    return f"{port.device}:{port.number}"


def rise(port: Port, counter: str) -> int:
    """Return by how much a counter rose over the window; 0 if it was reset."""
    counts = [sample.counters[counter] for sample in port.samples if counter in sample.counters]
    return max(0, counts[-1] - counts[0]) if counts else 0


def transferred_bytes(port: Port) -> int:
    """Return the bytes moved over the window; 0 if keep-alives and management could explain them."""
    moved = sum(rise(port, counter) * size for counter, size in infiniband.BYTES_PER_COUNT.items())
    seconds = port.samples[-1].at_s - port.samples[0].at_s if port.samples else 0
    return moved if moved > thresholds.PORT_BYTES_PER_S * seconds else 0


def is_down(port: Port) -> bool:
    return bool(port.samples) and port.samples[-1].state not in (infiniband.ACTIVE, None)
