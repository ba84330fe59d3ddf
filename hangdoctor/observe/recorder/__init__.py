"""Watches a job on this host for a window, and returns the snapshot."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from hangdoctor.errors import TargetError
from hangdoctor.model import Checkpoint, Gap, Process, Snapshot, StackTable
from hangdoctor.observe import context, notebooks, programs
from hangdoctor.observe.files import checkpoints, logs
from hangdoctor.observe.gpu import kernel_log
from hangdoctor.observe.gpu.watcher import GpuWatcher
from hangdoctor.observe.infiniband import PortWatcher, open_devices
from hangdoctor.observe.job.scheduler_members import without_other_jobs
from hangdoctor.observe.linux.permissions import ptrace_remedy
from hangdoctor.observe.other_ends import wanted_ends
from hangdoctor.observe.probe.messages import ADD_PAUSE, Reading
from hangdoctor.observe.recorder import profiler, schedule
from hangdoctor.observe.recorder.kept_workers import KeptWorkers
from hangdoctor.observe.recorder.options import Options
from hangdoctor.observe.recorder.sampler import Sampler
from hangdoctor.observe.workers import Worker, unkillable_probes
from hangdoctor.system import procfs

__all__ = ["OPERATION_LIMIT_S", "Options", "probe_worker", "record", "resolve_targets"]

OPERATION_LIMIT_S = 4.0
_ROUNDING_S = 0.002
# How long after a hurried window the profiler may still run.
_OVERTIME_S = 0.3


def probe_worker(limit_s: float = OPERATION_LIMIT_S, deadline: float = float("inf")) -> Worker:
    return Worker(programs.READER, limit_s, deadline)


def resolve_targets(pids: Sequence[int]) -> list[int]:
    targets = []
    for pid in pids:
        if (process := procfs.process_of(pid)) is None:
            remedy = "If nvidia-smi lists it, it has ended or belongs to another container: try `hangdoctor scan`."
            raise TargetError(f"There is no process {pid}.", remedy)
        targets.append(process)
    return list(dict.fromkeys(targets))


def _with_peers(sampled: list[Process], peers: dict[int | None, Process]) -> tuple[Process, ...]:
    """Return the sampled processes, and the peers that were only named. A peer keeps the files it was found by."""
    processes, unsampled = [], dict(peers)
    for process in sampled:
        unsampled.pop(process.pid, None)
        lacks_files = process.pid in peers and not process.files
        processes.append(replace(process, files=peers[process.pid].files) if lacks_files else process)
    return *processes, *unsampled.values()


class _Recorder:
    """One window: the samples of the processes, and what is read beside and after the samples."""

    def __init__(
        self,
        targets: list[int],
        options: Options,
        cleanup: contextlib.ExitStack,
        kept: KeptWorkers | None,
    ) -> None:
        self._targets, self._options, self._cleanup = targets, options, cleanup
        self._kept = kept
        self._began, self._started_at = time.monotonic(), time.time()
        # Time is kept back for source lines and logs, and after that for the verdict and the bundle.
        spare_s = options.limit_s - options.window_s
        self._deadline = self._began + options.limit_s - min(2.0, spare_s / 4)
        self._sampling_deadline = self._deadline - min(4.0, spare_s / 4)
        self._limit_s = min(OPERATION_LIMIT_S, max(1.0, spare_s / 5))
        self._sampler = Sampler(options, self._began, self._sampling_worker)
        self._gpus: GpuWatcher | None = None
        if options.whole_job:
            self._gpus = cleanup.enter_context(contextlib.closing(GpuWatcher(self._limit_s, self._deadline)))
        self._ports: PortWatcher | None = None
        self._profiler: profiler.Profiler | None = None
        self._log_positions: logs.Positions = {}

    def _start_worker(self) -> Worker:
        return self._cleanup.enter_context(contextlib.closing(probe_worker(self._limit_s, self._sampling_deadline)))

    def _sampling_worker(self) -> Worker:
        if self._kept is None:
            return self._start_worker()
        return self._cleanup.enter_context(
            self._kept.lent(lambda: probe_worker(self._limit_s), self._sampling_deadline)
        )

    def sample_window(
        self,
        settled: Callable[[Snapshot], bool],
        on_progress: Callable[[int, int], None],
        meanwhile: Callable[[], object],
    ) -> None:
        self._sampler.find_job(self._targets)
        times, first_at = self._options.sample_times(), time.monotonic()
        takes_s = 0.0
        for index in range(len(times)):
            if (time_s := schedule.start_of(index, times, time.monotonic() - first_at, takes_s)) is None:
                continue
            time.sleep(max(0, min(first_at + time_s, self._sampling_deadline - 0.5) - time.monotonic()))
            if index and time.monotonic() > self._sampling_deadline:
                break
            sampled_at = time.monotonic()
            self._sampler.sample(index, meanwhile)
            takes_s = time.monotonic() - sampled_at if self._options.hurried else 0
            if index == 0:
                readings = [history.readings[0] for history in self._sampler.histories.values() if history.readings]
                self._widen(readings)
                # The window begins at the first read. The workers take a moment to start, in which nothing is seen.
                delay_s = min((reading.sample.at_s or 0 for reading in readings), default=0)
                first_at = self._began + delay_s + _ROUNDING_S
            if index < len(times) - 1:
                self._start_profiler()
            on_progress(index + 1, len(times))
            everyone_gone = all(history.vanished for history in self._sampler.histories.values() if history.in_job)
            may_end_early = 0 < index < min(3, len(times) - 1)
            if everyone_gone or (may_end_early and settled(self._snapshot())):
                break

    def _widen(self, readings: list[Reading]) -> None:
        """Begin to watch what the job has open: its logs, its RDMA ports, and the other ends of what it waits on."""
        processes = [reading.process for reading in readings]
        if self._options.window_s:
            self._log_positions = {log: logs.write_position(log) for log in logs.log_files(processes)}
        if self._options.whole_job and (verbs := open_devices(processes)):
            watcher = PortWatcher(verbs, self._limit_s, self._deadline, self._began)
            self._ports = self._cleanup.enter_context(contextlib.closing(watcher))
        if self._options.whole_job and (wanted := wanted_ends(readings)):
            self._sampler.add_outsiders(wanted)

    def _current_readings(self) -> list[Reading]:
        return list(filter(None, (history.current_reading for history in self._sampler.histories.values())))

    def _start_profiler(self) -> None:
        may_start = self._options.whole_job and self._profiler is None
        if may_start and (targets := profiler.targets_among(self._current_readings(), self._options.watched_s)):
            self._profiler = profiler.Profiler(self._start_worker(), targets)

    def _with_spots(self, snapshot: Snapshot) -> Snapshot:
        """Return the snapshot with the profiler's results."""
        if self._profiler is None:
            return snapshot
        window_s = self._options.window_s
        until = self._began + window_s + _OVERTIME_S if self._options.hurried else self._deadline
        self._profiler.stop(profiler.has_called_within(self._current_readings(), window_s), until)
        return replace(snapshot, processes=tuple(map(self._profiler.with_spots, snapshot.processes)))

    def _snapshot(self) -> Snapshot:
        """Return what the samples so far have shown."""
        stacks, histories = StackTable(), self._sampler.histories.values()
        processes = [history.process(stacks) for history in histories if history.readings]
        # Earlier records of collectives would make a rank seem behind the others.
        records = [reading.records for reading in self._current_readings() if reading.records]
        of_nccl = [reading.nccl for reading in self._current_readings() if reading.nccl]
        # Even an early or a partial snapshot must say what was denied, and why a record has no entries.
        gaps = [self._with_remedy(gap) for gap in self._sampler.gaps if gap.denies_a_process]
        gaps += [gap for record in records for gap in record.gaps]
        gaps += [gap for record in of_nccl for gap in record.gaps]
        host = procfs.decode(os.fsencode(socket.gethostname()))
        return Snapshot(
            host=host,
            live=True,
            started_at=self._started_at,
            targets=tuple(self._targets),
            processes=_with_peers(without_other_jobs(processes, self._targets), self._sampler.peers),
            stacks=stacks.stacks(),
            flight_records=tuple(record.flight_record for record in records if record.flight_record),
            member_addresses=tuple(dict.fromkeys(address for record in of_nccl for address in record.addresses)),
            gaps=tuple(replace(gap, host=host) for gap in gaps),
        )

    def finish(self, meanwhile: Callable[[], object]) -> Snapshot:
        """Return the snapshot with its context, and without the secrets in the job's variables."""
        workers = self._sampler.workers
        for worker in workers:
            worker.child.deadline = self._deadline
        if self._gpus:
            snapshot = self._whole_snapshot(self._gpus, meanwhile)
        else:
            snapshot = notebooks.with_cells(context.with_own_sources(self._snapshot(), workers[0]), workers[0])
        # Its patterns are slow to compile, and the first read does not need them.
        from hangdoctor.redact.secrets import snapshot_without

        readings = (reading for history in self._sampler.histories.values() for reading in history.readings)
        return snapshot_without(snapshot, {variable for reading in readings for variable in reading.variables})

    def _whole_snapshot(self, gpus: GpuWatcher, meanwhile: Callable[[], object]) -> Snapshot:
        sampler = self._sampler
        gpus.stop()
        if self._ports and self._options.window_s:
            self._ports.stop()
        if self._options.pause:
            sampler.add_paused_stacks()
        snapshot, context_gaps = context.complete(
            self._with_spots(self._snapshot()),
            sampler.workers,
            self._log_positions,
            sampler.py_spy,
            self._options.ask_nccl,
            meanwhile,
        )
        snapshot = notebooks.with_cells(snapshot, sampler.workers[0])
        driver, gpu_gaps = gpus.result()
        ports, port_gaps = self._ports.result() if self._ports else ((), [])
        checkpoint = self._last_checkpoint(snapshot)
        gaps = [gap for gap in sampler.gaps if not gap.denies_a_process]
        gaps += [*snapshot.gaps, *context_gaps, *gpu_gaps, *port_gaps]
        for pid, operation in unkillable_probes().items():
            why = f"helper process {pid} of hangdoctor is stuck in the kernel, and will exit when this read returns"
            gaps.append(Gap("abandoned", operation, why))
        if driver.absent:
            gaps = [gap for gap in gaps if gap.what != kernel_log.NAME]
        gaps = [replace(self._with_remedy(gap), host=snapshot.host) for gap in gaps]
        return replace(snapshot, driver=driver, ports=ports, checkpoint=checkpoint, gaps=tuple(gaps))

    def _last_checkpoint(self, snapshot: Snapshot) -> Checkpoint | None:
        """Return the job's newest checkpoint. The verdict does not rest on it, so a search that fails is no gap."""
        search = checkpoints.search_for(context.living_job(snapshot), snapshot.logs)
        if search is None or self._sampler.stalls[checkpoints.OPERATION]:
            return None
        return self._sampler.workers[0].call(checkpoints.find_newest, search).last()

    def _with_remedy(self, gap: Gap) -> Gap:
        if gap.pid and gap.denies_a_process and not gap.remedy:
            return replace(gap, remedy=ptrace_remedy(procfs.owner(gap.pid)))
        return replace(gap, remedy=None) if self._options.pause and gap.remedy == ADD_PAUSE else gap


def record(
    pids: Sequence[int],
    options: Options,
    settled: Callable[[Snapshot], bool] = lambda snapshot: False,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
    meanwhile: Callable[[], object] = lambda: None,
    kept: KeptWorkers | None = None,
) -> Snapshot:
    """Return a snapshot of the job. `settled` may end the window early. `meanwhile` is called as the workers read.

    `kept` lends all the workers that take samples.
    """
    targets = resolve_targets(pids)
    with contextlib.ExitStack() as cleanup:
        recorder = _Recorder(targets, options, cleanup, kept)
        recorder.sample_window(settled, on_progress, meanwhile)
        snapshot = recorder.finish(meanwhile)
    if not snapshot.processes and not snapshot.gaps:
        raise TargetError(
            f"Process {targets[0]} ended before it could be read.", "Give its logs to `hangdoctor analyze`."
        )
    return snapshot
