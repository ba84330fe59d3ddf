"""What a server owes: the requests that it has read, and did not answer in all the time that it was watched."""

from hangdoctor.analysis.job import Job, ProcessNode, TaskNode, ThreadNode
from hangdoctor.analysis.job.channels import is_accepted, is_listener
from hangdoctor.analysis.job.scheduler_roles import in_own_code


def is_handler(node: ThreadNode) -> bool:
    """By its library's frames, or as the task that was started with a connection on which a client waits."""
    if "request" in node.roles:
        return True
    file = node.connection if isinstance(node, TaskNode) else None
    return bool(file and file.socket and file.socket.unanswered and is_accepted(node.proc, file))


def _awaits_its_client(node: ThreadNode) -> bool:
    files = node.wait.files if node.mechanism == "socket" else ()
    return len(files) == 1 and is_accepted(node.proc, files[0])


def delegates(node: ThreadNode) -> list[ThreadNode]:
    """The tasks and threads that do its work."""
    if not isinstance(node, TaskNode):
        return []
    proc, awaits = node.proc, node.awaits
    tasks = [proc.task_at[each] for each in (*awaits.tasks, *awaits.started) if each in proc.task_at]
    return [*tasks, *(each for each in proc.threads if each.record.tid in awaits.threads)]


def _with_delegates(node: ThreadNode) -> list[ThreadNode]:
    found = {node: None}
    pending = [node]
    for each in pending:
        pending += (fresh := [other for other in delegates(each) if other not in found])
        found.update(dict.fromkeys(fresh))
    return pending


def _owed_by(proc: ProcessNode) -> dict[ThreadNode, list[ThreadNode]]:
    threads = (each for each in proc.python_threads if len(each.waits) == len(proc.record.samples))
    found: dict[ThreadNode, list[ThreadNode]] = {}
    taken: set[ThreadNode] = set()
    for handler in (*(each for each in proc.tasks if each.lasts), *threads):
        if handler not in taken and is_handler(handler):
            team = _with_delegates(handler)
            taken.update(team)
            # A task that only waits for the others of its team says nothing of its own.
            at_work = [each for each in team if not (each.is_idle or _awaits_its_client(each))]
            if any(not delegates(each) for each in at_work):
                found[handler] = at_work
    return found


def _takes_requests(proc: ProcessNode) -> bool:
    """From a port of its own, or from a broker, as the workers of a task queue do."""
    from_a_broker = any(each and each.main.has("listens") for each in (proc, proc.parent))
    return "helper" not in proc.roles and (from_a_broker or any(map(is_listener, proc.record.files)))


def find_requests(job: Job) -> dict[ThreadNode, list[ThreadNode]]:
    """Each one's handler, with the tasks and threads that are busy with it."""
    servers = filter(_takes_requests, job.members)
    return {handler: team for proc in servers if proc.watched_s for handler, team in _owed_by(proc).items()}


def task_behind(entry: ThreadNode) -> ThreadNode:
    """An event loop's wait is that of a notebook's cell, or of the task in the job's own code that it was run for."""
    tasks = [each for each in entry.proc.typical_tasks if each.lasts and each.loop.is_between_tasks]
    cells = (each for each in tasks if "cell" in each.roles)
    mains = (each for each in tasks if each.task.main and each.loop is entry and each.mechanism != "idle")
    own = (each for each in mains if in_own_code(each.wait))
    return next(cells, None) or next(own, None) or entry
