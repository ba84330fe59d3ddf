"""NVML, inside a worker. Each call is announced first, since any of them may never return."""

import ctypes
import functools
import struct
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

import pynvml
from msgspec.structs import replace

from hangdoctor.model import Driver, Gpu, GpuHolder, GpuSample, HolderKind
from hangdoctor.observe.linux.permissions import sees_every_process
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Operation

T = TypeVar("T")
Announced = Generator[Operation, None, T]
"""A call that yields its Operation and returns its result: use it with `yield from`."""

# These field ids are newer than the oldest supported binding.
_NVLINK_SENT, _NVLINK_RECEIVED, _RECOVERY_ACTION = 138, 139, 230
_ALL_LINKS = 0xFFFFFFFF
_NOT_FOUND, _UNKNOWN_ERROR = 6, 999
_FAULTS = {15: "GPU is lost", 16: "GPU requires a reset"}
_REASONS = {3: "not supported", 4: "no permission", 9: "the driver is not loaded", 12: "no NVIDIA driver is installed"}
_MODES: dict[int | None, Any] = {0: "default", 1: "exclusive", 2: "prohibited", 3: "exclusive"}
_UNION_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal")
_LISTS: dict[HolderKind, str] = {"compute": "Compute", "graphics": "Graphics", "mps": "MPSCompute"}
_MOST_ROWS = 1024
_FILLER = 0xA5
_NO_MEMORY_FIGURE = (1 << 64) - 1
_MOST_PID = 1 << 22
# Without persistence mode the driver starts up for each first client, which takes seconds a GPU.
_SLOW_START = 4

_handles: dict[int, object] = {}


class _Calls:
    """The calls about one GPU. A reading that fails is None, with its reason kept: it never becomes 0."""

    def __init__(self, index: int | None) -> None:
        self.index, self.handle = index, _handles.get(index or 0)
        self.missing: dict[str, str] = {}
        self.codes: dict[str, int | None] = {}

    def attempt(self, reading: str, name: str, call: Callable[[], T], patience: float = 1) -> Announced[T | None]:
        yield Operation(name if self.index is None else f"{name} on GPU {self.index}", patience)
        try:
            result = call()
        except Exception as error:  # the binding also raises errors that are not NVMLError
            code = self.codes[reading] = getattr(error, "value", None)
            self.missing[reading] = _FAULTS.get(code or 0) or _REASONS.get(code or 0) or str(error)
            return None
        self.missing.pop(reading, None)
        return result

    def get(self, reading: str, name: str, *arguments: object, patience: float = 1) -> Announced[Any]:
        return self.attempt(reading, name, lambda: getattr(pynvml, name)(*arguments), patience)

    def device(self, reading: str, *names: str, arguments: tuple[object, ...] = ()) -> Announced[Any]:
        """Return the result of the first of these calls that works. Drivers differ in what they export."""
        for name in names:
            if (result := (yield from self.get(reading, f"nvmlDeviceGet{name}", self.handle, *arguments))) is not None:
                return result
        return None

    def field(self, reading: str, number: int, scope: int = 0) -> Announced[int | None]:
        def call() -> int:
            # The call succeeds although a field fails, and the field then reads 0.
            (result,) = pynvml.nvmlDeviceGetFieldValues(self.handle, [(number, scope)])
            pynvml._nvmlCheckReturn(result.nvmlReturn)
            return int(getattr(result.value, _UNION_MEMBERS[result.valueType]))

        return self.attempt(reading, "nvmlDeviceGetFieldValues", call)

    def fault(self) -> str | None:
        return next((_FAULTS[code] for code in self.codes.values() if code in _FAULTS), None)

    def memory(self) -> Announced[Any]:
        """Return the GPU's memory figures. The call's first version counts the driver's own reserve as used."""
        newer = yield from self.get("memory", "nvmlDeviceGetMemoryInfo", self.handle, pynvml.nvmlMemory_v2)
        return newer or (yield from self.get("memory", "nvmlDeviceGetMemoryInfo", self.handle))


def _scaled(value: int | None) -> float | None:
    return None if value is None else value / 1000


