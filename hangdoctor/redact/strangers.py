"""Processes of another user than the job's, of which only the PID, the program's name and the state are kept."""

from msgspec.structs import replace

from hangdoctor.model import OpenFile, Process, Snapshot, Thread, ThreadSample


def _state_of(thread: Thread) -> Thread:
    """Return a thread with only its state and the counters that show whether it runs."""
    samples = tuple(
        ThreadSample(
            sample.index,
            sample.state,
            cpu_s=sample.cpu_s,
            system_s=sample.system_s,
            queued_s=sample.queued_s,
            runs=sample.runs,
            io_bytes=sample.io_bytes,
            asleep_s=sample.asleep_s,
            wchan=sample.wchan,
            written_bytes=sample.written_bytes,
        )
        for sample in thread.samples
    )
    return Thread(samples, thread.tid, main=thread.main)


def _is_shared(file: OpenFile, jobs_files: list[OpenFile]) -> bool:
    """Return whether the job has this file open too, or the other end of this pipe or socket."""
    if file.socket:
        return any(own.socket and own.socket.peer_inode == file.inode for own in jobs_files)
    return any(own.path == file.path or (own.inode and own.inode == file.inode) for own in jobs_files)


def _outline(process: Process, jobs_files: list[OpenFile]) -> Process:
    return Process(
        process.pid,
        process.parent,
        process.name or "".join(process.command[:1]).rpartition("/")[2] or None,
        age_s=process.age_s,
        in_job=process.in_job,
        files=tuple(file for file in process.files if _is_shared(file, jobs_files)),
        exit=process.exit,
        vanished=process.vanished,
        samples=process.samples,
        threads=tuple(map(_state_of, process.threads)),
    )


def without_strangers(snapshot: Snapshot) -> Snapshot:
    """Return the snapshot without what other users' processes run and hold. Rows of a pasted `ps` are no members."""
    members = [process for process in snapshot.processes if process.in_job and (snapshot.live or process.threads)]
    users = {process.user for process in members} - {None}
    if not users or all(process.user is None or process.user in users for process in snapshot.processes):
        return snapshot
    jobs_files = [file for process in members for file in process.files]
    jobs_files += [sample.awaited_file for process in members for sample in process.samples if sample.awaited_file]
    processes = tuple(
        process if process.user is None or process.user in users else _outline(process, jobs_files)
        for process in snapshot.processes
    )
    return _without_unused_stacks(replace(snapshot, processes=processes), snapshot)


def _stacks_in_use(snapshot: Snapshot) -> set[int | None]:
    used: set[int | None] = set()
    for process in snapshot.processes:
        used.update(sample.stack for task in process.tasks for sample in task.samples)
        for thread in process.threads:
            used.update(at for sample in thread.samples for at in (sample.stack, sample.native, sample.kernel))
    return used


def _without_unused_stacks(snapshot: Snapshot, whole: Snapshot) -> Snapshot:
    """Return the snapshot without the stacks and source lines that only the strangers stood on."""
    unused = _stacks_in_use(whole) - _stacks_in_use(snapshot)
    stacks = tuple(() if at in unused else stack for at, stack in enumerate(snapshot.stacks))
    places = {(frame.file, frame.line) for stack in stacks for frame in stack}
    theirs = {(frame.file, frame.line) for stack in whole.stacks for frame in stack} - places
    sources = tuple(line for line in snapshot.sources if (line.file, line.line) not in theirs)
    return replace(snapshot, stacks=stacks, sources=sources)
