"""Waits for the GPU. With NCCL a collective returns at once, and its wait shows only here."""

from hangdoctor.analysis import gpu_load
from hangdoctor.analysis.graph import Edge, End, Kind, Need
from hangdoctor.analysis.resolve import company
from hangdoctor.analysis.scene import Scene, Task, bare_name


def has_peers(task: Task) -> bool:
    world = task.proc.world
    return world is not None and (len(world.members) > 1 or (world.size or 1) > 1 or bool(task.proc.rank))


def autograd_thread(task: Task) -> Task | None:
    """backward() only waits; hooks and their collectives run on a thread that Python did not start."""
    if task.mechanism != "backward":
        return None
    started_by_torch = (each for each in task.proc.python_tasks if each is not task and not each.parked)
    return next(
        (each for each in started_by_torch if bare_name(each.wait.stack[-1]) not in ("_bootstrap", "<module>")), None
    )


def backward(scene: Scene, task: Task) -> Need:
    if worker := autograd_thread(task):
        return Need(
            company.unexplained(task, "autograd runs it"),
            (Edge(worker, inferred="backward() runs on autograd's own thread"),),
        )
    return device(scene, task)


def device(scene: Scene, task: Task) -> Need:
    proc, load = task.proc, gpu_load.load_under(task)
    if helper := company.busy_native_thread(proc):
        return Need(End(Kind.DOUBT, "unknown", f"{task.waiting} while {helper.label} computes"))
    unit = f"GPU {proc.gpu.index}: {gpu_load.readings(proc.gpu)}" if proc.gpu else None
    if load == "working":
        return Need(
            End(
                Kind.DOUBT,
                "gpu_kernel",
                f"{task.label} waits for a GPU that is working: a long kernel, or an endless one",
                unit,
            )
        )
    if has_peers(task) and proc.world:
        why = None if task.mechanism == "backward" else "a rank's wait for its GPU stands for a collective"
        return Need(company.unexplained(task, "it has peers"), (Edge(proc.world, inferred=why),))
    beside_nccl = any(
        "nccl" in frame.function.lower() for each in proc.tasks for frame in proc.host.stack(each.wait.sample.native)
    )
    if load == "idle" or beside_nccl or (load is None and not task.has("cuda")):
        why = (
            "the GPU is idle"
            if load
            else "it uses NCCL, and its peers were not seen"
            if beside_nccl
            else "nothing shows why that does not end"
        )
        return Need(
            company.unexplained(task, why),
            company.guesses(company.other_threads(task), "possible", "may owe it some input"),
        )
    inferred = None if load else "there are no readings of its GPU"
    return Need(
        End(Kind.STUCK, "gpu_kernel", f"{task.label} waits for GPU work that does not end", unit, inferred=inferred)
    )


def driver(scene: Scene, task: Task) -> Need:
    return Need(
        End(Kind.STUCK, "driver_stall", f"{task.label} is stuck {task.wait.doing.replace('a call into', 'in')}")
    )