def _sample(calls: _Calls, began: float) -> Announced[GpuSample]:
    rates = yield from calls.device("utilization", "UtilizationRates")
    memory = yield from calls.memory()
    sent = yield from calls.field("nvlink_bytes", _NVLINK_SENT, _ALL_LINKS)
    received = yield from calls.field("nvlink_bytes", _NVLINK_RECEIVED, _ALL_LINKS)
    return GpuSample(
        utilization=rates.gpu if rates else None,
        memory_utilization=rates.memory if rates else None,
        used_bytes=memory.used if memory else None,
        nvlink_bytes=None if sent is None or received is None else 1024 * (sent + received),
        power_w=_scaled((yield from calls.device("power_w", "PowerUsage"))),
        at_s=round(time.monotonic() - began, 3),
        clock_events=(
            yield from calls.device("clock_events", "CurrentClocksEventReasons", "CurrentClocksThrottleReasons")
        ),
        temperature_c=(yield from calls.device("temperature_c", "Temperature", "TemperatureV", arguments=(0,))),
    )


def _mig_slices(calls: _Calls) -> Announced[list[tuple[object, str | None]]]:
    """Return each slice's handle and UUID. An ordinary user may ask about a slice, but not about the whole GPU."""
    slices = []
    for slot in range((yield from calls.device("mig", "MaxMigDeviceCount")) or 0):
        if handle := (yield from calls.device("mig_slot", "MigDeviceHandleByIndex", arguments=(slot,))):
            slices.append((handle, (yield from calls.get("mig_uuid", "nvmlDeviceGetUUID", handle))))
    calls.missing.pop("mig_slot", None)
    return slices


def _utilization_by_pid(calls: _Calls) -> Announced[dict[int, int] | None]:
    since_us = int((time.time() - 1) * 1e6)
    rates = yield from calls.device("process_utilization", "ProcessUtilization", arguments=(since_us,))
    # Idle processes are left out, so no samples at all means that every process is idle.
    if calls.codes.get("process_utilization") in (0, _NOT_FOUND):
        del calls.missing["process_utilization"]
        return {}
    return None if rates is None else {rate.pid: rate.smUtil for rate in rates}


def _running_processes(handle: object, kind: HolderKind) -> list[tuple[int, int | None]]:
    """Return the id and the used memory of each process in one of the driver's lists.

    Drivers 535.43 to 535.86 write 32-byte records under the symbol that means 24 elsewhere, and the binding then
    returns nonsense without an error. So the call is made directly, and the size is told from how much of a
    pre-filled buffer was written.
    """
    for suffix in ("_v3", "_v2", ""):
        try:
            function = pynvml._nvmlGetFunctionPointer(f"nvmlDeviceGet{_LISTS[kind]}RunningProcesses{suffix}")
            break
        except Exception:  # not always an NVMLError, in nvidia-ml-py 13.620
            if not suffix:
                raise
    count = ctypes.c_uint(_MOST_ROWS)
    buffer = ctypes.create_string_buffer(bytes([_FILLER]) * 32 * _MOST_ROWS, 32 * _MOST_ROWS)
    pynvml._nvmlCheckReturn(function(handle, ctypes.byref(count), buffer))
    if not 0 < count.value <= _MOST_ROWS:
        return []
    written = len(buffer.raw.rstrip(bytes([_FILLER])))
    size = next((size for size in (16, 24) if written <= size * count.value), 32)
    rows = (struct.unpack_from("<I4xQ", buffer.raw, size * index) for index in range(count.value))
    return [(pid, None if used == _NO_MEMORY_FIGURE else used) for pid, used in rows if 0 < pid <= _MOST_PID]


def _uses_the_driver(pid: int) -> bool:
    task = procfs.live_task(pid)
    return procfs.has_a_gpu_open(task) or "/libcuda.so" in procfs.read(f"/proc/{task}/maps")


def _resolved(holder: GpuHolder) -> GpuHolder:
    """Return the holder with its PID in our namespace."""
    # Drivers 535.113 to 560 report the thread that opened the driver, and older drivers the host's PID.
    pid = procfs.process_of(holder.reported_id)
    if sees_every_process():
        # With hidepid, other users' processes are missing from /proc although they run.
        return replace(holder, pid=pid, gone=pid is None and procfs.stat(1) is not None)
    return replace(holder, pid=pid if pid and _uses_the_driver(pid) else None)


