"""The thread through which each rank communicates, and the ranks that were not seen."""

import re

from hangdoctor.analysis.job import Group, ProcessNode, ThreadNode
from hangdoctor.analysis.parties import native


def autograd_thread(caller: ThreadNode) -> ThreadNode | None:
    """Return the thread that runs hooks and their collectives while backward() waits. Python did not start it."""
    if caller.mechanism != "backward":
        return None
    active = (thread for thread in caller.proc.python_threads if thread is not caller and not thread.is_idle)
    return next((thread for thread in active if thread.wait.stack[-1].name not in ("_bootstrap", "<module>")), None)


def held_by_callback(thread: ThreadNode) -> bool:
    """Return whether the thread waits for an executor that runs the job's own code, and so is in no collective yet."""
    return native.awaits_executor(thread) and bool(native.callbacks(thread))


def communicating(proc: ProcessNode) -> ThreadNode | None:
    """Return the thread through which a rank takes part in a collective."""
    main = autograd_thread(proc.main) or proc.main
    if main.has("communicates"):
        return None if held_by_callback(main) else main
    others = (*proc.python_threads, *proc.threads) if main.has("delegates") else ()
    return next((thread for thread in others if thread.has("collective") and not thread.is_idle), None)


def _uses_default_group(thread: ThreadNode) -> bool:
    line = thread.proc.host.source(thread.wait.place)
    no_group = any(value.name == "group" and value.type == "NoneType" for value in thread.wait.sample.values)
    return no_group or bool(line and re.search(r"\.barrier\(\)", line.text or ""))


def awaits_every_rank(group: Group) -> bool:
    """Return whether the pending call is known to need the whole group. Otherwise it may be a subgroup's."""
    waiting = (thread for proc in group.members if not proc.dead and (thread := communicating(proc)))
    return (group.size or len(group.members)) == 2 or any(map(_uses_default_group, waiting))


def unseen_ranks(group: Group) -> list[int]:
    seen = {proc.rank for proc in group.members}
    if None in seen:
        return []
    size = group.size or max(rank or 0 for rank in seen) + 1
    return [rank for rank in range(size) if rank not in seen]
