"""The job: a capture as linked nodes. `linking` builds the nodes, and the pipeline attaches each stage's result."""

import functools

from hangdoctor.analysis.job import linking
from hangdoctor.analysis.job.nodes import Group, Host, Node, ProcessNode, TaskNode, ThreadNode, few_of_each_kind
from hangdoctor.analysis.job.recorded_nodes import RecordedGroup, RecordedRank
from hangdoctor.knowledge.line_search import LineSearch
from hangdoctor.knowledge.rules import load_rules
from hangdoctor.model import Capture, Socket

__all__ = [
    "Group",
    "Host",
    "Job",
    "Node",
    "ProcessNode",
    "RecordedGroup",
    "RecordedRank",
    "TaskNode",
    "ThreadNode",
    "few_of_each_kind",
]


class Job:
    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self.rules = load_rules(capture.rules)
        self.hosts = list(map(linking.link_host, sorted(capture.snapshots, key=lambda snapshot: snapshot.host or "")))
        self.procs = [proc for host in self.hosts for proc in host.procs]
        self.members = [proc for proc in self.procs if proc.record.in_job]
        if len(self.members) == 1:
            self.members[0].alone = True
        self.watched = any(host.snapshot.live for host in self.hosts)
        """Some host was observed over time, and not only pasted."""
        self.gaps = (*capture.gaps, *(gap for host in self.hosts for gap in host.snapshot.gaps))
        # `pipeline.survey` fills in the rest.
        self.groups: list[Group] = []
        self.recorded_groups: list[RecordedGroup] = []
        self.recorded: dict[ProcessNode, RecordedRank] = {}
        """The records of each process that is a rank."""
        self.entries: dict[ThreadNode, None] = {}
        """The threads whose waits are the job's: each rank's main thread, or the program's."""
        self.requests: dict[ThreadNode, list[ThreadNode]] = {}
        """The handler of each unanswered request, with its team: the tasks and threads that are busy with it."""

    @functools.cached_property
    def handlers(self) -> dict[ThreadNode, ThreadNode]:
        """Each member of a request's team, with that request's handler."""
        return {member: handler for handler, team in self.requests.items() for member in team}

    @functools.cached_property
    def log_search(self) -> LineSearch:
        return LineSearch(line for host in self.hosts for log in host.snapshot.logs for line in log.lines)

    @functools.cached_property
    def samples(self) -> int:
        return max((len(thread.waits) for thread in self.entries), default=0)

    @functools.cached_property
    def window_s(self) -> float | None:
        return max(filter(None, (proc.watched_s for proc in self.members)), default=None)

    def tcp_peer(self, proc: ProcessNode, socket: Socket) -> ProcessNode | None:
        """Return the process, on any host, that has the other end of a TCP connection."""
        return self._tcp_ends.get((_address_scope(proc, socket.peer), socket.peer, socket.local))

    @functools.cached_property
    def _tcp_ends(self) -> dict[tuple[Host | None, str | None, str | None], ProcessNode]:
        return {
            (_address_scope(proc, file.socket.local), file.socket.local, file.socket.peer): proc
            for proc in self.procs
            for file in proc.record.files
            if file.socket and file.socket.protocol == "tcp"
        }


def _address_scope(proc: ProcessNode, address: str | None) -> Host | None:
    """Return the process's host for a loopback address, which means something else on each host."""
    return proc.host if (address or "").startswith(("127.", "[::1]")) else None
