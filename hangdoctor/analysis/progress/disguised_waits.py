"""Running threads that really wait: for an MPI message in a loop that polls, or for the GPU.

CUDA's wait spins without a system call unless there are more contexts than CPUs (cuda.h 13.0, CU_CTX_SCHED_AUTO), and
any use of a tensor's value can enter it, as `if tensor:` does. So the wait looks like one long computation unless a
native stack shows libcuda, and that needs perf events, which most containers deny.
"""

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Group, Job, ThreadNode, gpu_load
from hangdoctor.analysis.job.results import Motion, Progress
from hangdoctor.analysis.progress.loops import EnclosingLoop
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.calls import POLLS_MESSAGE
from hangdoctor.knowledge.mechanisms import Mechanism, Trait
from hangdoctor.knowledge.paths import is_library

_TENSOR_ROLES = frozenset({"gpu_code", "tensor_code", "computing", "distributed"})


def _disguised(thread: ThreadNode, mechanism: Mechanism, label: str, why: str, *traits: Trait) -> Progress:
    inferred = fact(why, who=thread)
    wait = thread.wait._replace(mechanism=mechanism, label=label, traits=traits, operation="", inferred=inferred)
    return Progress("still", disguised_wait=wait)


def message_poll(thread: ThreadNode, loop: EnclosingLoop | None, motion: Motion) -> Progress | None:
    """Return a wait for the other ranks, if a rank's loop only asks MPI whether a message has come."""
    if loop is None or not thread.proc.group or motion not in ("repeating", "spinning"):
        return None
    if not loop.only_waits or not any(map(POLLS_MESSAGE.fullmatch, loop.source.tests)):
        return None
    return _disguised(thread, "mpi", "a message", "inferred.polls_for_message", "hidden")


def has_native_stack(thread: ThreadNode) -> bool:
    return any(wait.sample.native is not None for wait in thread.waits)


def _spins_unseen(thread: ThreadNode, progress: Progress) -> bool:
    if progress.motion not in ("busy", "spinning") or not thread.proc.uses_cuda or thread.wait.sample.has_gil:
        return False
    return not has_native_stack(thread) and len({wait.stack for wait in thread.waits if wait.stack}) <= 1


def _gpu_wait(thread: ThreadNode, why: str, *more: Trait) -> Progress:
    # A thread with no Python frames may be NCCL's proxy thread as well as the autograd thread.
    label = "the GPU" if thread.wait.stack or thread is thread.proc.main else "the GPU or the network"
    return _disguised(thread, "gpu", label, why, "cuda", "hidden", *more)


def _speaks_for_its_process(thread: ThreadNode) -> bool:
    """Return whether a thread's wait is its process's. Another may be a math library's, whose caller sleeps."""
    return thread is thread.proc.main or thread.proc.main.has("communicates")


def _evident_wait(thread: ThreadNode) -> Progress | None:
    # A full launch queue does yield (nccl#901).
    if (thread.share("system_s") or 0) >= thresholds.YIELD_SYSTEM_SHARE * (thread.share("cpu_s") or 0) > 0:
        return _gpu_wait(thread, "inferred.spins_in_kernel")
    load = gpu_load.load(thread.proc.gpu)
    may_use_the_gpu = thread.wait.stack or _speaks_for_its_process(thread)
    if load == "waiting" or (load == "unclear" and may_use_the_gpu):
        return _gpu_wait(thread, "inferred.spins_on_cold_gpu")
    return None


def _has_a_straggler(group: Group, judged: dict[ThreadNode, Progress]) -> bool:
    """Return whether some rank is halted, still or repeating outside communication."""
    outside = (proc.main for proc in group.members if not (proc.main.has("communicates") or proc.main.is_idle))
    return any(main.has("halted") or judged.get(main, Progress()).motion in ("still", "repeating") for main in outside)


def _is_in_a_gpu_call(job: Job, thread: ThreadNode) -> bool:
    """Return whether a thread is in a GPU call. Its frame outranks the GIL, which a launch into a full queue keeps."""
    wait, proc = thread.wait, thread.proc
    if not wait.stack or wait.mechanism not in ("running", "unseen") or "loader_worker" in proc.roles:
        return False
    if wait.sample.state == "D" or "compiling" in thread.roles or has_native_stack(thread):
        return False
    roles = {row.role for row in job.rules.role if row.matches(wait.stack[0])}
    if "gpu_code" in roles:
        return True
    if wait.sample.state != "R" or wait.sample.has_gil:
        return False
    is_near_a_gpu = proc.uses_cuda or proc.group or thread.roles & _TENSOR_ROLES
    return bool(roles & _TENSOR_ROLES or (is_near_a_gpu and not is_library(wait.stack[0].file or "")))


def pasted_gpu_waits(job: Job, judged: dict[ThreadNode, Progress]) -> dict[ThreadNode, Progress]:
    """Return a paste's waits for the GPU. If the job is hung, code that only feeds a GPU stops for no other reason."""
    waits = {}
    for thread in (thread for proc in job.procs if not proc.coverage.clock for thread in proc.threads):
        motion = judged.get(thread, Progress()).motion
        if motion != "advancing" and _is_in_a_gpu_call(job, thread):
            waits[thread] = _gpu_wait(thread, "inferred.in_gpu_code")._replace(motion=motion)
    return waits


def watched_gpu_waits(job: Job, judged: dict[ThreadNode, Progress]) -> dict[ThreadNode, Progress]:
    """Return a wait for each spinning thread that is shown, or guessed, to wait for the GPU."""
    behind = {group for group in job.groups if _has_a_straggler(group, judged)}
    waits = {}
    for thread in (thread for thread, progress in judged.items() if _spins_unseen(thread, progress)):
        if wait := _evident_wait(thread):
            waits[thread] = wait
        elif _speaks_for_its_process(thread) and gpu_load.load(thread.proc.gpu) is None:
            rank = job.recorded.get(thread.proc)
            # Enough to lead on to the straggler or the mismatch, but not to call the job hung.
            if thread.proc.group in behind or (rank and any(group.on_gpu for group in rank.pending)):
                waits[thread] = _gpu_wait(thread, "inferred.spins_beside_straggler", "guessed")
    return waits