def _holders(calls: _Calls, mig: bool) -> Announced[tuple[GpuHolder, ...] | None]:
    devices = (yield from _mig_slices(calls)) if mig else [(calls.handle, None)]
    busy = yield from _utilization_by_pid(calls)
    holders: dict[int, GpuHolder] = {}
    for handle, uuid in devices:
        for kind, name in _LISTS.items():
            call = functools.partial(_running_processes, handle, kind)
            rows = yield from calls.attempt(f"{kind}_holders", f"nvmlDeviceGet{name}RunningProcesses", call)
            for pid, used in rows or ():
                first = holders.setdefault(pid, GpuHolder(pid, kind=kind, used_bytes=used, mig_uuid=uuid))
                if kind == "graphics" and first.kind != kind:
                    holders[pid] = replace(first, draws=True)
    # In a container the two calls may number the same process differently, and then no process may be read as idle.
    if busy is not None and busy.keys() <= holders.keys():
        busy = dict.fromkeys(holders, 0) | busy
    yield Operation("the processes on the GPUs")
    if "compute_holders" in calls.missing:
        return None
    return tuple(_resolved(replace(holder, utilization=(busy or {}).get(pid))) for pid, holder in holders.items())


def _describe(index: int, began: float) -> Iterator[Gpu | Operation]:
    calls = _Calls(index)
    handle = yield from calls.get("handle", "nvmlDeviceGetHandleByIndex", index, patience=_SLOW_START)
    if handle is None:
        # A dead GPU often answers "unknown error" here rather than "lost".
        dead = calls.codes["handle"] in (*_FAULTS, _UNKNOWN_ERROR)
        yield Gpu(index, fault=calls.missing["handle"] if dead else None, missing=calls.missing)
        return
    calls.handle = _handles[index] = handle
    bus = yield from calls.device("bus_id", "PciInfo")
    memory = yield from calls.memory()
    modes = yield from calls.device("mig", "MigMode")
    gpu = Gpu(
        index,
        uuid=(yield from calls.device("uuid", "UUID")),
        name=(yield from calls.device("name", "Name")),
        bus_id=bus.busId if bus else None,
        minor=(yield from calls.device("minor", "MinorNumber")),
        total_bytes=memory.total if memory else None,
        power_limit_w=_scaled((yield from calls.device("power_limit_w", "EnforcedPowerLimit"))),
        compute_mode=_MODES.get((yield from calls.device("compute_mode", "ComputeMode"))),
        mig=bool(modes[0]) if modes else None,
    )
    yield gpu
    gpu = replace(gpu, holders=(yield from _holders(calls, bool(gpu.mig))))
    yield gpu
    rows = yield from calls.device("remapped_rows", "RemappedRows")
    yield replace(
        gpu,
        samples=((yield from _sample(calls, began)),),
        uncorrected_ecc=(yield from calls.device("uncorrected_ecc", "TotalEccErrors", arguments=(1, 0))),
        remap_pending=bool(rows[2]) if rows else None,
        remap_failed=bool(rows[3]) if rows else None,
        recovery_action=(yield from calls.field("recovery_action", _RECOVERY_ACTION)),
        fault=calls.fault(),
        missing=calls.missing,
    )


def read_driver(began: float) -> Iterator[Driver | Gpu | Operation]:
    """Yield the driver, and then ever fuller records of each GPU. A later record replaces the earlier one."""
    calls = _Calls(None)
    yield from calls.get("driver", "nvmlInit", patience=_SLOW_START)
    if calls.missing:
        yield Driver(absent=calls.missing["driver"])
        return
    cuda = yield from calls.get("cuda", "nvmlSystemGetCudaDriverVersion_v2")
    version = yield from calls.get("version", "nvmlSystemGetDriverVersion")
    yield Driver(version, f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None)
    for index in range((yield from calls.get("count", "nvmlDeviceGetCount")) or 0):
        yield from _describe(index, began)


def read_samples(began: float) -> Iterator[Gpu | Operation]:
    for index in _handles:
        calls = _Calls(index)
        sample = yield from _sample(calls, began)
        yield Gpu(index, samples=(sample,), fault=calls.fault())
