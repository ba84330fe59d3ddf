"""What a process tree shows to be gone, where all of it was read."""

from hangdoctor.analysis import progress
from hangdoctor.analysis.job import ProcessNode, TaskNode, ThreadNode
from hangdoctor.analysis.job.channels import far_ends, holds_far_end
from hangdoctor.analysis.parties import family
from hangdoctor.model import OpenFile

# The kernel lets a thread stay in these only while there is a child to wait for.
_NEED_A_CHILD = ("wait4", "waitid", "vfork", "clone")


def _has_all_children(proc: ProcessNode) -> bool:
    last = proc.record.samples[-1] if proc.record.samples else None
    if last is None or last.children is None or last.has_other_children:
        return False
    return all(pid in proc.host.by_pid for pid in last.children)


def has_whole_tree(proc: ProcessNode) -> bool:
    """Return whether the capture has everything below a process, so that a child which it lacks does not exist."""
    if not proc.coverage.family or not proc.record.in_job or proc.coverage.denied:
        return False
    return all(member.dead or _has_all_children(member) for member in (proc, *proc.descendants()))


def _known_pid(proc: ProcessNode) -> int | None:
    """Return the PID by which the job knows one of its processes. In a container that is not ours."""
    return proc.record.inner_pid or proc.record.pid


def lost_children(proc: ProcessNode) -> list[int]:
    """Return the children that the process takes for living, and that are gone without a trace of how they ended."""
    if not proc.record.expected_children or not has_whole_tree(proc):
        return []
    present = {pid for child in proc.descendants() for pid in (child.record.pid, child.record.inner_pid)}
    return [pid for pid in proc.record.expected_children if pid not in present]


def _awaited_pid(thread: ThreadNode) -> float | None:
    call = thread.wait.sample.call
    values = (value for name in ("wait", "_wait", "communicate") for value in thread.wait.values_in(name, "self.pid"))
    return (call and call.child) or next((value.number for value in values), None)


def watched_pipes(thread: ThreadNode) -> list[OpenFile]:
    """Return the pipes that a thread waits to read, or that a task's event loop does."""
    watcher = thread.loop if isinstance(thread, TaskNode) else thread
    return [file for file in watcher.wait.files if file.kind == "pipe" and file.readable]


def _has_unseen_writer(proc: ProcessNode, pipe: OpenFile) -> bool:
    return not far_ends(proc, pipe) and not holds_far_end(proc, pipe)


def awaits_departed_child(thread: ThreadNode) -> bool:
    """Return whether a thread waits for a child that has ended. asyncio and communicate() also await its pipes."""
    proc, call = thread.proc, thread.wait.sample.call
    if thread.mechanism != "child" or call is None or call.name in _NEED_A_CHILD:
        return False
    if not progress.has_not_run(thread) or not has_whole_tree(proc):
        return False
    if any(_has_unseen_writer(proc, pipe) for pipe in watched_pipes(thread)):
        return False
    if pid := _awaited_pid(thread):
        return all(child.dead or _known_pid(child) != pid for child in proc.descendants())
    return not family.live_children(proc)


def pipe_keepers(thread: ThreadNode) -> list[ProcessNode]:
    """Return the processes that keep open the pipes of a child that has ended."""
    proc = thread.proc
    writers = dict.fromkeys(writer for pipe in watched_pipes(thread) for writer in far_ends(proc, pipe))
    if not isinstance(thread, TaskNode):
        return list(writers)
    # An event loop also watches the pipes of its other programs.
    programs = (child for child in proc.children if not child.record.forked and not child.dead)
    others = {member for program in programs for member in (program, *program.descendants())}
    return [writer for writer in writers if writer not in others]
