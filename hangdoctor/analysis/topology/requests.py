"""A server's unanswered requests: it has read them, and did not answer in all the time that it was watched."""

from hangdoctor.analysis.job import Job, ProcessNode, TaskNode, ThreadNode
from hangdoctor.analysis.job.channels import is_accepted, is_listener
from hangdoctor.analysis.job.scheduler_roles import in_own_code


def is_handler(node: ThreadNode) -> bool:
    """Return whether the node handles a request: by its frames, or as a task started with a waiting client's socket."""
    if "request" in node.roles:
        return True
    file = node.connection if isinstance(node, TaskNode) else None
    if file is None or file.socket is None:
        return False
    return bool(file.socket.unanswered) and is_accepted(node.proc, file)


def _awaits_its_client(node: ThreadNode) -> bool:
    files = node.wait.files if node.mechanism == "socket" else ()
    return len(files) == 1 and is_accepted(node.proc, files[0])


def delegates(node: ThreadNode) -> list[ThreadNode]:
    """Return the tasks and threads to which a task has handed its work."""
    if not isinstance(node, TaskNode):
        return []
    proc, awaits = node.proc, node.awaits
    tasks = [proc.task_at[address] for address in (*awaits.tasks, *awaits.started) if address in proc.task_at]
    return [*tasks, *(thread for thread in proc.threads if thread.record.tid in awaits.threads)]


def _team_of(handler: ThreadNode) -> list[ThreadNode]:
    team, seen = [handler], {handler}
    for member in team:
        fresh = [delegate for delegate in delegates(member) if delegate not in seen]
        team += fresh
        seen.update(fresh)
    return team


def _requests_of(proc: ProcessNode) -> dict[ThreadNode, list[ThreadNode]]:
    lasting: list[ThreadNode] = [task for task in proc.tasks if task.lasts]
    lasting += [thread for thread in proc.python_threads if len(thread.waits) == len(proc.record.samples)]
    requests = {}
    in_a_team: set[ThreadNode] = set()
    for node in lasting:
        if node not in in_a_team and is_handler(node):
            team = _team_of(node)
            in_a_team.update(team)
            at_work = [member for member in team if not (member.is_idle or _awaits_its_client(member))]
            # A task that only waits for the rest of its team does not show that the request is being worked on.
            if any(not delegates(member) for member in at_work):
                requests[node] = at_work
    return requests


def _takes_requests(proc: ProcessNode) -> bool:
    """Return whether requests reach the process: on a port of its own, or from a broker, as in a task queue."""
    from_a_broker = any(taker and taker.main.has("listens") for taker in (proc, proc.parent))
    return "helper" not in proc.roles and (from_a_broker or any(map(is_listener, proc.record.files)))


def find_requests(job: Job) -> dict[ThreadNode, list[ThreadNode]]:
    """Return each unanswered request's handler, with the tasks and threads that are busy with the request."""
    servers = (proc for proc in job.members if proc.watched_s and _takes_requests(proc))
    return {handler: team for proc in servers for handler, team in _requests_of(proc).items()}


def task_behind(entry: ThreadNode) -> ThreadNode:
    """Return the task that an event loop waits for: a notebook's cell, or the job's main task. Else the entry."""
    tasks = [task for task in entry.proc.typical_tasks if task.lasts and task.loop.is_between_tasks]
    cells = (task for task in tasks if "cell" in task.roles)
    mains = (node for node in tasks if node.task.main and node.loop is entry and node.mechanism != "idle")
    own = (task for task in mains if in_own_code(task.wait))
    return next(cells, None) or next(own, None) or entry
