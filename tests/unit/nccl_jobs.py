"""Makes a capture of ranks that call NCCL themselves, with their communicators and the sockets between them.

engine([part(AllReduce=6)], [part(AllReduce=5)], threads={1: ON_A_SOCKET})
"""

from msgspec.structs import replace

from hangdoctor.model import Driver, OpenFile, Socket, Value
from hangdoctor.model.communicators import Communicator, LaunchedCall, Transfer
from tests.unit.changes import each_process
from tests.unit.gpu_jobs import FIRST_PID, MIG
from tests.unit.jobs import SAMPLES, job, on, process, waiter

LAUNCHER = 1
IN_CUDA = waiter(state="R", native=["?? libcuda.so.1", "cuStreamSynchronize libcuda.so.1"])
FORMS = waiter(call=on("futex"), native=["ncclCommInitRank libnccl.so.2"])


def part(name="aa", last=None, transfers=(), error=0, aborted=False, among=None, **launches):
    """`last` lists the newest calls as (operation, elements). `among` has the job's ranks, if not all are members."""
    calls = last and tuple(LaunchedCall(operation, count, "float32") for operation, count in last)
    fields = {"launches": launches, "total": sum(launches.values()), "transfers": tuple(transfers), "last_calls": calls}
    return Communicator(name, 0, 0, error=error, aborted=aborted, **fields), among


def changed(built, **fields):
    return replace(built[0], **fields), built[1]


def forming(name="aa"):
    return Communicator(name, 0, 0, forming=True), None


def send(peer, moved=2, waits_for="gpu", operation="AllReduce", number=4, **more):
    done = moved if waits_for == "gpu" else 0
    return Transfer("send", peer, 0, operation, number, 8, 100, moved, done, waits_for, **more)


def recv(peer, moved=2, waits_for="network", operation="AllReduce", number=4, **more):
    done = moved if waits_for == "network" else 0
    return Transfer("recv", peer, 0, operation, number, 8, 100, moved, done, waits_for, **more)


def ring(size, cut=None, **more):
    """Each rank's communicator, in its fifth all-reduce. The rank `cut` has sent more than the next has received."""
    sends = [send((rank + 1) % size, *((4, "network") if rank == cut else ())) for rank in range(size)]
    return [[part(AllReduce=5, transfers=[sends[rank], recv((rank - 1) % size)], **more)] for rank in range(size)]


def connection(rank, peer, **counters):
    """One end of the connection between two ranks."""
    local, far = f"10.0.0.{rank}:{40000 + peer}", f"10.0.0.{peer}:{40000 + rank}"
    socket = Socket("tcp", "connected", local, far, **counters)
    return OpenFile("socket", f"socket:[{rank}{peer}]", 20 + peer, 100 * rank + peer, socket=socket)


def cut_sockets(sender, receiver, retries=5):
    """The `record` of two ranks between which nothing is acknowledged."""
    files = {sender: connection(sender, receiver, unsent=4096, retries=retries), receiver: connection(receiver, sender)}
    return {rank: {"files": (file,)} for rank, file in files.items()}


def _placed(parts, rank, size):
    members = [list(among or range(size)) for _, among in parts]
    pairs = zip(parts, members, strict=True)
    return tuple(
        replace(built, rank=among.index(rank), size=len(among), nvml_device=rank) for (built, _), among in pairs
    )


def with_communicators(capture, *ranks, earlier=None):
    """Gives each rank its list of `part`s, or None if they were not read. `earlier` has the first sample's, by rank."""

    def change(record):
        rank = record.pid - FIRST_PID
        if rank < 0 or ranks[rank] is None:
            return record
        readings = [(earlier or {}).get(rank, ranks[rank]), *[ranks[rank]] * (SAMPLES - 1)]
        pairs = zip(record.samples, readings, strict=True)
        samples = tuple(replace(sample, communicators=_placed(parts, rank, len(ranks))) for sample, parts in pairs)
        return replace(record, samples=samples, nccl=record.nccl or "2.30.7")

    return each_process(capture, change)


def engine(*ranks, threads=None, record=None, seen=None, earlier=None, **snapshot):
    """A launcher and its workers, of which no variable gives the ranks. `seen` lists those in the capture."""
    workers = (
        process(
            FIRST_PID + rank,
            (threads or {}).get(rank, IN_CUDA),
            **{"parent": LAUNCHER, "libraries": ("libcuda.so.1", "libnccl.so.2")} | (record or {}).get(rank, {}),
        )
        for rank in (range(len(ranks)) if seen is None else seen)
    )
    capture = job(process(LAUNCHER, waiter(call=on("wait4"))), *workers, driver=Driver(gpus=(MIG,)), **snapshot)
    return with_communicators(capture, *ranks, earlier=earlier)


def on_own_hosts(capture):
    """Moves each rank to a host of its own, called node0 and so on."""
    (host,) = capture.snapshots
    workers = (record for record in host.processes if record.pid != LAUNCHER)
    hosts = (replace(host, host=f"node{record.pid - FIRST_PID}", processes=(record,)) for record in workers)
    return replace(capture, snapshots=tuple(hosts))


def at_step(capture, *steps):
    def change(record):
        if record.pid == LAUNCHER:
            return record
        (thread,), values = record.threads, (Value(0, "step", "int", number=steps[record.pid - FIRST_PID]),)
        samples = tuple(replace(sample, values=values) for sample in thread.samples)
        return replace(record, threads=(replace(thread, samples=samples),))

    return each_process(capture, change)


def one_process(*parts):
    """A process that drives a GPU for each of these parts of one communicator."""
    placed = tuple(replace(built, rank=rank, size=len(parts)) for rank, (built, _) in enumerate(parts))
    return job(process(FIRST_PID, IN_CUDA, sample={"communicators": placed}), driver=Driver(gpus=(MIG,)))


SKIPS = [[part(AllReduce=4), part("bb", AllGather=3 if rank == 2 else 4)] for rank in range(3)]
ENDINGS = {
    "all_launched": (engine(*[[part(AllReduce=5, last=[("AllReduce", 8)])]] * 2), "hung", "transport"),
    "broken_link": (engine(*ring(3, cut=1)), "hung", "transport"),
    "call_skipped": (at_step(engine(*SKIPS), 3, 3, 3), "hung", "rank_mismatch"),
    "gpus_differ": (one_process(part(AllReduce=5), part(AllReduce=4)), "hung", "rank_mismatch"),
    "other_unique_id": (
        engine([forming()], [forming("bb")], [forming()], threads=dict.fromkeys(range(3), FORMS)),
        "hung",
        "rendezvous",
    ),
}
