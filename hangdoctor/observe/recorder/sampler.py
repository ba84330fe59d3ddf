"""Samples a job's processes on a few workers, and keeps the history of each process."""

import itertools
import math
import os
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from hangdoctor.model import Gap, Process, ThreadSample
from hangdoctor.observe.collectives.nccl.layout import Libraries
from hangdoctor.observe.collectives.recorder_search import Slots
from hangdoctor.observe.cpython.pyspy import find_py_spy, paused_native_stacks
from hangdoctor.observe.job import discovery
from hangdoctor.observe.job.discovery import Member
from hangdoctor.observe.joined_samples import History
from hangdoctor.observe.other_ends import Outsider, Wanted, find_outsiders
from hangdoctor.observe.probe.entry import answer
from hangdoctor.observe.probe.messages import ADD_PAUSE, MEMORY, Request, joined
from hangdoctor.observe.recorder.options import Options
from hangdoctor.observe.workers import Worker, unkillable_probes
from hangdoctor.system import procfs
from hangdoctor.system.child import Outcome

T = TypeVar("T")

# A worker takes about 20 MB, so only a large job gets more than a few.
_FEW_WORKERS, _MOST_WORKERS, _PROCESSES_PER_WORKER = 3, 8, 8
# An operation that stalls on this many processes is not tried on the rest.
_MOST_STALLS = 3
# Each worker's CPU time for the state of loops in one hurried sample. A rank's takes under half of this.
_LOOP_STATE_S = 0.15

# Where torch and NCCL keep their records. These outlive a sampler, because each check of a watchdog has new workers.
_slots: Slots = {}
_nccl: Libraries = {}


def _is_stopped_or_in_kernel(sample: ThreadSample) -> bool:
    return sample.state in ("D", "T", "t", "Z") or "request_wait" in (sample.wchan or "")


def _worker_count(wanted: int) -> int:
    return max(2, min(wanted, _MOST_WORKERS, len(os.sched_getaffinity(0))))


def first_worker_count() -> int:
    """Return how many workers a sampler starts before it knows the job's size."""
    return _worker_count(_FEW_WORKERS)


