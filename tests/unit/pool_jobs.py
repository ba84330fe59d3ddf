"""Makes captures of jobs on a Ray cluster: `on_ray(driver(A), worker(11, runs=A))`."""

from msgspec.structs import replace

from hangdoctor.model import PoolDemand, PoolMember, PoolResource, PoolStatus, PoolTask, PoolWork, SystemCall
from tests.unit.jobs import FUTEX, job, on, process, waiter

A, B = PoolTask("a"), PoolTask("b")
POLL = SystemCall("futex", timed=True, expires_s=1)
COMPUTES = {"state": "R", "counts": True}
ON_A_SOCKET = {"call": on("recvfrom"), "native": ["recv libc.so.6"]}


def _in_ray(function):
    return f"{function} site-packages/ray/_private/worker.py"


def gets(*tasks, function="get_objects", **work):
    return waiter(_in_ray(function), call=POLL, wakes=True, work=PoolWork("ray", tasks, **work))


def driver(*tasks, **how):
    return process(1, gets(*tasks, **how), pool=PoolMember("ray", "client", "01"))


def worker(pid, runs=None, thread=None, actor=None, in_job=True, **doing):
    if thread is None and runs:
        thread = waiter(line=pid, work=PoolWork("ray", serves=True, runs=(runs,)), **doing)
    thread = thread or waiter(_in_ray("main_loop"), call=FUTEX, work=PoolWork("ray", serves=True))
    return process(pid, thread, parent=2, in_job=in_job, pool=PoolMember("ray", "worker", "01", actor))


def status(*demands, nodes=1, used=2, **more):
    wanted = tuple(PoolDemand((each,)) for each in demands)
    return PoolStatus("ray", nodes, resources=(PoolResource("CPU", 2, used),), demands=wanted, **more)


def on_ray(*processes, says=status(), **more):  # noqa: B008 (immutable)
    raylet = process(2, waiter(line=0, state="R"), pool=PoolMember("ray", "node"))
    raylet = replace(raylet[0], python=None), raylet[1]
    return job(raylet, *processes, pools=(says,) if says else (), **more)


ONE_CPU = {"CPU": 1.0}
STARTING = process(12, waiter(state="R"), parent=2)

ENDINGS = {
    "nobody_runs_it": (on_ray(driver(A), worker(11)), "unknown", "unknown"),
    "on_another_node": (on_ray(driver(A), worker(11), says=status(nodes=2)), "unknown", "unknown"),
    "worker_starts": (on_ray(driver(A), STARTING, says=status(ONE_CPU)), "unknown", "unknown"),
}
