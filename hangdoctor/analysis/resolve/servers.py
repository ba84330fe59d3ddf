"""A server is judged by its unanswered requests, which lead to its engines. It is idle only with none open."""

from dataclasses import replace

from hangdoctor.analysis import progress
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, ProcessNode, TaskNode, ThreadNode
from hangdoctor.analysis.job.channels import is_listener
from hangdoctor.analysis.needs import Edge, End, Need, Ranking
from hangdoctor.analysis.parties import family, quiet_servers, serving
from hangdoctor.analysis.resolve import base, candidates
from hangdoctor.analysis.resolve.base import guesses, unclear
from hangdoctor.analysis.resolve.threads import tasks
from hangdoctor.analysis.topology import requests
from hangdoctor.model import Culprit, Socket


def _may_be_engine(thread: ThreadNode) -> bool:
    """Return whether a server's thread works, or is blocked in the job's code in a way that is not normal idling."""
    if thread.is_working:
        return True
    by_design = thread.mechanism in ("socket", "message", "sleep", "event_loop")
    return not (thread.may_be_working or by_design) and progress.runs_user_code(thread)


def _engines(job: Job, handler: ThreadNode) -> list[ThreadNode]:
    """Return the children, connected processes, threads and tasks that a request may have been handed to."""
    proc = handler.proc
    connected = family.connected(job, proc)
    peers = [peer.main for peer in connected if peer is not proc.parent and "helper" not in peer.roles]
    threads = [thread for thread in candidates.other_threads(handler) if thread not in proc.event_loops.values()]
    inside = (thread for thread in (*threads, *tasks.own_tasks(handler)) if thread not in job.handlers)
    return [*candidates.main_threads_of_children(proc), *peers, *filter(_may_be_engine, inside)]


def _stopped(server: ProcessNode) -> list[ThreadNode]:
    return [proc.main for proc in family.with_descendants(server) if proc.main.mechanism == "stopped"]


def _unexplained_request(job: Job, handler: ThreadNode, end: End) -> End:
    """Return the end of an open request with nothing behind it, which may be a long poll."""
    for proc in family.with_descendants(handler.proc):
        if dead := base.child_died(handler, proc, below=True):
            return dead
    if end.seen:
        return replace(end, ranking=Ranking.STUCK)
    request = job.handlers[handler]
    link = request.connection.socket if isinstance(request, TaskNode) and request.connection else None
    # A request that has a timeout, or streams its answer, is meant to wait.
    if handler.may_time_out or (link and not link.unanswered):
        return End(Ranking.IDLE, None, fact("end.idle", who=handler))
    return End(Ranking.WAITING, "queue_starved", fact("end.request_open", who=handler))


def _awaits_its_answer(handler: ThreadNode) -> bool:
    """Return whether a handler waits to be given its answer, and names nobody."""
    if isinstance(handler, TaskNode) and (requests.delegates(handler) or not handler.loop.is_between_tasks):
        return False
    return handler.mechanism in ("queue", "future", "channel", "message", "sleep")


def as_a_handler(job: Job, handler: ThreadNode, need: Need) -> Need:
    """Return a handler's need, with edges to the engines that may have its request."""
    if not _awaits_its_answer(handler) or any(edge.strength == "firm" for edge in need.edges):
        return need
    if stopped := _stopped(handler.proc):
        return Need(need.end, guesses(stopped, "firm", "inferred.engine"))
    if need.end.ranking == Ranking.STUCK:
        return need
    end = _unexplained_request(job, handler, need.end)
    edges = [edge for edge in need.edges if edge.strength == "likely"]
    named = {edge.target for edge in edges}
    edges += guesses((engine for engine in _engines(job, handler) if engine not in named), "likely", "inferred.engine")
    return Need(end, tuple(edge._replace(end_if_target_idles=end) for edge in edges), any_of=True)


def _clients(proc: ProcessNode) -> list[Socket]:
    """Return the connections to the ports that a process serves, and not to a library's, such as torch's or gloo's."""
    servers = filter(serving.listens, proc.threads)
    watched = (proc.record.files if proc.coverage.lacks_calls else thread.wait.files for thread in servers)
    ports = {file.socket.local_port for files in watched for file in files if file.socket and is_listener(file)}
    links = (file.socket for file in proc.record.files if file.socket and file.socket.local_port is not None)
    return [link for link in links if link.local_port in ports and link.state == "connected"]


def _unanswered_connections(proc: ProcessNode) -> int:
    """Return how many clients have sent something and had no reply. A client that only ever sends looks the same."""
    watched_s = proc.watched_s or float("inf")
    return sum((link.silent_s or 0) >= watched_s for link in _clients(proc) if link.received and not link.sent)


def _unless_idle(job: Job, entry: ThreadNode) -> End | None:
    """Return the end of a server that only looks idle: it answers, has lost a child, or may have clients waiting."""
    proc, members = entry.proc, family.with_descendants(entry.proc)
    if job.capture.silence is None and (shown := serving.answers(proc) or quiet_servers.quick_answers(job, entry)):
        return End(Ranking.MOVING, None, fact("end.answers", who=proc, shown=shown))
    for child in members[1:]:
        if child.record.exit and child.record.exit.status:
            reason = fact("end.idle_without_child", who=entry, other=child, status=family.known_status(child))
            return End(Ranking.UNCLEAR, "child_died", reason, blame=child)
    # Connections count only where the server's handlers are not known.
    if job.requests:
        return None
    if lost := quiet_servers.lost_worker(proc):
        reason = fact("end.idle_since_a_kill", who=entry, pid=lost.pid, status=lost.status)
        return End(Ranking.UNCLEAR, "child_died", reason, blame=Culprit(proc.host.snapshot.host, proc.rank, lost.pid))
    if count := sum(map(_unanswered_connections, members)):
        return unclear(fact("end.connections_unanswered", who=entry, count=count))
    if proc.coverage.lacks_calls and any(link.received is None for link in _clients(proc)):
        return unclear(fact("end.connections_unread", who=entry))
    return None


def _only_polls(edge: Edge) -> bool:
    """Return whether a guessed engine only pauses and changes nothing, which is normal with no request open."""
    engine = edge.target if edge.inferred else None
    return isinstance(engine, ThreadNode) and engine.motion == "unread" and progress.pauses(engine)


def as_an_idle_entry(job: Job, entry: ThreadNode, need: Need) -> Need:
    """Return an idle server's need, with edges to its stopped processes and to tasks stuck in the job's own code."""
    if isinstance(entry, TaskNode) and (worker := candidates.worker_below(entry)):
        return base.waits_for("relation.waits_beside", worker)
    suspects = _stopped(entry.proc)
    for proc in family.with_descendants(entry.proc):
        suspects += [task for task in tasks.own_tasks(proc.main) if task.mechanism == "lock"]
    if isinstance(entry, TaskNode):
        suspects += [engine for engine in _engines(job, entry) if not engine.is_idle]
    edges = need.edges + guesses(suspects, "possible", "inferred.stuck_handler")
    end = _unless_idle(job, entry) or need.end
    return Need(end, tuple(edge for edge in edges if not _only_polls(edge)), need.any_of)