class Sampler:
    def __init__(self, options: Options, began: float, start_worker: Callable[[], Worker]) -> None:
        self._options, self._began, self._start_worker = options, began, start_worker
        self.workers: list[Worker] = []
        self._add_workers(_FEW_WORKERS)
        self.py_spy = find_py_spy()
        self.histories: dict[Member, History] = {}
        self.peers: dict[int | None, Process] = {}
        self.gaps: dict[Gap, None] = {}
        self.stalls = Counter(dict.fromkeys(unkillable_probes().values(), _MOST_STALLS))

    def _add_workers(self, wanted: int) -> None:
        count = self._options.workers or _worker_count(wanted)
        while len(self.workers) < count:
            self.workers.append(self._start_worker())

    def _note_gap(self, outcome: Outcome[T], pid: int | None = None) -> list[T]:
        """Keep the outcome's gap, if it has one, and return its values."""
        if gap := outcome.gap(pid):
            self.gaps[gap] = None
        return outcome.values

    def find_job(self, targets: list[int]) -> None:
        answers: list[list[Member]] = []
        if self._options.whole_job:
            answers = self._note_gap(self.workers[0].call(discovery.find_job, targets, os.getpid()))
        members = answers[-1] if answers else self._members(procfs.Table(), targets)
        self.histories = {member: History() for member in members}
        self._add_workers(len(members) // _PROCESSES_PER_WORKER)

    def _members(self, table: procfs.Table, roots: list[int]) -> list[Member]:
        family = discovery.members(table, roots, os.getpid())
        return family if self._options.whole_job else [member for member in family if member.pid in roots]

    def sample(self, index: int, meanwhile: Callable[[], object]) -> None:
        """Sample every known process, and the children that the job has started since the last sample."""
        table = procfs.Table()
        present = {Member(pid, stat.started) for pid, stat in table.stats.items()}
        alive = [member.pid for member, history in self.histories.items() if history.in_job and member in present]
        family = self._members(table, alive)
        for member in family:
            self.histories.setdefault(member, History())
        remaining = [member for member, history in self.histories.items() if not history.vanished]
        self._sample_all(remaining, index, meanwhile)
        family_pids = {member.pid for member in family}
        for member, history in self.histories.items():
            if history.in_job and history.readings and (last := history.readings[-1]).sample.index == index:
                listed = table.children.get(member.pid, ())
                children = tuple(child for child in listed if child in family_pids)
                last.sample = replace(last.sample, children=children, has_other_children=len(children) < len(listed))

    def add_outsiders(self, wanted: set[Wanted]) -> None:
        """Find the processes that hold the wanted ends, and take their first sample."""
        known = {member.pid for member in self.histories}
        holders = self._note_gap(self.workers[0].call(find_outsiders, wanted, known))
        self.peers = {peer.pid: peer for peer in holders if isinstance(peer, Process)}
        added = {outsider.member: outsider.counters_only for outsider in holders if isinstance(outsider, Outsider)}
        for member, counters_only in added.items():
            self.histories[member] = History(in_job=False, skipped_operations={MEMORY} if counters_only else set())
        self._sample_all(list(added), 0)

    def _sample_all(self, members: list[Member], index: int, meanwhile: Callable[[], object] = lambda: None) -> None:
        # A process stays with one worker, which remembers its last sample.
        worker_of = dict(zip(self.histories, itertools.cycle(self.workers)))
        futures = [worker_of[member].submit(self._sample_one, worker_of[member], member, index) for member in members]
        meanwhile()
        for future in futures:
            future.result()

    def _request(self, member: Member, index: int) -> Request:
        """Return what to ask of a probe. Each operation that has stalled too often is left out, with a gap."""
        history = self.histories[member]
        given_up = {operation for operation, count in list(self.stalls.items()) if count >= _MOST_STALLS}
        for operation in given_up - history.skipped_operations:
            self.gaps[Gap("skipped", operation, "skipped, because the same read got stuck earlier", pid=member.pid)] = (
                None
            )
        skip = frozenset(history.skipped_operations | given_up)
        salt, compared = self._options.salt, self._options.window_s > 0
        learnt = dict(_slots), dict(_nccl)
        request = Request(member, index, self._began, history.in_job, skip, self.py_spy, salt, compared, *learnt)
        return request._replace(loop_state_s=_LOOP_STATE_S if self._options.hurried else math.inf)

    def _sample_one(self, worker: Worker, member: Member, index: int) -> None:
        history = self.histories[member]
        outcome = worker.child.run(answer, self._request(member, index))
        reading, stat = joined(outcome.values), procfs.stat(member.pid)
        if stat and stat.started != member.started:
            # The PID was reused meanwhile, and part of the reading may be of the new process.
            history.vanished = True
            return
        if reading:
            history.readings.append(reading)
            _slots.update(reading.records.slots if reading.records else {})
            _nccl.update(reading.nccl.libraries if reading.nccl else {})
        if not outcome.gap() and not reading:
            history.vanished = True
        elif stat and not stat.ended:
            self._note_gap(outcome, member.pid)
            self.gaps |= dict.fromkeys(reading.gaps if reading else ())
            if outcome.stalled or outcome.error:
                history.skipped_operations.add(outcome.operation)
                self.stalls[outcome.operation] += outcome.stalled

    def add_paused_stacks(self) -> None:
        """Pause each Python process of the job, and put py-spy's native stacks into its last reading."""
        for member, history in self.histories.items():
            last = history.current_reading if history.in_job else None
            if not (last and last.process.python and self.py_spy):
                continue
            # With one thread stuck in the kernel, a pause would freeze all the others for as long.
            if any(_is_stopped_or_in_kernel(thread.sample) for thread in last.threads):
                gap = Gap(
                    "skipped",
                    "py-spy --native",
                    "skipped, because a thread is stopped or stuck in the kernel",
                    pid=member.pid,
                )
                self.gaps[gap] = None
                continue
            outcome = self.workers[0].call(paused_native_stacks, self.py_spy, member.pid)
            for stacks in self._note_gap(outcome, member.pid):
                for thread in last.threads:
                    thread.native = stacks.get(thread.ident or 0) or thread.native
                self.gaps = {gap: None for gap in self.gaps if (gap.pid, gap.remedy) != (member.pid, ADD_PAUSE)}
