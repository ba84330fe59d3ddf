"""Joins captures made minutes apart into one long window, so that attach's analysis judges the whole of it."""

from msgspec.structs import replace

from hangdoctor.model import Capture, Process, Snapshot, StackTable, Task, TaskSample, Thread, ThreadSample

# The first sample of a stall and the latest few are kept, so that memory stays flat however long it lasts.
_KEPT = 6
_SAME_START_S = 5


def _renumbered(sample: ThreadSample, index: int, snapshot: Snapshot, table: StackTable) -> ThreadSample:
    stack, native, kernel = (
        None if at is None else table.add(snapshot.stacks[at]) for at in (sample.stack, sample.native, sample.kernel)
    )
    return replace(sample, index=index, stack=stack, native=native, kernel=kernel)


def _is_same_process(old: Process, new: Process, gap_s: float) -> bool:
    """PIDs are reused, so its age must have grown by the time that has passed."""
    if not (old.samples and new.samples) or old.age_s is None or new.age_s is None:
        return False
    passed_s = gap_s + (new.samples[-1].at_s or 0) - (old.samples[-1].at_s or 0)
    return abs(new.age_s - old.age_s - passed_s) < _SAME_START_S


def _merge_snapshots(earlier: Snapshot, later: Snapshot) -> Snapshot:
    gap_s, table = (later.started_at or 0) - (earlier.started_at or 0), StackTable()
    before = {process.pid: process for process in earlier.processes}
    indexes = sorted({sample.index for process in earlier.processes for sample in process.samples})
    kept = {index: at for at, index in enumerate(indexes[:1] + indexes[1:][1 - _KEPT :])}

    def thread(new: Thread, old: Thread | None) -> Thread:
        first = (
            _renumbered(each, kept[each.index], earlier, table)
            for each in (old.samples if old else ())
            if each.index in kept
        )
        return replace(
            new, samples=(*first, *(_renumbered(each, each.index + len(kept), later, table) for each in new.samples))
        )

    def task(new: Task | None, old: Task | None) -> Task | None:
        """One that has ended since is kept, since that is progress."""

        def moved(sample: TaskSample, index: int, snapshot: Snapshot) -> TaskSample:
            stack = None if sample.stack is None else table.add(snapshot.stacks[sample.stack])
            return replace(sample, index=index, stack=stack)

        samples = [
            moved(each, kept[each.index], earlier) for each in (old.samples if old else ()) if each.index in kept
        ]
        samples += [moved(each, each.index + len(kept), later) for each in (new.samples if new else ())]
        return replace(either, samples=tuple(samples)) if samples and (either := new or old) else None

    def tasks(new: Process, old: Process) -> tuple[Task, ...]:
        now, then = ({(each.address, each.name): each for each in process.tasks} for process in (new, old))
        return tuple(filter(None, (task(now.get(key), then.get(key)) for key in then | now)))

    def process(new: Process) -> Process:
        old = before.get(new.pid)
        old = old if old and _is_same_process(old, new, gap_s) else Process()
        threads = {each.tid: each for each in old.threads}
        samples = (
            *(replace(each, index=kept[each.index]) for each in old.samples if each.index in kept),
            *(replace(each, index=each.index + len(kept), at_s=(each.at_s or 0) + gap_s) for each in new.samples),
        )
        joined = tuple(thread(each, threads.get(each.tid)) for each in new.threads)
        return replace(new, samples=samples, threads=joined, tasks=tasks(new, old))

    processes = tuple(map(process, later.processes))
    places = {(frame.file, frame.line) for stack in table.stacks() for frame in stack}
    sources = {
        (each.file, each.line): each for each in (*earlier.sources, *later.sources) if (each.file, each.line) in places
    }
    return replace(
        later,
        started_at=earlier.started_at,
        processes=processes,
        stacks=table.stacks(),
        sources=tuple(sources.values()),
    )


def merge_captures(earlier: Capture | None, later: Capture) -> Capture:
    before = {each.host: each for each in earlier.snapshots} if earlier else {}
    return replace(
        later,
        snapshots=tuple(
            _merge_snapshots(before[each.host], each) if each.host in before else each for each in later.snapshots
        ),
    )
