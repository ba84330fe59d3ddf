"""Asks every host for the same window, and makes one capture of the answers."""

import contextlib
import re
import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from hangdoctor.cluster import failures, launchers, slurm, slurm_steps, ssh
from hangdoctor.cluster.protocol import MOST_WAIT_S, NO_PROCESS, Reply, Request
from hangdoctor.cluster.replies import RepliesOfOneWindow
from hangdoctor.cluster.routes import ON_PATH, Route, Routes, Search, same_installation
from hangdoctor.errors import JobEndedError, TargetError, UsageError
from hangdoctor.model import CAPTURE_FORMAT, Capture, Gap, Snapshot
from hangdoctor.observe.recorder import Options
from hangdoctor.phrases import listed

# What must be left beside the window, to capture again, and to search for a route before that.
_ANOTHER_CAPTURE_S, _SEARCH_S = 8, 4
_AS_OWNER = "run this as the job's owner"
_CHECK_HOSTS = "check --match, and that the hosts can be reached with no password"


@dataclass(frozen=True)
class Target:
    hosts: list[str]
    launch: launchers.Launch
    request: Request
    remote_command: str | None = None
    may_give_nothing: bool = False
    """Whether the caller makes the error itself, if no host gives a capture."""
    routes: Routes = field(default_factory=Routes, compare=False, repr=False)


def _words(text: str, flag: str) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UsageError(f"{flag} cannot be split into words: {error}.", "Check its quotes.") from None
    if not words:
        raise UsageError(f"{flag} is empty.", "Give a command.")
    return words


def check_pattern(match: str) -> None:
    try:
        re.compile(match)
    except re.error as error:
        remedy = "Give part of the job's command line, such as train.py."
        raise UsageError(f"--match is not a regular expression: {error}.", remedy) from None


def on_hosts(hosts: list[str], match: str, via: str | None, remote_command: str | None) -> Target:
    check_pattern(match)
    if via is None:
        return Target(hosts, ssh.launch, Request(match=match), remote_command)
    if "{host}" not in via:
        raise UsageError("--via must contain {host}.", "Write it as: --via 'kubectl exec -i {host} --'.")
    template = _words(via, "--via")
    launch = launchers.per_host(lambda host: [word.replace("{host}", host) for word in template])
    return Target(hosts, launch, Request(match=match), remote_command)


def in_slurm(job_id: str, remote_command: str | None, limit_s: float = 10) -> Target:
    job = slurm.find(job_id, limit_s)
    if job.state != "RUNNING":
        raise TargetError(
            f"Slurm job {job_id} is {job.state}, not running.", "hangdoctor can only attach to a running job."
        )
    return Target(job.nodes, slurm_steps.launch_in(job), Request(slurm_job=job.number), remote_command)


