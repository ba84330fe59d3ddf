"""Ways to change a capture. Each gives the captures that it makes; one that is equal to the original does not count."""

from msgspec.structs import replace

from hangdoctor.knowledge.paths import owner
from hangdoctor.model import Frame, Gap, Socket, SystemCall, Thread, ThreadSample, as_runs

_RANK_VARIABLES = ("RANK", "LOCAL_RANK")
# `i` is what torch.multiprocessing.spawn calls it.
_RANK_LOCALS = ("rank", "i")
_TQDM_MONITOR = (
    Frame("wait", "/usr/lib/python3.11/threading.py", 331),
    Frame("run", "/opt/site-packages/tqdm/_monitor.py", 60),
    Frame("_bootstrap", "/usr/lib/python3.11/threading.py", 1002),
)


def each_snapshot(capture, change):
    return replace(capture, snapshots=tuple(map(change, capture.snapshots)))


def each_process(capture, change):
    return each_snapshot(capture, lambda each: replace(each, processes=tuple(map(change, each.processes))))


def with_samples(process, change):
    threads = (replace(each, samples=tuple(map(change, each.samples))) for each in process.threads)
    return replace(process, threads=tuple(threads))


def each_sample(capture, change):
    return each_process(capture, lambda each: with_samples(each, change))


def world_size(capture):
    """By what the job was told, and not by what the analysis makes of it. 0 for a job with no ranks."""
    processes = [each for host in capture.snapshots for each in host.processes]
    sizes = [int((each.environment or {}).get("WORLD_SIZE", 0)) for each in processes]
    values = (value for each in processes for thread in each.threads[:1] for value in thread.samples[-1].values)
    return max(sizes, default=0) or next((each.number for each in values if each.name == "nprocs"), 0)


def next_rank(capture, rank):
    return rank if rank is None else (rank + 1) % world_size(capture)


def renumbered(capture):
    """Each rank gets the next one's number, wherever the capture holds it."""
    if not (size := world_size(capture)):
        return

    def moved(rank):
        return (rank + 1) % size if rank in range(size) else rank

    def value(old):
        return replace(old, number=moved(old.number)) if old.name in _RANK_LOCALS else old

    def process(old):
        ranks = {
            name: str(moved(int(old.environment[name]))) for name in _RANK_VARIABLES if name in (old.environment or ())
        }
        new = with_samples(old, lambda each: replace(each, values=tuple(map(value, each.values))))
        state = old.rank_state and replace(old.rank_state, rank=moved(old.rank_state.rank))
        return replace(new, environment=old.environment and old.environment | ranks, rank_state=state)

    def group(old):
        return replace(old, members=old.members and as_runs(moved(rank) for run in old.members for rank in range(*run)))

    def flight_record(old):
        return replace(old, rank=moved(old.rank), process_groups=tuple(map(group, old.process_groups)))

    def snapshot(old):
        return replace(
            old,
            processes=tuple(map(process, old.processes)),
            logs=tuple(replace(each, rank=moved(each.rank)) for each in old.logs),
            flight_records=tuple(map(flight_record, old.flight_records)),
        )

    yield each_snapshot(capture, snapshot)


def reversed_input(capture):
    def process(old):
        return replace(old, threads=old.threads[::-1], files=old.files[::-1])

    def snapshot(old):
        lists = {name: getattr(old, name)[::-1] for name in ("sources", "logs", "flight_records", "gaps")}
        return replace(old, processes=tuple(map(process, old.processes[::-1])), **lists)

    yield replace(capture, snapshots=tuple(map(snapshot, capture.snapshots[::-1])))


def with_an_idle_thread(python):
    """In each Python process: tqdm's monitor, or a native thread."""

    def snapshot(old):
        stack = len(old.stacks) if python else None
        asleep = ThreadSample(0, "S", 0.1, runs=1, call=SystemCall("futex", timed=False), stack=stack)

        def process(each):
            if not (each.python and each.threads and each.samples) or each.exit:
                return each
            thread = Thread(tuple(replace(asleep, index=sample.index) for sample in each.samples), 10**7 + each.pid)
            return replace(each, threads=(*each.threads, thread))

        processes = tuple(map(process, old.processes))
        return (
            old
            if processes == old.processes
            else replace(old, stacks=(*old.stacks, _TQDM_MONITOR), processes=processes)
        )

    return lambda capture: [each_snapshot(capture, snapshot)]


def torn(tear):
    """A running thread is read without being stopped, so that one reading of its stack may be wrong."""

    def snapshot(old):
        def sample(each):
            is_hit = each.index == 1 and each.state == "R" and each.stack is not None
            return replace(each, stack=len(old.stacks) + each.stack) if is_hit else each

        processes = tuple(with_samples(each, sample) for each in old.processes)
        stacks = (*old.stacks, *map(tear, old.stacks))
        return old if processes == old.processes else replace(old, stacks=stacks, processes=processes)

    return lambda capture: [each_snapshot(capture, snapshot)]


def under_other_names(stack):
    """As where two readers differ on whether a function's name includes its class."""
    return tuple(replace(each, function=f"Other.{each.function}") for each in stack)


def cut_short(stack):
    return (Frame("loads", "/usr/lib/python3.11/json/__init__.py", 346),)


