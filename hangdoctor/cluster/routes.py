"""How the collector is started on each host: from an installation there, or sent to a Python there."""

import os
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from hangdoctor.cluster import failures
from hangdoctor.cluster.launchers import Command, Launch
from hangdoctor.cluster.protocol import Python, Reply, Request
from hangdoctor.cluster.replies import Replies
from hangdoctor.cluster.shipping import wheels
from hangdoctor.cluster.shipping.libraries import Library
from hangdoctor.cluster.shipping.payload import PYTHON_FLAGS, Payload, build, survey_script
from hangdoctor.errors import TargetError
from hangdoctor.model import Gap
from hangdoctor.phrases import listed

_HANGDOCTOR = "hangdoctor"
# Each is tried by itself, since an image may have no shell.
_PYTHONS = ("python3", "python", *(f"python3.{minor}" for minor in range(10, 16)), "/opt/conda/bin/python")
# A collector answers a protocol that it does not know with its greeting alone.
_GREETING_ONLY = Request(protocol=0)
_DOWNLOAD_S = 120
_STRAGGLER_S = 2
# A watchdog does not search, or call pip, in vain at every check.
_SEARCH_AGAIN_S = 300
_INSTALL = "install hangdoctor there, or give its path with --remote-command"
_MORE_TIME = "give a longer --deadline, or install hangdoctor there"
_NO_PYTHON = "it has no Python on PATH", f"put Python 3.10 or later on PATH there, or {_INSTALL}"
_PASS_INPUT = "make the launcher forward standard input, as `kubectl exec -i` does; or install hangdoctor there"


class Route(NamedTuple):
    words: tuple[str, ...]
    payload: Payload | None = None

    def command(self, request: Request) -> Command:
        if self.payload:
            return Command((*self.words, *PYTHON_FLAGS), self.payload.script(request))
        return Command((*self.words, "collect", request.word()))


ON_PATH = Route((_HANGDOCTOR,))


def same_installation() -> Route:
    """Return the route to this very installation. Most clusters share it, and few have it on a remote PATH."""
    beside = shutil.which("hangdoctor", path=os.path.dirname(sys.executable))
    return Route((beside,) if beside else (sys.executable, "-m", "hangdoctor"))


@dataclass
class Routes:
    """What has been learnt of the hosts, for the next capture of the same target."""

    by_host: dict[str, Route] = field(default_factory=dict)
    payloads: dict[Python, Payload] = field(default_factory=dict)
    dead_ends: dict[str, tuple[float, Gap]] = field(default_factory=dict)

    def known_gaps(self, hosts: list[str]) -> dict[str, Gap]:
        since = time.monotonic() - _SEARCH_AGAIN_S
        return {host: gap for host, (when, gap) in self.dead_ends.items() if host in hosts and when > since}


@dataclass
class _HostSearch:
    first: Gap
    """Why the first route has failed."""
    programs: list[str]
    """The programs that are yet to be tried."""
    tried: set[str] = field(default_factory=set)
    obstacle: tuple[str, str] | None = None
    """The first reason, and its remedy, that says more than that a name is missing."""
    may_be_transient: bool = False
    """A failure was not understood, and may be the launcher's."""

    def note(self, reply: Reply) -> None:
        """Note why the first of the programs is of no use."""
        program = self.programs.pop(0)
        self.tried.add(program)
        if program == _HANGDOCTOR:
            if reply.hello:
                self.first = failures.gap(self.first.host or "", reply, [program])
        elif python := reply.python:
            # That Python has looked for the others, so their names need not be guessed.
            self.programs = [name for name in python.others if name not in self.tried]
            self.obstacle = self.obstacle or ("its Python {}.{} {}".format(*python.version, python.obstacle), _INSTALL)
        elif reply.hello:
            self.programs, self.obstacle = [], ("its launcher runs hangdoctor, whatever the command", _INSTALL)
        elif failures.is_missing(reply, [program]):
            return
        elif reply.status == 0:
            self.programs, self.obstacle = [], ("its launcher does not forward standard input", _PASS_INPUT)
        else:
            self.may_be_transient = True
            self.obstacle = self.obstacle or (f"for {program}, {reply.error or failures.ending(reply)}", _INSTALL)


