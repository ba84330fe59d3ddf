"""Spins that are waits for the GPU, where no native stack shows libcuda: perf events are denied in most containers.

CUDA's wait spins without a system call unless there are more contexts than CPUs (cuda.h 13.0, CU_CTX_SCHED_AUTO), and
any use of a tensor's value can enter it, as `if tensor:` does. So it looks like one long computation.
"""

from collections.abc import Mapping

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Group, Job, ThreadNode, gpu_load
from hangdoctor.analysis.job.results import Progress
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.mechanisms import Trait
from hangdoctor.knowledge.paths import is_library

_OF_TENSORS = frozenset({"gpu_code", "tensor_code", "computing", "distributed"})


def has_native_stack(thread: ThreadNode) -> bool:
    return any(wait.sample.native is not None for wait in thread.waits)


def _spins_unseen(thread: ThreadNode, judged: Progress) -> bool:
    if judged.motion not in ("busy", "spinning") or not thread.proc.uses_cuda or thread.wait.sample.has_gil:
        return False
    return not has_native_stack(thread) and len({wait.stack for wait in thread.waits if wait.stack}) <= 1


def _waiting(thread: ThreadNode, why: str, *more: Trait) -> Progress:
    # With no Python in it, it may be NCCL's proxy thread as well as the autograd thread.
    label = "the GPU" if thread.wait.stack or thread is thread.proc.main else "the GPU or the network"
    wait = thread.wait._replace(
        mechanism="gpu", label=label, traits=("cuda", "hidden", *more), operation="", inferred=fact(why, who=thread)
    )
    return Progress("still", disguised_wait=wait)


def _stands_for_its_process(thread: ThreadNode) -> bool:
    """Otherwise it may be one of a math library's threads, which compute for a caller that sleeps."""
    return thread is thread.proc.main or thread.proc.main.has("communicates")


def _evident_wait(thread: ThreadNode) -> Progress | None:
    # A full launch queue does yield (nccl#901).
    if (thread.share("system_s") or 0) >= thresholds.YIELD_SYSTEM_SHARE * (thread.share("cpu_s") or 0) > 0:
        return _waiting(thread, "inferred.spins_in_kernel")
    load = gpu_load.load(thread.proc.gpu)
    if load == "waiting" or (load == "unclear" and (thread.wait.stack or _stands_for_its_process(thread))):
        return _waiting(thread, "inferred.spins_on_cold_gpu")
    return None


def _has_a_straggler(group: Group, judged: Mapping[ThreadNode, Progress]) -> bool:
    """Some rank stands still outside communication."""
    outside = (proc.main for proc in group.members if not (proc.main.has("communicates") or proc.main.is_idle))
    return any(main.has("halted") or judged.get(main, Progress()).motion in ("still", "repeating") for main in outside)


def _stands_on_a_gpu_call(job: Job, thread: ThreadNode) -> bool:
    """Some calls keep the GIL while they wait, such as a launch into a full queue, so the frame counts for more."""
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
    is_near_a_gpu = proc.uses_cuda or proc.group or thread.roles & _OF_TENSORS
    return bool(roles & _OF_TENSORS or (is_near_a_gpu and not is_library(wait.stack[0].file or "")))


def pasted_waits(job: Job, judged: Mapping[ThreadNode, Progress]) -> dict[ThreadNode, Progress]:
    """A paste is judged as if the job were hung, and code that only feeds a GPU stands still for no other reason."""
    threads = (thread for proc in job.procs if not proc.coverage.clock for thread in proc.threads)
    return {
        thread: _waiting(thread, "inferred.in_gpu_code")._replace(motion=motion)
        for thread in threads
        if (motion := judged.get(thread, Progress()).motion) != "advancing" and _stands_on_a_gpu_call(job, thread)
    }


def disguised_waits(job: Job, judged: Mapping[ThreadNode, Progress]) -> dict[ThreadNode, Progress]:
    """What replaces the judgement of each such thread."""
    behind = {group for group in job.groups if _has_a_straggler(group, judged)}
    found = {}
    for thread in (thread for thread, progress in judged.items() if _spins_unseen(thread, progress)):
        if wait := _evident_wait(thread):
            found[thread] = wait
        elif _stands_for_its_process(thread) and gpu_load.load(thread.proc.gpu) is None:
            rank = thread.proc.recorded
            # Enough to lead on to the straggler or the mismatch, but not to call the job hung.
            if thread.proc.group in behind or (rank and any(group.on_gpu for group in rank.pending)):
                found[thread] = _waiting(thread, "inferred.spins_beside_straggler", "guessed")
    return found