def renamed(function, thread):
    """The job's own functions get names that begin with `function`. Its threads and tasks are called `thread`."""

    def is_own(frame):
        return frame.file is not None and owner(frame.file) == "user"

    def snapshot(old):
        own = sorted({frame.function.rpartition(".")[2] for stack in old.stacks for frame in stack if is_own(frame)})
        names = {name: f"{function}_{number}" for number, name in enumerate(own) if not name.startswith("<")}

        def frame(each):
            return replace(each, function=names.get(each.function.rpartition(".")[2], each.function))

        def sample(each):
            states = (replace(one, function=names.get(one.function, one.function)) for one in each.frame_states or ())
            return replace(each, frame_states=each.frame_states and tuple(states))

        def named(each):
            stacks = (old.stacks[one.stack] for one in each.samples if one.stack is not None)
            runs_own_code = any(is_own(one) for stack in stacks for one in stack)
            is_renamed = runs_own_code and not (isinstance(each, Thread) and each.main)
            return replace(each, name=thread if is_renamed else each.name, samples=tuple(map(sample, each.samples)))

        processes = (
            replace(each, threads=tuple(map(named, each.threads)), tasks=tuple(map(named, each.tasks)))
            for each in old.processes
        )
        stacks = (tuple(frame(each) if is_own(each) else each for each in stack) for stack in old.stacks)
        return replace(old, processes=tuple(processes), stacks=tuple(stacks))

    return lambda capture: [each_snapshot(capture, snapshot)]


def samples_without(**nothing):
    return lambda capture: [each_sample(capture, lambda each: replace(each, **nothing))]


def snapshots_without(**nothing):
    return lambda capture: [each_snapshot(capture, lambda each: replace(each, **nothing))]


def without_a_host(capture):
    for at in range(len(capture.snapshots)) if len(capture.snapshots) > 1 else ():
        yield replace(capture, snapshots=capture.snapshots[:at] + capture.snapshots[at + 1 :])


def with_a_process_unread(capture):
    for host in capture.snapshots:
        for unread in host.processes:
            samples = tuple(replace(each, semaphores=(), awaited_file=None) for each in unread.samples)
            bare = replace(unread, threads=(), environment=None, files=(), command=(), samples=samples)
            gap = Gap("denied", "stacks and memory", "there is no right to trace it", host.host, unread.pid)
            processes = tuple(bare if each is unread else each for each in host.processes)
            less = replace(host, processes=processes, gaps=(*host.gaps, gap))
            yield replace(capture, snapshots=tuple(less if each is host else each for each in capture.snapshots))


def _with_gaps(snapshot, processes, kind, what, why, remedy=None):
    gaps = (Gap(kind, what, why, snapshot.host, each.pid, remedy) for each in processes if each.threads)
    return replace(snapshot, processes=tuple(processes), gaps=(*snapshot.gaps, *gaps))


def denied(own_user):
    """No process may be traced. Under Yama, one's own still shows its files, its variables and its wchan."""

    def sample(old):
        kept = ThreadSample(old.index, old.state, old.cpu_s, old.system_s, old.queued_s, old.runs, None, old.asleep_s)
        return (
            replace(kept, io_bytes=old.io_bytes, written_bytes=old.written_bytes, wchan=old.wchan) if own_user else kept
        )

    def process(old):
        unread = {"semaphores": (), "awaited_file": None, "has_tasks": False, "segment_digest": None}
        unread |= {"completed_collectives": None}
        unread |= {} if own_user else {"socket_bytes": None, "served_bytes": {}}
        new = replace(
            with_samples(old, sample), tasks=(), rank_state=None, ended_children=(), python=old.python and "unknown"
        )
        threads = tuple(replace(each, name=None, ident=None) for each in new.threads)
        new = replace(new, threads=threads, samples=tuple(replace(each, **unread) for each in old.samples))
        return new if own_user else replace(new, environment=None, files=(), libraries=(), python=None, pool=None)

    def snapshot(old):
        less = replace(old, sources=(), flight_records=(), logs=old.logs if own_user else ())
        why = "denied", "stacks and memory", "there is no right to trace it", "run it as root"
        return _with_gaps(less, list(map(process, old.processes)), *why) if old.live else old

    return lambda capture: [each_snapshot(capture, snapshot)]


def as_under_gvisor(capture):
    """No system call, native stack, scheduler count or socket counter; CPU time in ticks; and what frames show."""

    def snapshot(old):
        takes = {(each.file, each.line) for each in old.sources if each.takes and each.text.startswith("with ")}

        def sample(each):
            top = old.stacks[each.stack][0] if each.stack is not None and old.stacks[each.stack] else Frame("")
            enters = each.lock and each.lock.kind in ("lock", "rlock") and (top.file, top.line) in takes
            waits = (top.file or "").endswith("/threading.py") and each.call and each.call.name == "futex"
            is_read = each.state == "S" and (enters or waits) and not (each.lock and each.lock.kind == "gil")
            unread = dict.fromkeys(("call", "runs", "queued_s", "asleep_s", "wchan", "native", "kernel"))
            return replace(
                each,
                **unread,
                cpu_s=each.cpu_s and round(each.cpu_s, 2),
                lock=each.lock if enters else None,
                timed=each.call.timed if is_read else None,
            )

        def file(each):
            uncounted = each.socket and Socket(
                each.socket.protocol, each.socket.state, each.socket.local, each.socket.peer
            )
            return replace(each, socket=uncounted, locked=False)

        def process(each):
            samples = tuple(replace(one, socket_bytes=None, served_bytes={}) for one in each.samples)
            return replace(with_samples(each, sample), samples=samples, files=tuple(map(file, each.files)))

        why = "unsupported", "system calls and native stacks", "this kernel does not show them"
        return _with_gaps(old, list(map(process, old.processes)), *why) if old.live else old

    yield each_snapshot(capture, snapshot)
