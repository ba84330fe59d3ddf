"""A server's workers that wait for their next batch, while another waits for the GPU.

Only one worker reads a step's result. The others queue the step and go back to their queues, so their stacks do not
show whether they have made its collective calls. Their GPUs and their logs do.
"""

from hangdoctor.analysis.job import Group, ProcessNode, gpu_load
from hangdoctor.analysis.parties.ranks import communicating
from hangdoctor.knowledge import libraries
from hangdoctor.knowledge.rows import pattern


def _is_seen_on_a_gpu(proc: ProcessNode) -> bool:
    return proc.coverage.clock and (proc.uses_cuda or proc.gpu is not None)


def queued_ranks(group: Group) -> list[ProcessNode]:
    """Return the idle ranks whose GPUs may be in the step for which the other ranks wait."""
    waiting = [thread for proc in group.members if (thread := communicating(proc))]
    if not waiting or not all(thread.has("cuda") for thread in waiting):
        return []
    idle = [proc for proc in group.members if proc.main.is_idle and gpu_load.load(proc.gpu) != "idle"]
    # Beside a worker that waits for a step's result, the others are idle by design, even in pasted stacks.
    is_by_design = all("output" in thread.roles for thread in waiting)
    return idle if is_by_design else list(filter(_is_seen_on_a_gpu, idle))


def _is_written_by(proc: ProcessNode, title: str, pid: str) -> bool:
    """Return whether a line's prefix names the process. Seen from outside its container, a process has another PID."""
    return pid == str(proc.record.pid) or "".join(proc.record.command[:1]).endswith(f"::{title}")


def logged_errors(proc: ProcessNode) -> dict[str, str]:
    """Return the exceptions that a worker has logged and lived through: the last line of each type, the newest last."""
    errors: dict[str, str] = {}
    lines = [line for log in proc.host.snapshot.logs if proc.record.pid in log.pids for line in log.lines]
    for text in libraries.texts(lambda library: library.logs.worker_errors):
        for found in filter(None, map(pattern(text).search, lines)):
            if _is_written_by(proc, found["title"], found["pid"]):
                errors.pop(found["error"], None)
                errors[found["error"]] = found.string[found.start("error") :]
    return errors
