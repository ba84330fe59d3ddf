"""Watches a job on this host for a window, and returns the snapshot."""

import contextlib
import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec.structs import replace

from hangdoctor.errors import TargetError, UsageError
from hangdoctor.model import Checkpoint, Gap, Process, Snapshot, StackTable
from hangdoctor.observe import context, notebooks, programs
from hangdoctor.observe.collectives.recorder_search import Slots
from hangdoctor.observe.cpython.pyspy import find_py_spy, paused_native_stacks
from hangdoctor.observe.files import checkpoints, logs
from hangdoctor.observe.gpu.watcher import GpuWatcher
from hangdoctor.observe.infiniband import PortWatcher, open_devices
from hangdoctor.observe.job import discovery
from hangdoctor.observe.job.discovery import Member
from hangdoctor.observe.job.scheduler_members import without_other_jobs
from hangdoctor.observe.joined_samples import History
from hangdoctor.observe.linux.permissions import ptrace_remedy
from hangdoctor.observe.other_ends import Outsider, Wanted, find_outsiders, wanted_ends
from hangdoctor.observe.probe.messages import ADD_PAUSE, MEMORY, Request, answer, joined
from hangdoctor.observe.workers import Worker, unkillable_probes
from hangdoctor.redact.secrets import snapshot_without
from hangdoctor.system import procfs
from hangdoctor.system.child import Outcome
from hangdoctor.system.child_main import Step

T = TypeVar("T")

STEP_LIMIT_S = 4.0
# Each takes about 20 MB, so only a large job gets more than a few.
_FEW_WORKERS, _MOST_WORKERS, _PROCESSES_PER_WORKER = 3, 8, 8
# A step that stalls on this many processes is not tried on the rest.
_MOST_STALLS = 3
# The second sample comes early, so that a deadlock is confirmed at once. The others are uneven, so that no
# steady rhythm of the job's is always caught in the same phase.
_CONFIRM_AFTER_S = 0.25
_ROUNDING_S = 0.002
_SHARES_OF_WINDOW = (0.23, 0.41, 0.62, 0.79, 1.0)

# It outlives a recorder, because each look of a watchdog has new workers.
_slots: Slots = {}


@dataclass(frozen=True)
class Options:
    window_s: float = 3.0
    deadline_s: float | None = None
    pause: bool = False
    ask_nccl: bool = False
    workers: int | None = None
    whole_job: bool = True
    """Otherwise only the processes that are named, and no GPU: a watchdog's cheap check."""
    salt: bytes = field(default_factory=lambda: os.urandom(16))
    """Keys the digests of locals. Captures that are to be compared share it; it is never stored."""

    def __post_init__(self) -> None:
        if not 0 <= self.window_s < float("inf"):
            raise UsageError(f"The window cannot be {self.window_s:g} s.", "Give 0 for one sample, or more seconds.")
        if not self.window_s < self.limit_s < float("inf"):
            raise UsageError(
                f"A window of {self.window_s:g} s does not fit a deadline of {self.limit_s:g} s.",
                "Give a longer deadline or a shorter window.",
            )

    @property
    def limit_s(self) -> float:
        return max(30.0, self.window_s + 20) if self.deadline_s is None else self.deadline_s

    def sample_times(self) -> list[float]:
        later = [self.window_s * share for share in _SHARES_OF_WINDOW]
        return sorted(
            {
                0.0,
                min(_CONFIRM_AFTER_S, self.window_s),
                *(at for at in later if at > 2 * _CONFIRM_AFTER_S),
                self.window_s,
            }
        )


def probe_worker(limit_s: float = STEP_LIMIT_S, deadline: float = float("inf")) -> Worker:
    return Worker(programs.READER, limit_s, deadline)


def resolve_targets(pids: Sequence[int]) -> list[int]:
    targets = []
    for pid in pids:
        if (process := procfs.process_of(pid)) is None:
            raise TargetError(
                f"There is no process {pid}.",
                "If nvidia-smi lists it, it has ended or belongs to another container: try `hangdoctor scan`.",
            )
        targets.append(process)
    return list(dict.fromkeys(targets))


def _is_denial(gap: Gap) -> bool:
    return gap.kind == "denied" and gap.pid is not None


