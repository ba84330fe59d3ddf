"""Whose waits are the job's: its ranks', or those of its top programs."""

from hangdoctor.analysis.job import Job, ProcessNode, ThreadNode, scheduler_roles
from hangdoctor.analysis.topology.claims import HELPER_ROLES, is_wrapper


def _has_python(proc: ProcessNode) -> bool:
    return any(each.record.python and not each.dead for each in (proc, *proc.descendants()))


def _runs_steps(shell: ProcessNode) -> bool:
    """One program after another, none of which lasted the window."""
    lasting = (each for each in shell.descendants() if len(each.record.samples) >= len(shell.record.samples))
    return shell.main.is_working and not any(each.record.python and not each.dead for each in lasting)


def _runs_under_a_daemon(proc: ProcessNode) -> bool:
    """As a driver does that was submitted to the cluster."""
    return proc.parent is not None and (scheduler_roles.is_daemon(proc.parent) or _runs_under_a_daemon(proc.parent))


def _tasks(job: Job) -> list[ThreadNode]:
    """On a node that has only workers, what they have in hand."""
    workers = [proc for proc in job.members if scheduler_roles.part_of(proc) == "worker" and not proc.dead]
    threads = (
        thread for proc in workers for thread in proc.threads if scheduler_roles.serves(thread) or thread is proc.main
    )
    busy = [thread for thread in threads if thread.present and not thread.is_idle]
    return busy or [proc.main for proc in workers or job.members if proc.record.pool][:1]


def _programs(job: Job) -> list[ProcessNode]:
    """The job's top processes, looking through launchers, shells and a cluster's daemons."""
    tops = [proc for proc in job.members if proc.parent is None and scheduler_roles.part_of(proc) in (None, "client")]
    tops += [proc for proc in job.members if scheduler_roles.part_of(proc) == "client" and _runs_under_a_daemon(proc)]
    found, pending = [], [proc for proc in tops if not proc.roles & HELPER_ROLES] or tops
    for proc in pending:
        below = [child for child in proc.children if not child.dead and "helper" not in child.roles]
        below = [child for child in below if not scheduler_roles.is_daemon(child)]
        if (
            is_wrapper(proc)
            and below
            and proc.main.mechanism not in ("stopped", "pipe_write", "prompt")
            and not _runs_steps(proc)
        ):
            # Beside a Python program, a shell's other children are sidecars.
            pending += list(filter(_has_python, below)) or below
        else:
            found.append(proc)
    return found


def has_left(rank: ProcessNode) -> bool:
    """Its main code has ended, and all that it still runs is paced, as a heartbeat is."""
    return "exiting" in rank.main.roles and not any(
        each.may_be_working and each.mechanism != "sleep" for each in rank.threads
    )


def find_entries(job: Job) -> dict[ThreadNode, None]:
    ranks = [proc for group in job.groups for proc in group.members if not proc.dead]
    # What a rank that has left still does is of no help to those that wait for it.
    if job.watched and any(proc.main.has("communicates") and "exiting" not in proc.main.roles for proc in ranks):
        ranks = [proc for proc in ranks if not has_left(proc)]
    # Ranks with no work are a server's, whose own process then tells more.
    programs = _programs(job) if all(proc.main.mechanism == "idle" for proc in ranks) else []
    return dict.fromkeys([proc.main for proc in (*ranks, *programs)] or _tasks(job))
