"""The threads that a wait may be for, where nothing names one."""

from hangdoctor.analysis import progress
from hangdoctor.analysis.job import ProcessNode, ThreadNode
from hangdoctor.analysis.parties import family


def other_threads(waiter: ThreadNode) -> list[ThreadNode]:
    return [thread for thread in waiter.proc.python_threads if thread is not waiter and not thread.is_idle]


def main_threads_of_children(proc: ProcessNode) -> list[ThreadNode]:
    return [child.main for child in family.live_children(proc)]


def worker_below(waiter: ThreadNode, periodic: bool = False) -> ThreadNode | None:
    """Return a working task or thread in or below the waiter's process. `periodic` accepts an endless, paced loop."""
    for proc in family.with_descendants(waiter.proc):
        for thread in (*filter(progress.runs_user_code, proc.typical_tasks), *proc.threads):
            is_paced = periodic and thread.may_be_working and thread.motion == "advancing"
            works_paced = is_paced and not (progress.is_heartbeat(thread) or progress.only_logs(thread))
            if thread is not waiter and (thread.is_working or works_paced):
                return thread
    return None
