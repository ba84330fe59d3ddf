"""Whose waits are the job's: its ranks', or its top programs'."""

from hangdoctor.analysis.job import Job, ProcessNode, ThreadNode, scheduler_roles
from hangdoctor.analysis.topology.claims import HELPER_ROLES, is_wrapper


def _is_living_python(proc: ProcessNode) -> bool:
    return bool(proc.record.python) and not proc.dead


def _runs_short_programs(shell: ProcessNode) -> bool:
    """Return whether a shell runs one program after another, and no Python program lasted the window."""
    lasting = (proc for proc in shell.descendants() if len(proc.record.samples) >= len(shell.record.samples))
    return shell.main.is_working and not any(map(_is_living_python, lasting))


def _runs_under_a_daemon(proc: ProcessNode) -> bool:
    """Return whether a scheduler's daemon is among the ancestors, as with a driver that was submitted to a cluster."""
    return proc.parent is not None and (scheduler_roles.is_daemon(proc.parent) or _runs_under_a_daemon(proc.parent))


def _busy_workers(job: Job) -> list[ThreadNode]:
    """Return the entries of a node that has only a scheduler's workers: the threads with a task, or else any one."""
    workers = [proc for proc in job.members if scheduler_roles.part_of(proc) == "worker" and not proc.dead]
    threads = (thread for proc in workers for thread in proc.threads if thread.present and not thread.is_idle)
    busy = [thread for thread in threads if scheduler_roles.serves(thread) or thread is thread.proc.main]
    return busy or [proc.main for proc in workers or job.members if proc.record.pool][:1]


def _wrapped_programs(proc: ProcessNode) -> list[ProcessNode]:
    """Return the children that a launcher or shell only waits for. Empty if the process's own wait matters."""
    if not is_wrapper(proc) or proc.main.mechanism in ("stopped", "pipe_write", "prompt") or _runs_short_programs(proc):
        return []
    living = (child for child in proc.children if not child.dead)
    children = [child for child in living if "helper" not in child.roles and not scheduler_roles.is_daemon(child)]
    # Beside a Python program, a shell's other children are sidecars.
    return [child for child in children if any(map(_is_living_python, (child, *child.descendants())))] or children


def _programs(job: Job) -> list[ProcessNode]:
    """Return the job's top processes, looking through launchers, shells and a scheduler's daemons."""
    tops = [proc for proc in job.members if proc.parent is None and scheduler_roles.part_of(proc) in (None, "client")]
    tops += [proc for proc in job.members if scheduler_roles.part_of(proc) == "client" and _runs_under_a_daemon(proc)]
    programs, pending = [], [proc for proc in tops if not proc.roles & HELPER_ROLES] or tops
    for proc in pending:
        if wrapped := _wrapped_programs(proc):
            pending += wrapped
        else:
            programs.append(proc)
    return programs


def has_left(rank: ProcessNode) -> bool:
    """Return whether a rank's main code has ended, and all that still runs sleeps in between, as a heartbeat does."""
    working = (thread for thread in rank.threads if thread.may_be_working and thread.mechanism != "sleep")
    return "exiting" in rank.main.roles and not any(working)


def _feeders_at_work(mains: list[ThreadNode]) -> list[ThreadNode]:
    """Return the threads that are seen to hand out or queue new steps, where a worker's output thread stands for it.

    That thread is nearly always caught in its wait for the GPU, however many steps end.
    """
    workers = [thread.proc for thread in mains if "output" in thread.roles and not thread.record.main]
    engines = [worker.parent.main for worker in workers if worker.parent]
    queuers = [thread for worker in workers for thread in worker.threads if thread.record.main]
    return [thread for thread in (*engines, *queuers) if thread.is_working]


def find_entries(job: Job) -> dict[ThreadNode, None]:
    ranks = [proc for group in job.groups for proc in group.members if not proc.dead]
    # What a rank that has left still does is of no help to the ranks that wait for it. Nor is one that idles.
    if job.watched and any(proc.main.has("communicates") and "exiting" not in proc.main.roles for proc in ranks):
        ranks = [proc for proc in ranks if not (has_left(proc) or proc.main.is_idle)]
    # Ranks with no work are a server's, whose own process then tells more.
    programs = _programs(job) if all(proc.main.mechanism == "idle" for proc in ranks) else []
    mains = [proc.main for proc in (*ranks, *programs)]
    return dict.fromkeys([*mains, *_feeders_at_work(mains)] or _busy_workers(job))
