"""Waits for the GPU. With NCCL a collective returns at once, and its wait shows only here."""

from hangdoctor.analysis import gpu_load
from hangdoctor.analysis.graph import Edge, End, Kind, Need
from hangdoctor.analysis.job import Job, ThreadNode, bare_name
from hangdoctor.analysis.resolve import candidates


def has_peers(thread: ThreadNode) -> bool:
    group = thread.proc.group
    return group is not None and (len(group.members) > 1 or (group.size or 1) > 1 or bool(thread.proc.rank))


def autograd_thread(thread: ThreadNode) -> ThreadNode | None:
    """backward() only waits; hooks and their collectives run on a thread that Python did not start."""
    if thread.mechanism != "backward":
        return None
    started_by_torch = (each for each in thread.proc.python_threads if each is not thread and not each.is_idle)
    return next(
        (each for each in started_by_torch if bare_name(each.wait.stack[-1]) not in ("_bootstrap", "<module>")), None
    )


def backward(job: Job, thread: ThreadNode) -> Need:
    if worker := autograd_thread(thread):
        return Need(
            candidates.unexplained(thread, "autograd runs it"),
            (Edge(worker, inferred="backward() runs on autograd's own thread"),),
        )
    return device(job, thread)


def device(job: Job, thread: ThreadNode) -> Need:
    proc, load = thread.proc, gpu_load.load_under(thread)
    if helper := candidates.busy_native_thread(proc):
        return Need(End(Kind.DOUBT, "unknown", f"{thread.waiting} while {helper.label} computes"))
    unit = f"GPU {proc.gpu.index}: {gpu_load.readings(proc.gpu)}" if proc.gpu else None
    if load == "working":
        return Need(
            End(
                Kind.DOUBT,
                "gpu_kernel",
                f"{thread.label} waits for a GPU that is working: a long kernel, or an endless one",
                unit,
            )
        )
    if has_peers(thread) and proc.group:
        why = None if thread.mechanism == "backward" else "a rank's wait for its GPU stands for a collective"
        return Need(candidates.unexplained(thread, "it has peers"), (Edge(proc.group, inferred=why),))
    beside_nccl = any(
        "nccl" in frame.function.lower() for each in proc.threads for frame in proc.host.stack(each.wait.sample.native)
    )
    if load == "idle" or beside_nccl or (load is None and not thread.has("cuda")):
        why = (
            "the GPU is idle"
            if load
            else "it uses NCCL, and its peers were not seen"
            if beside_nccl
            else "nothing shows why that does not end"
        )
        return Need(
            candidates.unexplained(thread, why),
            candidates.guesses(candidates.other_threads(thread), "possible", "may owe it some input"),
        )
    inferred = None if load else "there are no readings of its GPU"
    return Need(
        End(Kind.STUCK, "gpu_kernel", f"{thread.label} waits for GPU work that does not end", unit, inferred=inferred)
    )


def driver(job: Job, thread: ThreadNode) -> Need:
    return Need(
        End(Kind.STUCK, "driver_stall", f"{thread.label} is stuck {thread.wait.doing.replace('a call into', 'in')}")
    )
