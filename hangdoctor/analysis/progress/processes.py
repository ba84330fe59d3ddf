"""Progress that shows in a process and in no thread's samples: new children, finished collectives, a compiler."""

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import ProcessNode, ThreadNode
from hangdoctor.analysis.job.results import Progress

# Optimisers do loop for ever now and then, so a file that takes longer than this to compile is in doubt again.
_LONGEST_COMPILE_S = 1800


def with_children(proc: ProcessNode, main: Progress) -> Progress:
    """Return the main thread's progress, which is `advancing` if the thread waits for one child after another."""
    is_an_unread_shell = proc.coverage.lacks_calls and not (proc.record.python or proc.coverage.denied)
    if proc.main.mechanism not in ("child", "pipe_read") and not is_an_unread_shell:
        return main
    children = {sample.children for sample in proc.record.samples} - {None}
    if len(children) > 1 and main.motion in ("still", "unread"):
        main = Progress("advancing", fact("motion.children"), is_working=True, may_be_working=True)
    if main.motion != "advancing" or proc.record.python:
        return main
    # A shell's loop around `sleep` is a logger, or a poll.
    works = any(child.record.name != "sleep" for child in proc.children if len(child.record.samples) > 1)
    return main._replace(is_working=works, may_be_working=works)


def _only_helpers_communicate(proc: ProcessNode) -> bool:
    """Return whether every collective queued in the window came from a thread that Python started, as a heartbeat."""
    entries = proc.flight_record.entries if proc.flight_record else ()
    callers = {entry.thread for entry in entries if entry.age_s is not None and entry.age_s <= (proc.watched_s or 0)}
    started = (thread for thread in proc.python_threads if thread.wait.stack[-1].name == "_bootstrap")
    return bool(callers) and callers <= {thread.record.ident for thread in started if thread is not proc.main}


def with_collectives(proc: ProcessNode, main: Progress) -> Progress:
    """Return the main thread's progress, which is `advancing` if collectives complete, even all on one line."""
    waits_or_runs = main.disguised_wait or proc.main.has("communicates") or main.motion == "busy"
    if not waits_or_runs or main.motion == "advancing":
        return main
    counts = [count for sample in proc.record.samples if (count := sample.completed_collectives) is not None]
    # NCCL's watchdog marks a call finished up to 0.1 s late, so a change before the second sample may be old.
    if len(set(counts[1:])) < 2 or _only_helpers_communicate(proc):
        return main
    return main._replace(motion="advancing", shown_by=fact("motion.collectives"), is_working=True, may_be_working=True)


def running_compilers(judged: dict[ThreadNode, Progress]) -> dict[ThreadNode, Progress]:
    """Return the busy threads of compilers as at work. A compiler has no counter to read, and ends by itself."""
    at_work = Progress("advancing", fact("motion.compiles"), is_working=True, may_be_working=True)
    busy = (thread for thread, progress in judged.items() if progress.motion == "busy" and thread.burns_cpu)
    compiling = (thread for thread in busy if "compiler" in thread.proc.roles)
    return {thread: at_work for thread in compiling if (thread.proc.record.age_s or 0) < _LONGEST_COMPILE_S}