class Recorder:
    def __init__(self, options: Options, cleanup: contextlib.ExitStack) -> None:
        self.options = options
        self.began, self.started_at = time.monotonic(), time.time()
        # Time is kept back for source lines and logs, and after that for the verdict and the bundle.
        spare_s = options.limit_s - options.window_s
        self.deadline = self.began + options.limit_s - min(2.0, spare_s / 4)
        self.sampling_deadline = self.deadline - min(4.0, spare_s / 4)
        limit_s = min(STEP_LIMIT_S, max(1.0, spare_s / 5))
        self._cleanup, self._limit_s = cleanup, limit_s
        self.workers: list[Worker] = []
        self._add_workers(_FEW_WORKERS)
        self.gpus = (
            cleanup.enter_context(contextlib.closing(GpuWatcher(limit_s, self.deadline))) if options.whole_job else None
        )
        self.ports: PortWatcher | None = None
        self.py_spy = find_py_spy()
        self.histories: dict[Member, History] = {}
        self.peers: dict[int | None, Process] = {}
        self.log_positions: dict[logs.LogFile, int | None] = {}
        self.gaps: dict[Gap, None] = {}
        self.stalls = Counter(dict.fromkeys(unkillable_probes().values(), _MOST_STALLS))
        self.targets: list[int] = []

    def _add_workers(self, wanted: int) -> None:
        count = self.options.workers or max(2, min(wanted, _MOST_WORKERS, len(os.sched_getaffinity(0))))
        while len(self.workers) < count:
            worker = probe_worker(self._limit_s, self.sampling_deadline)
            self.workers.append(self._cleanup.enter_context(contextlib.closing(worker)))

    def note(self, outcome: Outcome[T], pid: int | None = None) -> list[T]:
        if gap := outcome.gap(pid):
            self.gaps[gap] = None
        return outcome.values

    def ask(self, probe: Callable[..., Iterator[T | Step]], *arguments: object) -> list[T]:
        return self.note(self.workers[0].call(probe, *arguments))

    def find(self, targets: list[int]) -> None:
        self.targets = targets
        found = self.ask(discovery.find_job, targets, os.getpid()) if self.options.whole_job else []
        self.histories = {each: History() for each in (found[-1] if found else self._members(procfs.Table(), targets))}
        self._add_workers(len(self.histories) // _PROCESSES_PER_WORKER)

    def _members(self, table: procfs.Table, roots: list[int]) -> list[Member]:
        found = discovery.members(table, roots, os.getpid())
        return found if self.options.whole_job else [each for each in found if each.pid in roots]

    def sample(self, index: int, meanwhile: Callable[[], object] = lambda: None) -> None:
        table = procfs.Table()
        alive = [
            each.pid
            for each, history in self.histories.items()
            if history.in_job and each.pid in table.stats and table.stats[each.pid].started == each.started
        ]
        family = self._members(table, alive)
        for member in family:
            self.histories.setdefault(member, History())
        self._sample_all([each for each, history in self.histories.items() if not history.vanished], index, meanwhile)
        in_family = {member.pid for member in family}
        for member, history in self.histories.items():
            if history.in_job and history.readings and (last := history.readings[-1]).sample.index == index:
                children = tuple(child for child in table.children.get(member.pid, ()) if child in in_family)
                last.sample = replace(last.sample, children=children)
        if index == 0:
            first = [history.readings[0] for history in self.histories.values() if history.readings]
            if self.options.window_s:
                self.log_positions = {log: logs.write_position(log) for log in logs.log_files(r.process for r in first)}
            if self.options.whole_job and (verbs := open_devices(each.process for each in first)):
                watcher = PortWatcher(verbs, self._limit_s, self.deadline, self.began)
                self.ports = self._cleanup.enter_context(contextlib.closing(watcher))
            if self.options.whole_job and (wanted := wanted_ends(first)):
                self._add_outsiders(wanted)

    def _add_outsiders(self, wanted: set[Wanted]) -> None:
        found = self.ask(find_outsiders, wanted, {member.pid for member in self.histories})
        self.peers = {peer.pid: peer for peer in found if isinstance(peer, Process)}
        added = {
            outsider.member: History(in_job=False, skipped_steps={MEMORY} if outsider.counters_only else set())
            for outsider in found
            if isinstance(outsider, Outsider)
        }
        self.histories |= added
        self._sample_all(list(added), 0)

    def _with_peers(self, sampled: list[Process]) -> tuple[Process, ...]:
        """Return these and the peers that were only named. Each peer has at least the ends that it was found by."""
        by_pid = dict(self.peers)
        for process in sampled:
            by_pid.pop(process.pid, None)
        with_ends = (
            replace(process, files=self.peers[process.pid].files)
            if process.pid in self.peers and not process.files
            else process
            for process in sampled
        )
        return *with_ends, *by_pid.values()

    def _sample_all(self, members: list[Member], index: int, meanwhile: Callable[[], object] = lambda: None) -> None:
        # A process stays with one worker, which remembers its last sample.
        worker_of = {member: self.workers[at % len(self.workers)] for at, member in enumerate(self.histories)}
        under_way = [worker_of[each].submit(self._sample_one, worker_of[each], each, index) for each in members]
        meanwhile()
        for work in under_way:
            work.result()

    def _sample_one(self, worker: Worker, member: Member, index: int) -> None:
        history = self.histories[member]
        given_up = {step for step, count in list(self.stalls.items()) if count >= _MOST_STALLS}
        for step in given_up - history.skipped_steps:
            self.gaps[Gap("skipped", step, "that step had stalled before", pid=member.pid)] = None
        skip = frozenset(history.skipped_steps | given_up)
        salt, compared = self.options.salt, self.options.window_s > 0
        request = Request(member, index, self.began, history.in_job, skip, self.py_spy, salt, compared, dict(_slots))
        outcome = worker.child.run(answer, request)
        reading, now = joined(outcome.values), procfs.stat(member.pid)
        if now and now.started != member.started:
            # The PID went to another process meanwhile, and part of the reading may be that one's.
            history.vanished = True
            return
        if reading:
            history.readings.append(reading)
            _slots.update(reading.records.slots if reading.records else {})
        if not outcome.gap() and not reading:
            history.vanished = True
        elif now and not now.ended:
            self.note(outcome, member.pid)
            self.gaps |= dict.fromkeys(reading.gaps if reading else ())
            if outcome.stalled or outcome.error:
                history.skipped_steps.add(outcome.step)
                self.stalls[outcome.step] += outcome.stalled

    def first_read_at(self) -> float:
        """Return when the window began. The workers take a moment to start, in which nothing is seen."""
        firsts = (history.readings[0].sample.at_s or 0 for history in self.histories.values() if history.readings)
        return self.began + min(firsts, default=0) + _ROUNDING_S

    def add_paused_stacks(self) -> None:
        for member, history in self.histories.items():
            last = history.readings[-1] if history.readings and not history.vanished else None
            if not (last and self.py_spy and history.in_job and last.process.python):
                continue
            # With one thread stuck in the kernel, a pause would freeze all the others for as long.
            if any(
                each.sample.state in ("D", "T", "t", "Z") or "request_wait" in (each.sample.wchan or "")
                for each in last.threads
            ):
                self.gaps[Gap("skipped", "py-spy --native", "a thread is stopped or in the kernel", pid=member.pid)] = (
                    None
                )
                continue
            for stacks in self.note(self.workers[0].call(paused_native_stacks, self.py_spy, member.pid), member.pid):
                for thread in last.threads:
                    thread.native = stacks.get(thread.ident or 0) or thread.native
                self.gaps = {gap: None for gap in self.gaps if (gap.pid, gap.remedy) != (member.pid, ADD_PAUSE)}

    def snapshot(self) -> Snapshot:
        stacks = StackTable()
        processes = [history.process(stacks) for history in self.histories.values() if history.readings]
        processes = without_other_jobs(processes, self.targets)
        records = [history.records for history in self.histories.values() if history.records]
        denials = (self._with_remedy(gap) for gap in self.gaps if _is_denial(gap))
        host = procfs.decode(os.fsencode(socket.gethostname()))
        return Snapshot(
            host=host,
            live=True,
            started_at=self.started_at,
            targets=tuple(self.targets),
            processes=self._with_peers(processes),
            stacks=stacks.stacks(),
            flight_records=tuple(each.flight_record for each in records if each.flight_record),
            # Even an early or a partial snapshot must say what was denied, and why a record has no entries.
            gaps=tuple(replace(gap, host=host) for gap in (*denials, *(gap for each in records for gap in each.gaps))),
        )

    def _last_checkpoint(self, snapshot: Snapshot) -> Checkpoint | None:
        """The verdict does not rest on the checkpoint, so a search that fails is no gap."""
        job = [process for process in snapshot.processes if process.in_job and not (process.vanished or process.exit)]
        search = checkpoints.search_for(job)
        if search is None or self.stalls[checkpoints.STEP]:
            return None
        return self.workers[0].call(checkpoints.find_newest, search).last()

    def finish(self) -> Snapshot:
        for worker in self.workers:
            worker.child.deadline = self.deadline
        if self.gpus is None:
            return notebooks.with_cells(context.with_own_sources(self.snapshot(), self.workers[0]), self.workers[0])
        self.gpus.stop()
        if self.ports and self.options.window_s:
            self.ports.stop()
        if self.options.pause:
            self.add_paused_stacks()
        snapshot = self.snapshot()
        snapshot, gaps = context.complete(
            snapshot, self.workers, self.log_positions, self.py_spy, self.options.ask_nccl
        )
        snapshot = notebooks.with_cells(snapshot, self.workers[0])
        driver, gpu_gaps = self.gpus.result()
        ports, port_gaps = self.ports.result() if self.ports else ((), [])
        snapshot = replace(snapshot, ports=ports, checkpoint=self._last_checkpoint(snapshot))
        gaps = [*(gap for gap in self.gaps if not _is_denial(gap)), *snapshot.gaps, *gaps, *gpu_gaps, *port_gaps]
        if driver.absent:
            gaps = [gap for gap in gaps if gap.what != context.KERNEL_LOG]
        for pid, step in unkillable_probes().items():
            gaps.append(
                Gap(
                    "abandoned",
                    f"hangdoctor's probe {pid}",
                    f"it is stuck in the kernel ({step}), and ends when that does",
                )
            )
        gaps = [replace(self._with_remedy(gap), host=snapshot.host) for gap in gaps]
        return replace(snapshot, driver=driver, gaps=tuple(gaps))

    def _with_remedy(self, gap: Gap) -> Gap:
        if gap.pid and _is_denial(gap) and not gap.remedy:
            return replace(gap, remedy=ptrace_remedy(procfs.owner(gap.pid)))
        return replace(gap, remedy=None) if self.options.pause and gap.remedy == ADD_PAUSE else gap


def record(
    pids: Sequence[int],
    options: Options,
    settled: Callable[[Snapshot], bool] = lambda snapshot: False,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
    meanwhile: Callable[[], object] = lambda: None,
) -> Snapshot:
    """`settled` may end the window early, from the second sample on. `meanwhile` is called as the workers read."""
    targets = resolve_targets(pids)
    with contextlib.ExitStack() as cleanup:
        recorder = Recorder(options, cleanup)
        recorder.find(targets)
        times, first_at = options.sample_times(), time.monotonic()
        for index, at in enumerate(times):
            # On a large job a round of samples may outlast its slot. The last one is always taken.
            if 1 < index < len(times) - 1 and time.monotonic() > first_at + times[index + 1]:
                continue
            time.sleep(max(0, min(first_at + at, recorder.sampling_deadline - 0.5) - time.monotonic()))
            if index and time.monotonic() > recorder.sampling_deadline:
                break
            recorder.sample(index, meanwhile)
            if index == 0:
                first_at = recorder.first_read_at()
            on_progress(index + 1, len(times))
            everyone_gone = all(history.vanished for history in recorder.histories.values() if history.in_job)
            if everyone_gone or (0 < index < min(3, len(times) - 1) and settled(recorder.snapshot())):
                break
        readings = (each for history in recorder.histories.values() for each in history.readings)
        snapshot = snapshot_without(recorder.finish(), {pair for each in readings for pair in each.variables})
    if not snapshot.processes and not snapshot.gaps:
        raise TargetError(f"Process {targets[0]} ended before it could be read.", "There is nothing left to look at.")
    return snapshot
