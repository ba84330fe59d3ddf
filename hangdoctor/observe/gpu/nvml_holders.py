"""The driver's list of processes on a GPU, and which of our processes each row means."""

import ctypes
import struct
from typing import Any

from msgspec.structs import replace

from hangdoctor.model import GpuHolder, HolderKind
from hangdoctor.observe.linux.containers import sees_every_process
from hangdoctor.system import procfs

LISTS: dict[HolderKind, str] = {"compute": "Compute", "graphics": "Graphics", "mps": "MPSCompute"}
_MOST_ROWS = 1024
_FILLER = 0xA5
_NO_MEMORY_FIGURE = (1 << 64) - 1
_MOST_PID = 1 << 22


def running_processes(nvml: Any, handle: object, kind: HolderKind) -> list[tuple[int, int | None]]:
    """Return the id and the used memory of each process in one of the driver's lists.

    Drivers 535.43 to 535.86 write 32-byte records under the symbol that means 24 elsewhere, and the binding then
    returns nonsense without an error. So the call is made directly, and the size is told from how much of a
    pre-filled buffer was written.
    """
    for suffix in ("_v3", "_v2", ""):
        try:
            function = nvml._nvmlGetFunctionPointer(f"nvmlDeviceGet{LISTS[kind]}RunningProcesses{suffix}")
            break
        except Exception:  # not always an NVMLError, in nvidia-ml-py 13.620
            if not suffix:
                raise
    count = ctypes.c_uint(_MOST_ROWS)
    buffer = ctypes.create_string_buffer(bytes([_FILLER]) * 32 * _MOST_ROWS, 32 * _MOST_ROWS)
    nvml._nvmlCheckReturn(function(handle, ctypes.byref(count), buffer))
    if not 0 < count.value <= _MOST_ROWS:
        return []
    written = len(buffer.raw.rstrip(bytes([_FILLER])))
    size = next((size for size in (16, 24) if written <= size * count.value), 32)
    rows = (struct.unpack_from("<I4xQ", buffer.raw, size * index) for index in range(count.value))
    return [(pid, None if used == _NO_MEMORY_FIGURE else used) for pid, used in rows if 0 < pid <= _MOST_PID]


def _uses_the_driver(pid: int) -> bool:
    task = procfs.live_task(pid)
    return procfs.has_a_gpu_open(task) or "/libcuda.so" in procfs.read(f"/proc/{task}/maps")


def resolved(holder: GpuHolder) -> GpuHolder:
    """Return the holder with its PID in our namespace."""
    # Drivers 535.113 to 560 report the thread that opened the driver, and older drivers the host's PID.
    pid = procfs.process_of(holder.reported_id)
    if sees_every_process():
        # With hidepid, other users' processes are missing from /proc although they run.
        return replace(holder, pid=pid, gone=pid is None and procfs.stat(1) is not None)
    return replace(holder, pid=pid if pid and _uses_the_driver(pid) else None)
