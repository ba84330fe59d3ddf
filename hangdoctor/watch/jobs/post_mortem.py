"""Keeps what is needed to write a bundle of a job that has died of its own timeout."""

import contextlib
import socket
import time
from collections.abc import Iterable

from msgspec.structs import replace

from hangdoctor.api import diagnosis
from hangdoctor.model import Capture, History, Log
from hangdoctor.observe import remains
from hangdoctor.observe.collectives import dump_owners, flight_recorder
from hangdoctor.observe.files import logs
from hangdoctor.observe.linux.environment import read_variables
from hangdoctor.observe.recorder import probe_worker
from hangdoctor.redact.secrets import snapshot_without
from hangdoctor.system import procfs
from hangdoctor.watch.jobs.steps import Reader

_MARK_EVERY_S = 5.0
# A file system's clock lags ours.
_CLOCK_SLACK_S = 1.0
_LIMIT_S = 10.0


class PostMortem:
    def __init__(self, named_logs: Iterable[str], user: int | None) -> None:
        self._logs = {path: Log(path) for path in named_logs}
        self._sizes: dict[str, int] = {}
        self._prefixes: set[str] = set()
        self._members: dict[int, dump_owners.Member] = {}
        self._programs: set[str | None] = set()
        self._variables: set[tuple[str, str]] = set()
        self._user, self._reader = user, Reader()
        self._last_look: Capture | None = None
        self._healthy_at, self._marked_at = time.time(), float("-inf")

    def note(self, capture: Capture) -> None:
        """Where the job's files are can only be asked while it lives."""
        self._last_look = capture
        for snapshot in (each for each in capture.snapshots if each.host == socket.gethostname()):
            job = [each for each in snapshot.processes if each.in_job and not (each.pool and each.pool.is_daemon)]
            self._logs |= {each.path: Log(each.path, pids=each.pids) for each in logs.log_files(job)}
            ranks = [each for each in job if not each.vanished and flight_recorder.may_dump(each)]
            new = [replace(each, threads=(), tasks=(), samples=()) for each in ranks if each.pid not in self._members]
            self._members |= {each.pid: each for each in dump_owners.members_of(snapshot, ranks)}
            if new:
                with contextlib.closing(probe_worker()) as worker:
                    self._prefixes.update(worker.call(flight_recorder.read_prefixes, new[:1]).values)
            # The logs that are read after its death must lose its secrets too.
            unread = {each.name: each.pid for each in job if each.environment is not None}
            if self._logs and (names := unread.keys() - self._programs):
                self._programs |= names
                with contextlib.closing(probe_worker()) as worker:
                    self._variables.update(*worker.call(read_variables, [unread[each] for each in names]).values)
            if self._user is None and job:
                self._user = procfs.owner(job[0].pid or 0)
        if unmarked := [path for path in self._logs if path not in self._sizes]:
            self._sizes |= dict(self._reader.ask(logs.read_sizes, unmarked))

    def mark_healthy(self) -> None:
        """A timeout that was logged before now did not end the job."""
        self._healthy_at = time.time()
        if self._logs and time.monotonic() - self._marked_at > _MARK_EVERY_S:
            self._marked_at = time.monotonic()
            self._sizes |= dict(self._reader.ask(logs.read_sizes, list(self._logs)))

    def capture(self, stall: Capture | None, stood_s: float, is_long: bool) -> Capture | None:
        """None unless the job logged or dumped a timeout, or died in a long stall. `stall` has the looks at that."""
        look, members = stall or self._last_look, list(self._members.values())
        self._members, self._last_look = {}, None
        if look is None or not look.snapshots:
            return None
        since = self._healthy_at - _CLOCK_SLACK_S
        with contextlib.closing(probe_worker(deadline=time.monotonic() + _LIMIT_S)) as worker:
            tails = worker.call(remains.read_logs, list(self._logs.values()), self._sizes, self._user).values
            dumps = worker.call(remains.read_dumps, self._prefixes, members, since, self._user).values
        self._sizes, self._healthy_at = {}, time.time()
        fresh = [replace(each, lines=each.lines[len(each.lines) - (each.new_lines or 0) :]) for each in tails]
        first, *rest = look.snapshots
        has_pending = any(not entry.finished for each in dumps for entry in each.entries)
        if not (is_long or has_pending or diagnosis.logs_its_end(fresh, look.rules)):
            return None
        read = {each.name for each in tails} | {each.source for each in dumps}
        first = replace(
            first,
            logs=(*(replace(each, new_lines=None) for each in tails), *(x for x in first.logs if x.name not in read)),
            flight_records=(*(each for each in first.flight_records if each.source not in read), *dumps),
        )
        first = snapshot_without(first, self._variables)
        return replace(look, snapshots=(first, *rest), history=History("ended", stood_s if stall else None))
