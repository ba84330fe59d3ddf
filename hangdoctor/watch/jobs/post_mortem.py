"""Keeps what is needed to write a bundle of a job that has died of its own timeout."""

import contextlib
import socket
import time
from collections.abc import Iterable

from msgspec.structs import replace

from hangdoctor.analysis.impact.deadlines import logs_its_end
from hangdoctor.analysis.pipeline import survey
from hangdoctor.model import CAPTURE_FORMAT, Capture, History, Log, Process, Snapshot
from hangdoctor.observe import remains
from hangdoctor.observe.collectives import dump_owners, flight_recorder
from hangdoctor.observe.files import logs
from hangdoctor.observe.linux.environment import read_variables
from hangdoctor.observe.recorder import probe_worker
from hangdoctor.redact.secrets import snapshot_without
from hangdoctor.system import procfs
from hangdoctor.watch.jobs.kept_reader import READER
from hangdoctor.watch.jobs.steps import Reader

_MARK_EVERY_S = 5.0
# A file system's clock lags ours.
_CLOCK_SLACK_S = 1.0
_LIMIT_S = 10.0


def _is_the_jobs_own(process: Process) -> bool:
    return process.in_job and not (process.pool and process.pool.is_daemon)


def _writes_errors_to_a_stream(process: Process) -> bool:
    return any(file.fd == 2 and file.kind != "file" for file in process.files)


class PostMortem:
    def __init__(self, named_logs: Iterable[str], user: int | None) -> None:
        self._logs = {path: Log(path) for path in named_logs}
        self._has_named_logs = bool(self._logs)
        self._sizes: dict[str, int] = {}
        self._prefixes: set[str] = set()
        self._members: dict[int, dump_owners.Member] = {}
        self._programs: set[str | None] = set()
        self._variables: set[tuple[str, str]] = set()
        self._user, self._reader = user, Reader()
        self._last_check: Capture | None = None
        self.errors_are_unread = False
        """Whether stderr is a pipe or the like in all that was last read of the job here. A pipe is never read."""
        self._healthy_at, self._marked_at = time.time(), float("-inf")

    def note(self, capture: Capture) -> None:
        """Note where the job's files are, which can only be asked while it lives."""
        self._last_check = capture
        for snapshot in capture.snapshots:
            if snapshot.host == socket.gethostname():
                job = [process for process in snapshot.processes if _is_the_jobs_own(process)]
                self._logs |= {file.path: Log(file.path, pids=file.pids) for file in logs.log_files(job)}
                read = [process for process in job if process.files]
                if read and not self._has_named_logs:
                    self.errors_are_unread = all(map(_writes_errors_to_a_stream, read))
                self._note_ranks(snapshot, job)
                self._note_variables(job)
                if self._user is None and job:
                    self._user = procfs.owner(job[0].pid or 0)
        if unmarked := [path for path in self._logs if path not in self._sizes]:
            self._sizes |= dict(self._reader.ask(logs.read_sizes, unmarked))

    def _note_ranks(self, snapshot: Snapshot, job: list[Process]) -> None:
        ranks = [process for process in job if not process.vanished and flight_recorder.may_dump(process)]
        new = [replace(rank, threads=(), tasks=(), samples=()) for rank in ranks if rank.pid not in self._members]
        self._members |= {member.pid: member for member in dump_owners.members_of(snapshot, ranks)}
        if new:
            with READER.lent() as worker:
                self._prefixes.update(worker.call(flight_recorder.read_prefixes, new[:1]).values)

    def _note_variables(self, job: list[Process]) -> None:
        """Keep each program's environment, so that its secrets can be cut from logs that are read after its death."""
        pids = {process.name: process.pid for process in job if process.environment is not None}
        new_names = pids.keys() - self._programs
        if self._logs and new_names:
            self._programs |= new_names
            with READER.lent() as worker:
                self._variables.update(*worker.call(read_variables, [pids[name] for name in new_names]).values)

    def mark_healthy(self) -> None:
        """Note how long the logs are: a timeout that was logged before now did not end the job."""
        self._healthy_at = time.time()
        if self._logs and time.monotonic() - self._marked_at > _MARK_EVERY_S:
            self._marked_at = time.monotonic()
            self._sizes |= dict(self._reader.ask(logs.read_sizes, list(self._logs)))

    def capture(self, stall: Capture | None, history: History, was_stalled: bool) -> Capture | None:
        """Return a capture of the dead job, if it logged or dumped a timeout, or if it `was_stalled` anyway."""
        check, members = stall or self._last_check, list(self._members.values())
        self._members, self._last_check = {}, None
        if check is None or not check.snapshots:
            return None
        since = self._healthy_at - _CLOCK_SLACK_S
        with contextlib.closing(probe_worker(deadline=time.monotonic() + _LIMIT_S)) as worker:
            tails = worker.call(remains.read_logs, list(self._logs.values()), self._sizes, self._user).values
            dumps = worker.call(remains.read_dumps, self._prefixes, members, since, self._user).values
        self._sizes, self._healthy_at = {}, time.time()
        new_lines = [replace(log, lines=log.lines[len(log.lines) - (log.new_lines or 0) :]) for log in tails]
        news = Capture(CAPTURE_FORMAT, (Snapshot(logs=tuple(new_lines)),), rules=check.rules)
        has_pending = any(not entry.finished for dump in dumps for entry in dump.entries)
        if not (was_stalled or has_pending or logs_its_end(survey(news))):
            return None
        first, *rest = check.snapshots
        read = {log.name for log in tails} | {dump.source for dump in dumps}
        older_logs = [log for log in first.logs if log.name not in read]
        first = replace(
            first,
            logs=(*(replace(log, new_lines=None) for log in tails), *older_logs),
            flight_records=(*(record for record in first.flight_records if record.source not in read), *dumps),
        )
        first = snapshot_without(first, self._variables)
        return replace(check, snapshots=(first, *rest), history=history)
