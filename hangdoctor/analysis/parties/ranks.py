"""The thread through which each rank communicates, and the ranks that were not seen."""

import re

from hangdoctor.analysis.job import Group, ProcessNode, ThreadNode
from hangdoctor.analysis.parties import native


def autograd_thread(thread: ThreadNode) -> ThreadNode | None:
    """backward() only waits; hooks and their collectives run on a thread that Python did not start."""
    if thread.mechanism != "backward":
        return None
    others = (other for other in thread.proc.python_threads if other is not thread and not other.is_idle)
    return next((each for each in others if each.wait.stack[-1].name not in ("_bootstrap", "<module>")), None)


def held_by_callback(thread: ThreadNode) -> bool:
    """It waits for an executor that has called back into the job's code, and so is in no collective yet."""
    return thread.mechanism == "gpu" and not thread.has("cuda") and bool(native.callbacks(thread))


def communicating(proc: ProcessNode) -> ThreadNode | None:
    """The thread through which a rank takes part."""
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
    """Otherwise its members are only assumed: the call may be a subgroup's."""
    waiting = (thread for proc in group.members if not proc.dead and (thread := communicating(proc)))
    return (group.size or len(group.members)) == 2 or any(map(_uses_default_group, waiting))


def unseen_ranks(group: Group) -> list[int]:
    seen = {proc.rank for proc in group.members}
    if None in seen:
        return []
    return [rank for rank in range(group.size or max(each or 0 for each in seen) + 1) if rank not in seen]
