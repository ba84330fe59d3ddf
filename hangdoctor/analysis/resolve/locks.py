"""Locks and the GIL: the holder as read from memory, or failing that as the source and the frames suggest."""

import re
from collections import Counter

from hangdoctor.analysis import progress
from hangdoctor.analysis.graph import Edge, End, Kind, Need
from hangdoctor.analysis.resolve import company, processes
from hangdoctor.analysis.scene import Scene, Task, bare_name
from hangdoctor.model import LockWait
from hangdoctor.model.phrases import counted, ending

_TAKES_A_LOCK = {"put", "get", "handle", "emit", "flush", "callHandlers"}


def is_fixed(task: Task) -> bool:
    """It was in the same wait, with no timeout, in the last two samples, and has not run since."""
    last = task.waits[-2:]
    if len(last) < 2 or last[0].sample.lock != last[1].sample.lock or last[0].stack != last[1].stack:
        return False
    # A wait for the GIL has a timeout, after which it only waits again.
    return task.mechanism == "gil" or (task.wait.timed is False and last[0].sample.runs == last[1].sample.runs)


def _keys(task: Task, position: int, names: tuple[str, ...]) -> set[object]:
    """What each expression stands for: an address where one was read, else its text with the locals filled in."""

    def filled(found: re.Match[str]) -> str:
        value = task.wait.value(position, found[0])
        return str(
            found[0] if value is None else value.number if value.number is not None else value.address or found[0]
        )

    keys: set[object] = set()
    for name in names:
        value = task.wait.value(position, name)
        keys.add(value.address if value and value.address else re.sub(r"(?<![\w.])[A-Za-z_]\w*", filled, name))
    return keys


def _held(task: Task) -> set[object]:
    sources = ((at, task.proc.host.source(frame)) for at, frame in enumerate(task.wait.stack))
    return {key for at, source in sources if source and source.holds for key in _keys(task, at, source.holds)}


def _wanted(task: Task) -> tuple[str | None, set[object]]:
    for position, frame in enumerate(task.wait.stack[:3]):
        if (source := task.proc.host.source(frame)) and source.takes:
            return source.takes[-1], _keys(task, position, source.takes)
    return None, set()


def _reenters(task: Task) -> bool:
    """The same lock-taking call twice in one stack, on the same object if that shows: a signal handler or __del__."""
    wait = task.wait
    calls = Counter(
        (frame.file, frame.function, value.address if (value := wait.value(at, "self")) else None)
        for at, frame in enumerate(wait.stack)
        if bare_name(frame) in _TAKES_A_LOCK and (frame.file or "").endswith("queue.py")
    )
    return any(count > 1 for count in calls.values()) or (
        len(wait.stack) > 1
        and not task.proc.live
        and any(
            (frame.file, frame.function) == (wait.stack[0].file, wait.stack[0].function) for frame in wait.stack[1:]
        )
    )


def _abandoned(task: Task, thing: str, seen: str | None = None, inferred: str | None = None) -> End:
    forked = task.proc.record.forked or "child_start" in task.proc.roles
    how = "that was held when its process was forked" if forked else "whose holder is gone"
    kind = Kind.PROVEN if seen and is_fixed(task) else Kind.STUCK
    return End(
        kind,
        "lock_abandoned",
        f"{task.label} waits for a lock {how}",
        f"{thing}, which nobody is left to release",
        seen=seen,
        inferred=inferred,
    )


def _held_by(holder: Task, releasers: list[Task], unknown: End, relation: str, inferred: str | None = None) -> Need:
    """A lock that was taken with a bare acquire() may be meant for another party to release."""
    if not releasers:
        return Need(unknown, (Edge(holder, "firm", inferred, relation),))
    why = inferred or "it was taken with acquire(), and others that live could release it"
    # One that is stuck itself is no way out, but neither is it shown to be the cause.
    able = [each for each in releasers if each.lively or (progress.pauses(each) and each.motion == "still")]
    edges = company.guesses(able, "likely", "can reach the lock, and may release it")
    return Need(unknown, (Edge(holder, "firm", why, relation), *edges), any_of=True)


def _shared_lock(scene: Scene, task: Task, awaited: LockWait, thing: str) -> Need:
    states = [
        (proc, each)
        for proc in task.proc.host.procs
        for each in (proc.record.samples[-1].semaphores if proc.record.samples and not proc.dead else ())
        if each.inode == awaited.address
    ]
    if not states:
        return processes.channel(scene, task)
    holders = [
        (each, held) for proc, held in states for each in proc.tasks if held.holder and each.record.tid == held.holder
    ]
    if holders:
        (holder, held), unknown = holders[0], company.unexplained(task, "its holder is known")
        sharers = (each for proc, _ in states for each in proc.python_tasks if each is not holder and not each.parked)
        releasers = [each for each in sharers if held.bare and each is not task and each.wait.sample.lock != awaited]
        return _held_by(holder, releasers, unknown, f"waits for {thing}, held by")
    failed = [each for proc in (task.proc.parent, task.proc) if proc for each in company.failed_children(proc)]
    why = f"none of the {counted(len(states), 'process')} that share the lock holds it"
    why += f"; pid {failed[-1].pid} {ending(failed[-1].status)}" if failed else ""
    end = End(
        Kind.STUCK,
        "lock_abandoned",
        f"{task.label} waits for a lock whose holder is gone",
        f"{thing}, which nobody is left to release",
        inferred=why,
    )
    return Need(end)