class Search:
    """Finds a route for the hosts on which the first route has failed. Each attempt tries one program on each."""

    def __init__(
        self, routes: Routes, launch: Launch, until: float, may_overrun: bool, say: Callable[[str], None]
    ) -> None:
        """With `may_overrun`, a download has a limit of its own, and its time is counted in `overrun_s`."""
        self._routes, self._launch, self._until, self._may_overrun, self._say = routes, launch, until, may_overrun, say
        self._by_host: dict[str, _HostSearch] = {}
        self.gaps: dict[str, Gap] = {}
        self.overrun_s = 0.0

    def run(self, first_gaps: dict[str, Gap], attempt_s: float) -> None:
        """Search. An attempt takes `attempt_s`, and the shortest search that sends anything needs two attempts."""
        for host, gap in first_gaps.items():
            self._routes.by_host.pop(host, None)
            self._routes.dead_ends.pop(host, None)
            programs = _PYTHONS if gap.kind == "mismatch" else (_HANGDOCTOR, *_PYTHONS)
            self._by_host[host] = _HostSearch(gap, list(programs))
        if time.monotonic() + 2 * attempt_s < self._until:
            while time.monotonic() < self._until + self.overrun_s and self._attempt():
                pass
        for host, search in self._by_host.items():
            if not search.programs:
                self._dead_end(host, search, *search.obstacle or _NO_PYTHON)
                continue
            self.gaps[host] = _not_sent(search.first, "the time ran out before its Python answered", _MORE_TIME)
            if search.programs[0] == _HANGDOCTOR:
                # hangdoctor may yet be there, and the capture itself will show that.
                self._routes.by_host[host] = ON_PATH

    def _attempt(self) -> bool:
        """Try the next program on each host, and return whether any was left to try."""
        programs = {host: search.programs[0] for host, search in self._by_host.items() if search.programs}
        if not programs:
            return False
        survey, greeting = survey_script(), ON_PATH.command(_GREETING_ONLY)
        commands = {
            host: greeting if name == _HANGDOCTOR else Command((name, *PYTHON_FLAGS), survey)
            for host, name in programs.items()
        }
        listener = Replies(commands, _STRAGGLER_S)
        self._launch(commands, listener, self._until + self.overrun_s)
        usable: dict[Python, list[str]] = {}
        for host, reply in listener.by_host.items():
            if programs[host] == _HANGDOCTOR and reply.hello and reply.compatible:
                self._routes.by_host[host] = ON_PATH
                del self._by_host[host]
            elif reply.python and not reply.python.obstacle:
                usable.setdefault(reply.python, []).append(host)
            elif reply.done:
                self._by_host[host].note(reply)
        for python, hosts in usable.items():
            self._prepare(python, {host: self._by_host.pop(host) for host in hosts})
        return True

    def _dead_end(self, host: str, search: _HostSearch, why: str, remedy: str) -> None:
        self.gaps[host] = _not_sent(search.first, why, remedy)
        if not search.may_be_transient:
            self._routes.dead_ends[host] = time.monotonic(), self.gaps[host]

    def _prepare(self, python: Python, searches: dict[str, _HostSearch]) -> None:
        try:
            payload = self._routes.payloads.get(python) or build(
                python, lambda libraries: self._fetch(libraries, python, list(searches))
            )
        except TargetError as error:
            for host, search in searches.items():
                self._dead_end(host, search, error.problem, error.remedy)
        else:
            self._routes.payloads[python] = payload
            self._routes.by_host |= {host: Route((search.programs[0],), payload) for host, search in searches.items()}

    def _fetch(self, libraries: Sequence[Library], python: Python, hosts: list[str]) -> wheels.Files:
        began = time.monotonic()
        limit_s = _DOWNLOAD_S if self._may_overrun else max(1.0, self._until - began)
        self._say(
            f"To run on {listed(hosts, 3)} ({python}), hangdoctor is downloading "
            f"{', '.join(library.requirement for library in libraries)} into {wheels.cache_folder()}. "
            f"pip may take up to {limit_s:.0f} s{', on top of the usual time' if self._may_overrun else ''}."
        )
        try:
            return wheels.fetch(libraries, python, limit_s)
        finally:
            if self._may_overrun:
                self.overrun_s += time.monotonic() - began


def _not_sent(first: Gap, why: str, remedy: str) -> Gap:
    lack = first.why if first.kind == "mismatch" else "hangdoctor was not found there"
    return replace(first, why=f"{lack}, and it could not be sent: {why}", remedy=remedy)
