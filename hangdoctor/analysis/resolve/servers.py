"""A server is judged by what it owes: its requests lead to its engines, and only with none open is it idle."""

from dataclasses import replace

from hangdoctor.analysis import progress, topology
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, ProcessNode, TaskNode, ThreadNode
from hangdoctor.analysis.job.channels import is_listener
from hangdoctor.analysis.needs import Edge, End, Need, Ranking
from hangdoctor.analysis.parties import family, serving
from hangdoctor.analysis.resolve import candidates, failed_parties
from hangdoctor.analysis.resolve.candidates import guesses
from hangdoctor.analysis.resolve.threads import tasks
from hangdoctor.model import Socket


def _engines(job: Job, handler: ThreadNode) -> list[ThreadNode]:
    """Whatever a request may have been handed to. A thread that may only be ticking is left to the bystanders."""
    proc = handler.proc
    siblings = (each for each in family.connected(job, proc) if each is not proc.parent and "helper" not in each.roles)
    threads = [each for each in candidates.other_threads(handler) if each not in proc.event_loops.values()]
    inside = (each for each in (*threads, *tasks.own_tasks(handler)) if each not in job.handlers)
    return [
        *candidates.main_threads_of_children(proc),
        *(each.main for each in siblings),
        *(each for each in inside if each.is_working or not (each.may_be_working or _may_wait_by_design(each))),
    ]


def _may_wait_by_design(other: ThreadNode) -> bool:
    return other.mechanism in ("socket", "message", "sleep", "event_loop") or not progress.runs_user_code(other)


def _stopped(proc: ProcessNode) -> list[ThreadNode]:
    return [each.main for each in family.with_descendants(proc) if each.main.mechanism == "stopped"]


def _has_begun_to_answer(job: Job, handler: ThreadNode) -> bool:
    request = job.handlers[handler]
    file = request.connection if isinstance(request, TaskNode) else None
    return bool(file and file.socket and not file.socket.unanswered)


def _unexplained_request(job: Job, handler: ThreadNode, end: End) -> End:
    """A long poll waits just so. One with a timeout, or that streams its answer, is at least meant to."""
    proc = handler.proc
    if dead := next(
        filter(None, (failed_parties.died(handler, each, below=True) for each in family.with_descendants(proc))), None
    ):
        return dead
    if end.seen:
        return replace(end, ranking=Ranking.STUCK)
    if handler.may_time_out or _has_begun_to_answer(job, handler):
        return End(Ranking.IDLE, None, fact("end.idle", who=handler))
    return End(Ranking.WAITING, "queue_starved", fact("end.request_open", who=handler))


def as_a_handler(job: Job, handler: ThreadNode, need: Need) -> Need:
    if not _is_fed(handler) or any(edge.strength == "firm" for edge in need.edges):
        return need
    if stopped := _stopped(handler.proc):
        return Need(need.end, guesses(stopped, "firm", "inferred.engine"))
    if need.end.ranking == Ranking.STUCK:
        return need
    end = _unexplained_request(job, handler, need.end)
    known = [edge for edge in need.edges if edge.strength == "likely"]
    named = {edge.target for edge in known}
    known += guesses((each for each in _engines(job, handler) if each not in named), "likely", "inferred.engine")
    return Need(end, tuple(edge._replace(end_if_target_idles=end) for edge in known), any_of=True)


def _is_fed(handler: ThreadNode) -> bool:
    """It waits to be given its answer, and names nobody."""
    if isinstance(handler, TaskNode) and (topology.delegates(handler) or not handler.loop.is_between_tasks):
        return False
    return handler.mechanism in ("queue", "future", "channel", "message", "sleep")


def _clients(proc: ProcessNode) -> list[Socket]:
    # Other ports are a library's, such as those of torch's store and of gloo.
    servers = filter(serving.listens, proc.threads)
    watched = (proc.record.files if proc.coverage.lacks_calls else thread.wait.files for thread in servers)
    listening = (file.socket for files in watched for file in files if file.socket and is_listener(file))
    ports = {each.local_port for each in listening} - {None}
    links = (file.socket for file in proc.record.files if file.socket and file.socket.local_port in ports)
    return [each for each in links if each.state == "connected"]


def _unanswered_connections(proc: ProcessNode) -> int:
    """For a server whose handlers are not known. A client that only ever sends looks the same."""
    silent_s = proc.watched_s or float("inf")
    waiting = (each for each in _clients(proc) if each.received and not each.sent)
    return sum((each.silent_s or 0) >= silent_s for each in waiting)


def as_an_idle_entry(job: Job, entry: ThreadNode, need: Need) -> Need:
    """`idle` needs nothing owed, no stopped or dead member, and no task that is stuck in the job's own code."""
    proc, end = entry.proc, need.end
    if isinstance(entry, TaskNode) and (worker := candidates.worker_below(entry)):
        return candidates.waits_beside(entry, worker)
    members = family.with_descendants(proc)
    stuck: list[ThreadNode] = [
        task for each in members for task in tasks.own_tasks(each.main) if task.mechanism == "lock"
    ]
    if isinstance(entry, TaskNode):
        stuck += [each for each in _engines(job, entry) if not each.is_idle]
    edges = (*need.edges, *guesses([*_stopped(proc), *stuck], "possible", "inferred.stuck_handler"))
    zombies = (each for each in members[1:] if each.record.exit and each.record.exit.status)
    if job.capture.silence is None and (shown := serving.answers(proc)):
        end = End(Ranking.MOVING, None, fact("end.answers", who=proc, shown=shown))
    elif zombie := next(zombies, None):
        reason = fact("end.idle_without_child", who=entry, other=zombie, status=failed_parties.known_status(zombie))
        end = End(Ranking.UNCLEAR, "child_died", reason, blame=zombie)
    elif not job.requests and (count := sum(map(_unanswered_connections, members))):
        end = End(Ranking.UNCLEAR, "unknown", fact("end.connections_unanswered", who=entry, count=count))
    elif not job.requests and proc.coverage.lacks_calls and any(each.received is None for each in _clients(proc)):
        end = End(Ranking.UNCLEAR, "unknown", fact("end.connections_unread", who=entry))
    return Need(end, tuple(each for each in edges if not _only_polls(each)), need.any_of)


def _only_polls(edge: Edge) -> bool:
    """With nothing owed, an engine that pauses and changes nothing has nothing to do."""
    other = edge.target if edge.inferred else None
    return isinstance(other, ThreadNode) and other.motion == "unread" and progress.pauses(other)
