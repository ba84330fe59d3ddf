"""Threads and programs with no Python in them that compute for a caller."""

from hangdoctor.analysis import progress
from hangdoctor.analysis.job import ProcessNode, ThreadNode, gpu_load
from hangdoctor.analysis.parties import family
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.native_libraries import waiting_library


def library_of_wait(thread: ThreadNode) -> str | None:
    """Return the native library that has made a thread's wait."""
    return waiting_library(thread.proc.host.stack(thread.wait.sample.native))


def library_of_lock(thread: ThreadNode) -> str | None:
    """Return the native library whose mutex or read-write lock a thread waits for."""
    lock = thread.wait.sample.lock
    return library_of_wait(thread) if lock and lock.kind in ("mutex", "rwlock") else None


def busy_helpers(proc: ProcessNode) -> list[ThreadNode]:
    """Return the threads that compute in a helper such as a compile pool, or in the compilers that it has started."""
    helpers = (child for child in proc.descendants() if "helper" in child.roles)
    members = dict.fromkeys(member for helper in helpers for member in (helper, *helper.descendants()))
    return [thread for member in members for thread in member.threads if thread.burns_cpu]


def busy_native_thread(proc: ProcessNode) -> ThreadNode | None:
    """Return a thread with no Python in it that computes, as a math library's threads do for a waiting caller."""
    native = (thread for thread in proc.threads if not thread.wait.stack and thread.mechanism == "running")
    return next((thread for thread in native if thread.burns_cpu), None)


def awaits_executor(thread: ThreadNode) -> bool:
    """Return whether a thread waits for a framework's executor, and not for the GPU itself."""
    return thread.mechanism == "gpu" and not thread.has("cuda")


def computing_for(thread: ThreadNode) -> ThreadNode | None:
    """Return a native thread whose computation a wait for the GPU, or for an executor, may really be for."""
    if awaits_executor(thread):
        # A child program may compute for the process, as ptxas does while XLA compiles.
        tools = (child.main for child in family.live_children(thread.proc) if not child.record.python)
        return working_thread(thread.proc) or next((tool for tool in tools if tool.burns_cpu), None)
    helper = busy_native_thread(thread.proc)
    is_a_rank_in_cuda = thread.has("cuda") and thread.proc.group is not None
    if helper is None or not is_a_rank_in_cuda or gpu_load.load(thread.proc.gpu) == "idle":
        return helper
    # Beside a rank that waits in CUDA, a spinner drives the network, unless it is seen to work for that very line.
    return helper if thread.has("from_source") and progress.has_native_stack(helper) else None


def native_threads(proc: ProcessNode) -> list[ThreadNode]:
    return [thread for thread in proc.threads if thread is not proc.main and not thread.wait.stack]


def _busiest(pool: list[ThreadNode]) -> ThreadNode | None:
    """Return the busiest thread, if the pool as a whole is busy. Its work may be spread so thin that no thread is."""
    shares = {thread: thread.share("cpu_s") or 0 for thread in pool}
    return max(shares, key=shares.__getitem__) if sum(shares.values()) >= thresholds.POOL_BUSY_SHARE else None


def working_thread(proc: ProcessNode) -> ThreadNode | None:
    """Return the busiest thread of a native pool that is at work."""
    if busy := busy_native_thread(proc):
        return busy
    # A runtime polls for the end of its GPU's work, in threads that nothing marks.
    if gpu_load.load(proc.gpu) == "waiting":
        return None
    computing = (thread for thread in native_threads(proc) if not thread.has("communicates"))
    pool = [thread for thread in computing if "service" not in thread.roles]
    return _busiest(pool) or next(filter(progress.streams_data, pool), None)


def callbacks(caller: ThreadNode) -> list[ThreadNode]:
    """Return the threads in which an executor runs the job's own code, such as a generator."""
    threads = caller.proc.python_threads
    return [thread for thread in threads if thread is not caller and not thread.is_idle and "callback" in thread.roles]


def holds_an_element(stage: ThreadNode) -> bool:
    """Return whether a stage of a data pipeline is busy with an element, and not waiting for its next."""
    is_occupied = stage.mechanism != "pipeline" or stage.is_working
    return "stage" in stage.roles and not stage.is_idle and is_occupied


def busy_stage(threads: list[ThreadNode]) -> ThreadNode | None:
    """Return the busiest waiting stage. Stages that pass small elements on quickly are nearly always caught waiting."""
    return _busiest([thread for thread in threads if "stage" in thread.roles and not thread.has("runs")])
