"""What may be made of a capture that left out some variables or asyncio tasks, so as to keep to its window."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from msgspec.structs import replace

from hangdoctor.model import Capture, FrameState, Party, Process, Task, TaskSample, Thread, ThreadSample

_Sample = ThreadSample | TaskSample
_States = tuple[FrameState, ...]
_Holder = TypeVar("_Holder", Thread, Task)

_HEALTHY = ("progressing", "slow", "idle")


def _is_hurried(sample: _Sample) -> bool:
    return any(state.hurried for state in sample.frame_states or ())


def _processes(capture: Capture) -> Iterator[Process]:
    return (process for snapshot in capture.snapshots for process in snapshot.processes)


def _hurried_threads(capture: Capture) -> list[Thread]:
    threads = (thread for process in _processes(capture) for thread in process.threads)
    return [thread for thread in threads if any(map(_is_hurried, thread.samples))]


def _lacks_tasks(process: Process) -> bool:
    return any(sample.tasks_left_out for sample in process.samples)


def _has_hurried_tasks(capture: Capture) -> bool:
    if any(map(_lacks_tasks, _processes(capture))):
        return True
    tasks = (task for process in _processes(capture) for task in process.tasks)
    return any(_is_hurried(sample) for task in tasks for sample in task.samples)


def is_hurried(capture: Capture) -> bool:
    return bool(_hurried_threads(capture)) or _has_hurried_tasks(capture)


def _was_made_up_for(thread: Thread) -> bool:
    """Return whether a thread was read in full in the end and, if it has run, in most of its samples."""
    samples = thread.samples
    has_run = samples[-1].runs is None or len({(sample.runs, sample.cpu_s) for sample in samples}) > 1
    is_mostly_whole = 3 * sum(map(_is_hurried, samples)) <= len(samples)
    return not _is_hurried(samples[-1]) and (is_mostly_whole or not has_run)


def lacks_evidence(capture: Capture) -> bool:
    """Return whether a capture that takes its time would have more to judge by."""
    return _has_hurried_tasks(capture) or not all(map(_was_made_up_for, _hurried_threads(capture)))


def _with_processes(capture: Capture, change: Callable[[Process], Process]) -> Capture:
    snapshots = (replace(host, processes=tuple(map(change, host.processes))) for host in capture.snapshots)
    return replace(capture, snapshots=tuple(snapshots))


def _with_states(capture: Capture, change: Callable[[_Sample], _States | None]) -> Capture:
    """Return the capture with the frame states of each hurried sample changed."""

    def changed(holder: _Holder) -> _Holder:
        samples = (
            replace(sample, frame_states=change(sample)) if _is_hurried(sample) else sample for sample in holder.samples
        )
        return replace(holder, samples=tuple(samples))

    def of_process(process: Process) -> Process:
        return replace(process, threads=tuple(map(changed, process.threads)), tasks=tuple(map(changed, process.tasks)))

    return _with_processes(capture, of_process)


def _without_partial_tasks(process: Process) -> Process:
    if not _lacks_tasks(process):
        return process
    samples = tuple(replace(sample, has_tasks=False, tasks_left_out=0) for sample in process.samples)
    return replace(process, tasks=(), samples=samples)


def without_partial_readings(capture: Capture) -> Capture:
    """Return the capture with all that was read in part not observed, so that no hang can rest on it."""
    return _with_states(_with_processes(capture, _without_partial_tasks), lambda sample: None)


def _at_worst(sample: _Sample) -> _States:
    """Return the states as they would be if what was not read spoke most against progress.

    Nothing else in the frame has changed then, it has a handle on a party to wait for, and it may be a spin.
    """
    is_running = isinstance(sample, ThreadSample) and sample.state == "R"
    parties, backward_jump = (Party("process"),), (1, 0) if is_running else ()
    return tuple(
        replace(state, unread=None, parties=parties, instructions=backward_jump) if state.hurried else state
        for state in sample.frame_states or ()
    )


def is_healthy_regardless(capture: Capture, state_of: Callable[[Capture], str | None]) -> bool:
    """Return whether the job is healthy, and would be whatever was left out.

    A poll that counts its attempts can pass for work while some of its variables are unread.
    """
    return state_of(capture) in _HEALTHY and state_of(_with_states(capture, _at_worst)) in _HEALTHY
