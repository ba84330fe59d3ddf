"""Makes a capture of ranks on GPUs, with the threads that CUDA, NCCL and torch start in each.

on_gpus([IN_CUDA, PROXY], [ON_A_SOCKET], gpus=[COLD, IDLE])
"""

from msgspec.structs import replace

from hangdoctor.analysis.pipeline import analyse
from hangdoctor.model import Driver, Gpu, GpuHolder, GpuSample, OpenFile, Port, PortSample, Socket
from tests.unit import changes
from tests.unit.jobs import FUTEX, SAMPLES, job, on, process, waiter

FIRST_PID = 10
STARTED = ("?? libc.so.6", "?? libc.so.6")
SILENT = OpenFile("socket", "socket:[2]", 4, 2, socket=Socket("tcp", "connected", "10.0.0.1:4000", "10.0.0.2:80"))

SPINS = waiter(state="R")
"""On a line such as `if tensor:`, with no native stack."""
IN_CUDA = waiter(state="R", native=["?? libcuda.so.1", "cuStreamSynchronize libcuda.so.1", "?? libtorch_cuda.so"])
IN_BACKWARD = waiter("_engine_run_backward torch/autograd/graph.py", call=FUTEX)
ON_A_SOCKET = waiter(line=2, call=on("recvfrom", SILENT))
UNSEEN_SPINNER = waiter(line=0, state="R")


def native_thread(*frames, **more):
    """A whole stack with no Python in it, innermost first."""
    return waiter(line=0, native=[*frames, *STARTED], **{"state": "R"} | more)


def gpu(utilization=100, traffic=0, watts=100, limit=400):
    """A list gives one reading for each sample."""
    columns = (each if isinstance(each, list) else [each] * SAMPLES for each in (utilization, traffic, watts))
    samples = tuple(GpuSample(float(at), *row) for at, row in enumerate(zip(*columns, strict=True)))
    return Gpu(0, power_limit_w=limit, samples=samples)


COLD, HOT, IDLE, MIG = gpu(), gpu(traffic=60, watts=370), gpu(0, watts=60), gpu(None, None)


def port(*states, number=1, opened=True, **counters):
    """Over four seconds. Each counter has its first and last value."""
    folders = {
        name: "hw_counters" if name in ("local_ack_timeout_err", "rx_bytes") else "counters" for name in counters
    }
    samples = tuple(
        PortSample(4.0 * at, state, {f"{folders[name]}/{name}": values[at] for name, values in counters.items()})
        for at, state in enumerate(states or ("ACTIVE", "ACTIVE"))
    )
    return Port("mlx5_3", number, opened, samples)


BUSY_PORT = port(port_xmit_data=(10**12, 10**12 + 10**10))


def on_gpus(*ranks, gpus, files=(), **more):
    """Each rank is a list of threads. One alone is no rank."""
    size, libraries = len(ranks), ("libcuda.so.1", "libnccl.so.2")
    processes = (
        process(FIRST_PID + at, *threads, rank=(at, size) if size > 1 else None, libraries=libraries, files=files)
        for at, threads in enumerate(ranks)
    )
    held = (
        replace(each, index=at, holders=(GpuHolder(FIRST_PID + at, FIRST_PID + at, used_bytes=2**34),))
        for at, each in enumerate(gpus)
    )
    return job(*processes, driver=Driver(gpus=tuple(held)), **more)


def with_first_rank(capture, change):
    return changes.each_process(capture, lambda each: change(each) if each.pid == FIRST_PID else each)


def with_thread(capture, position, change):
    """Of the first rank."""

    def changed(record):
        return replace(record, threads=tuple(change(t) if at == position else t for at, t in enumerate(record.threads)))

    return with_first_rank(capture, changed)


def gist(capture):
    found = analyse(capture).conclusion
    return found.state, found.cause, found.culprit.rank
