"""Processes of another user than the job's, of which only the PID, the program's name and the state are kept."""

from typing import Any

from msgspec.structs import replace

from hangdoctor.model import OpenFile, Process, Snapshot, Thread, ThreadSample

# Only these fields are kept. Those of a thread's sample show whether the thread runs.
_OF_A_PROCESS = "pid parent age_s in_job exit vanished samples"
_OF_A_SAMPLE = "index state cpu_s system_s queued_s runs io_bytes asleep_s wchan written_bytes"


def _only(record: object, fields: str) -> dict[str, Any]:
    return {field: getattr(record, field) for field in fields.split()}


def _state_of(thread: Thread) -> Thread:
    samples = (ThreadSample(**_only(sample, _OF_A_SAMPLE)) for sample in thread.samples)
    return Thread(tuple(samples), thread.tid, main=thread.main)


def _is_shared(file: OpenFile, jobs_files: list[OpenFile]) -> bool:
    """Return whether the job has this file open too, or the other end of this pipe or socket."""
    if file.socket:
        return any(own.socket and own.socket.peer_inode == file.inode for own in jobs_files)
    return any(own.path == file.path or (own.inode and own.inode == file.inode) for own in jobs_files)


def _outline(process: Process, jobs_files: list[OpenFile]) -> Process:
    name = process.name or "".join(process.command[:1]).rpartition("/")[2] or None
    files = tuple(file for file in process.files if _is_shared(file, jobs_files))
    threads = tuple(map(_state_of, process.threads))
    return Process(**_only(process, _OF_A_PROCESS), name=name, files=files, threads=threads)


def without_strangers(snapshot: Snapshot) -> Snapshot:
    """Return the snapshot without what other users' processes run and hold. Rows of a pasted `ps` are no members."""
    members = [process for process in snapshot.processes if process.in_job and (snapshot.live or process.threads)]
    # A process whose user is not known is no stranger.
    users = {None, *(process.user for process in members)}
    if users == {None} or all(process.user in users for process in snapshot.processes):
        return snapshot
    jobs_files = [file for process in members for file in process.files]
    jobs_files += [sample.awaited_file for process in members for sample in process.samples if sample.awaited_file]
    processes = (process if process.user in users else _outline(process, jobs_files) for process in snapshot.processes)
    return _without_unused_stacks(replace(snapshot, processes=tuple(processes)), snapshot)


def _stacks_in_use(snapshot: Snapshot) -> set[int | None]:
    used: set[int | None] = set()
    for process in snapshot.processes:
        used.update(sample.stack for task in process.tasks for sample in task.samples)
        for thread in process.threads:
            used.update(at for sample in thread.samples for at in (sample.stack, sample.native, sample.kernel))
    return used


def _without_unused_stacks(snapshot: Snapshot, whole: Snapshot) -> Snapshot:
    """Return the snapshot without the stacks and source lines that only the strangers' threads had."""
    unused = _stacks_in_use(whole) - _stacks_in_use(snapshot)
    stacks = tuple(() if at in unused else stack for at, stack in enumerate(snapshot.stacks))
    places = {(frame.file, frame.line) for stack in stacks for frame in stack}
    theirs = {(frame.file, frame.line) for stack in whole.stacks for frame in stack} - places
    sources = tuple(line for line in snapshot.sources if (line.file, line.line) not in theirs)
    return replace(snapshot, stacks=stacks, sources=sources)
