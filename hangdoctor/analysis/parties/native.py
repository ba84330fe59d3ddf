"""Threads and programs with no Python in them that compute for a caller."""

from hangdoctor.analysis import progress
from hangdoctor.analysis.job import ProcessNode, ThreadNode, gpu_load
from hangdoctor.analysis.parties import family
from hangdoctor.knowledge import thresholds


def busy_helpers(proc: ProcessNode) -> list[ThreadNode]:
    """Threads that compute in a helper such as a compile pool, or in the compilers that it has started."""
    helpers = (each for each in proc.descendants() if "helper" in each.roles)
    below = dict.fromkeys(each for helper in helpers for each in (helper, *helper.descendants()))
    return [thread for each in below for thread in each.threads if thread.burns_cpu]


def busy_native_thread(proc: ProcessNode) -> ThreadNode | None:
    """A thread with no Python in it that computes, as those of a math library do for a waiting caller."""
    native = (thread for thread in proc.threads if not thread.wait.stack and thread.mechanism == "running")
    return next((thread for thread in native if thread.burns_cpu), None)


def computing_for(thread: ThreadNode) -> ThreadNode | None:
    """A native thread whose computation a wait for the GPU, or for an executor, may really be for."""
    if thread.mechanism == "gpu" and not thread.has("cuda"):
        return working_thread(thread.proc) or working_tool(thread.proc)
    helper = busy_native_thread(thread.proc)
    if helper is None or not (thread.has("cuda") and thread.proc.group) or gpu_load.load(thread.proc.gpu) == "idle":
        return helper
    # Beside a rank that waits in CUDA, a spinner drives the network, unless it is seen to work for that very line.
    return helper if thread.has("from_source") and progress.has_native_stack(helper) else None


def native_threads(proc: ProcessNode) -> list[ThreadNode]:
    return [each for each in proc.threads if each is not proc.main and not each.wait.stack]


def working_thread(proc: ProcessNode) -> ThreadNode | None:
    """The busiest thread of a pool that is at work. The work may be spread so thin that no one of them is busy."""
    if busy := busy_native_thread(proc):
        return busy
    # A runtime polls for the end of its GPU's work, in threads that nothing marks.
    if gpu_load.load(proc.gpu) == "waiting":
        return None
    pool = [each for each in native_threads(proc) if "service" not in each.roles and not each.has("communicates")]
    if sum(each.share("cpu_s") or 0 for each in pool) >= thresholds.POOL_BUSY_SHARE:
        return max(pool, key=lambda each: each.share("cpu_s") or 0)
    return next(filter(progress.streams_data, pool), None)


def working_tool(proc: ProcessNode) -> ThreadNode | None:
    """A program that computes for it, as ptxas does while XLA compiles."""
    tools = (each.main for each in family.live_children(proc) if not each.record.python)
    return next((each for each in tools if each.burns_cpu), None)


def callbacks(thread: ThreadNode) -> list[ThreadNode]:
    """The threads in which an executor runs the job's own code, such as a generator."""
    return [
        each
        for each in thread.proc.python_threads
        if each is not thread and not each.is_idle and "callback" in each.roles
    ]


def holds_an_element(stage: ThreadNode) -> bool:
    return "stage" in stage.roles and not stage.is_idle and (stage.mechanism != "pipeline" or stage.is_working)


def busy_stage(threads: list[ThreadNode]) -> ThreadNode | None:
    """Links that pass small elements on quickly are nearly always caught waiting for the next."""
    shares = {each: each.share("cpu_s") or 0 for each in threads if "stage" in each.roles and not each.has("runs")}
    return max(shares, key=shares.__getitem__) if sum(shares.values()) >= thresholds.POOL_BUSY_SHARE else None