def _recorded_holder(task: Task) -> Task | None:
    awaited, tasks = task.wait.sample.lock, task.proc.tasks
    if awaited and awaited.holder:
        return next((each for each in tasks if each.record.tid == awaited.holder), None)
    owners = {value.number for value in task.wait.values_in("acquire", "self.owner") if value.number}
    return next((each for each in tasks if each.record.ident in owners), None) if owners else None


def lock(scene: Scene, task: Task) -> Need:
    awaited, proc = task.wait.sample.lock, task.proc
    name, keys = _wanted(task)
    thing = name or task.wait.doing
    if awaited and awaited.kind == "semaphore":
        return _shared_lock(scene, task, awaited, thing)
    relation, unknown = f"waits for {thing}, held by", company.unexplained(task, "its holder was not seen")
    if holder := _recorded_holder(task):
        if awaited and awaited.holder_depth is not None and awaited.holder_depth < holder.wait.inherited:
            return Need(
                _abandoned(task, thing, seen="the `with` block that took the lock belongs to the parent process")
            )
        return Need(unknown, (Edge(holder, relation=relation),))
    if awaited and awaited.holder_gone:
        return Need(_abandoned(task, thing, seen="the lock's recorded owner is no thread of this process"))
    keys |= {awaited.address} if awaited else set()
    if holders := [each for each in proc.python_tasks if keys & _held(each)] if keys else []:
        holder = next((each for each in holders if each is not task), task)
        why = f"by its source, {holder.label} has taken {thing} and not released it"
        releasers = [each for each in proc.python_tasks if each is not holder and _can_release(each, task)]
        return _held_by(holder, releasers, unknown, relation, why)
    if _reenters(task):
        return Need(unknown, (Edge(task, "firm", "the same call that takes the lock is twice in its stack", relation),))
    return _without_holder(task, thing, unknown)


def _can_release(other: Task, task: Task) -> bool:
    awaited, theirs, serves = task.wait.sample.lock, other.wait.sample.lock, other.wait.sample.serves
    if (
        other is task
        or other.parked
        or (other.mechanism == "lock" and other.wait.stack[:1] == task.wait.stack[:1] != () and theirs == awaited)
    ):
        return False
    return not awaited or (
        (serves is None or awaited.address in serves) and not (theirs and theirs.address == awaited.address)
    )


def _without_holder(task: Task, thing: str, unknown: End) -> Need:
    awaited, proc = task.wait.sample.lock, task.proc
    others = [each for each in (proc.python_tasks if proc.live else proc.tasks) if _can_release(each, task)]
    blocked = [each for each in others if each.has("mutex")]
    edges = company.guesses(blocked, "likely", "also waits for a lock, and may hold this one")
    reaching = [each for each in others if each not in blocked and awaited and each.wait.sample.serves]
    edges += company.guesses(reaching, "likely", "can reach the lock, and may release it")
    edges += company.guesses(
        (each for each in others if each not in blocked + reaching), "possible", "may hold the lock"
    )
    inherited = not others and proc.roles & {"loader_worker", "child_start"} and not task.has("shared")
    if (proc.live and task.wait.stack) or inherited:
        end = _abandoned(task, thing, inferred="no living thread stands where it would hold the lock")
        if awaited is None and others:
            end = End(Kind.WAITING, end.cause, end.summary, end.thing, inferred=end.inferred, guess=True)
        return Need(end, edges)
    return Need(unknown, edges)


def gil(scene: Scene, task: Task) -> Need:
    others = [each for each in task.proc.tasks if each is not task and each.mechanism != "gil"]
    unknown = company.unexplained(task, "its owner was not seen")
    if owners := [each for each in others if each.wait.sample.has_gil]:
        return Need(unknown, (Edge(owners[0], relation="waits for the GIL, held by"),))
    suspects = [
        each
        for each in others
        if each.mechanism in ("lock", "running", "spin") and (each.wait.stack or not each.proc.live)
    ]
    return Need(unknown, company.guesses(suspects, "likely", "may have kept the GIL"))


def keeps_the_gil(task: Task) -> Need | None:
    if not all(wait.sample.has_gil for wait in task.waits) or len({wait.stack for wait in task.waits}) > 1:
        return None
    # A thread that waits for the GIL wakes every 5 ms to ask for it, and is now and then caught running.
    starved = [each for each in task.proc.tasks if each is not task and each.mechanism == "gil"]
    if not starved or any(
        each.motion == "advancing" or len({wait.stack for wait in each.waits[-3:]}) > 1 for each in starved
    ):
        return None
    # A long computation that keeps the GIL may yet end.
    kind = Kind.DOUBT if task.motion == "busy" else Kind.STUCK
    seen = f"{task.label} had the GIL in every sample, and {counted(len(starved), 'other thread')} waited for it"
    return Need(
        End(kind, "gil_held", f"{task.label} keeps the GIL in one call, and starves the other threads", seen=seen)
    )


def fork_unsafe(scene: Scene, task: Task) -> Need:
    """A library's pool or lock, which is known to be left broken by a fork."""
    proc = task.proc
    if helper := company.busy_native_thread(proc):
        return Need(End(Kind.DOUBT, "unknown", f"{task.waiting}, while {helper.label} computes"))
    forked = proc.record.forked or proc.roles & {"loader_worker", "child_start"}
    if not forked and (proc.live or len(proc.tasks) > 1):
        return Need(company.unexplained(task, "no thread runs that would end that"))
    why = (
        "the process was forked, which copies no other thread" if forked else "such a wait nearly always follows a fork"
    )
    summary = f"{task.waiting}, which a fork left broken"
    return Need(End(Kind.STUCK, "lock_abandoned", summary, "threads that stayed behind at the fork", inferred=why))