class _Gathering:
    """Asks every host. If one lacks the collector, it finds a route to that host, and asks all of them again."""

    def __init__(self, target: Target, options: Options, spent_s: float) -> None:
        self.target, self.options = target, options
        self.spare_s = options.limit_s - options.window_s
        self.until = time.monotonic() - spent_s + options.limit_s - min(2.5, self.spare_s / 3)
        chosen = target.remote_command
        self.usual = same_installation() if chosen is None else Route(tuple(_words(chosen, "--remote-command")))
        self.may_search = set(target.hosts if chosen is None else ())
        self.replies: dict[str, Reply] = {}
        self.gaps = target.routes.known_gaps(target.hosts)

    def _route(self, host: str) -> Route:
        return self.target.routes.by_host.get(host, self.usual)

    def _needs_another_route(self, host: str, reply: Reply) -> bool:
        if host not in self.may_search:
            return False
        if not reply.compatible:
            return not self.target.request.slurm_job
        route = self._route(host)
        # A collector that could be sent before, and does not start now, may have met another image.
        return failures.is_missing(reply, route.words) or bool(route.payload and reply.error and not reply.hello)

    def _request(self, routes: set[Route]) -> Request:
        # A collector that is sent starts later than an installed one, and later still if it has to be compiled.
        is_mixed = len({route.payload for route in routes}) > 1
        wait_s = min(2 * MOST_WAIT_S if is_mixed else MOST_WAIT_S, self.spare_s / 6)
        return replace(
            self.target.request,
            start_at=time.time() + (wait_s if self.options.window_s else 0),
            most_wait_s=max(wait_s, MOST_WAIT_S),
            window_s=self.options.window_s,
            pause=self.options.pause,
            ask_nccl=self.options.ask_nccl,
            deadline_s=max(1.0, self.until - time.monotonic() - min(3, self.spare_s / 5)),
            salt=self.options.salt,
            inquiry=self.options.inquiry,
        )

    @property
    def _latest_start(self) -> float:
        return self.until - self.options.window_s

    def _ask(self, hosts: list[str], on_progress: Callable[[int], None]) -> RepliesOfOneWindow:
        routes = set(map(self._route, hosts))
        request = self._request(routes)
        commands = {route: route.command(request) for route in routes}
        patience_s, latest = min(3, self.spare_s / 10), self._latest_start - _ANOTHER_CAPTURE_S - _SEARCH_S
        listener = RepliesOfOneWindow(hosts, on_progress, self._needs_another_route, patience_s, latest)
        self.target.launch({host: commands[self._route(host)] for host in hosts}, listener, self.until)
        for host, reply in listener.by_host.items():
            if reply.snapshot or not (host in self.replies and self.replies[host].snapshot):
                self.replies[host] = reply
            if reply.hello:
                self.gaps.pop(host, None)
            elif reply.status and host not in listener.lacking:
                # Whatever has happened there, the next capture starts afresh.
                self.gaps[host] = self._gap(host)
                self.target.routes.by_host.pop(host, None)
        return listener

    def _search(self, lacking: dict[str, float], say: Callable[[str], None]) -> set[str]:
        """Search for other routes, and return the hosts that now have one."""
        self.may_search -= set(lacking)
        routes = self.target.routes
        if self.target.request.slurm_job:
            # Nothing is sent through srun: a node is told from the others only by its collector's greeting.
            routes.by_host |= dict.fromkeys(lacking, ON_PATH)
        else:
            # Half of what the window leaves over, since the capture has yet to come.
            until = (time.monotonic() + self._latest_start) / 2
            search = Search(routes, self.target.launch, until, self.options.deadline_s is None, say)
            search.run({host: self._gap(host) for host in lacking}, min(lacking.values()))
            self.until += search.overrun_s
            self.gaps |= search.gaps
        return lacking.keys() & routes.by_host.keys()

    def _gap(self, host: str) -> Gap:
        return self.gaps.get(host) or failures.gap(host, self.replies[host], self._route(host).words)

    def run(self, on_progress: Callable[[int], None], say: Callable[[str], None]) -> None:
        asked = [host for host in self.target.hosts if host not in self.gaps]
        while asked:
            listener = self._ask(asked, on_progress)
            if not listener.lacking or time.monotonic() >= self.until:
                return
            again = self._search(listener.lacking, say)
            if again and time.monotonic() < self._latest_start - _ANOTHER_CAPTURE_S:
                again |= {host for host, reply in self.replies.items() if reply.snapshot}
            if listener.was_given_up:
                again |= {host for host in asked if not listener.by_host[host].done}
            asked = [host for host in self.target.hosts if host in again]

    def _has_ended(self, gaps: tuple[Gap, ...]) -> bool:
        if number := self.target.request.slurm_job:
            with contextlib.suppress(TargetError):
                job = slurm.look_up(number, _SEARCH_S)
                if job is None or not job.may_run:
                    return True
        return all(gap.why == NO_PROCESS for gap in gaps)

    def capture(self) -> Capture:
        snapshots = {host: _on_host(reply.snapshot, host) for host, reply in self.replies.items() if reply.snapshot}
        gaps = tuple(self._gap(host) for host in self.target.hosts if host not in snapshots)
        if not (snapshots or self.target.may_give_nothing) and all(reply.done for reply in self.replies.values()):
            remedy = gaps[0].remedy or (_AS_OWNER if self.target.request.slurm_job else _CHECK_HOSTS)
            said = listed((f"{gap.host}: {gap.why}" for gap in gaps), 3)
            kind = JobEndedError if self._has_ended(gaps) else TargetError
            raise kind(f"No host could be read. {said}.", f"{remedy[0].upper()}{remedy[1:]}.")
        return Capture(CAPTURE_FORMAT, tuple(snapshots.values()), gaps)


def _on_host(snapshot: Snapshot, host: str) -> Snapshot:
    return replace(snapshot, host=host, gaps=tuple(replace(gap, host=host) for gap in snapshot.gaps))


def gather(
    target: Target,
    options: Options,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
    spent_s: float = 0,
    say: Callable[[str], None] = lambda text: None,
) -> Capture:
    """Return one capture of all hosts. `say` announces a download, which only a given deadline cuts short."""
    gathering, total = _Gathering(target, options, spent_s), len(target.hosts)
    gathering.run(lambda waiting: on_progress(total - waiting, total), say)
    return gathering.capture()
