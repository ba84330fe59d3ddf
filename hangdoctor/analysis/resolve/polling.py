"""Threads that pause between rounds: a sleep, a poll for another party, or a loop that may be at work."""

from hangdoctor.analysis import gpu_load, progress
from hangdoctor.analysis.graph import Edge, End, Kind, Need
from hangdoctor.analysis.progress import CircledLoop
from hangdoctor.analysis.resolve import company, files, processes, threads
from hangdoctor.analysis.scene import Scene, Task
from hangdoctor.knowledge import thresholds
from hangdoctor.model.phrases import duration

_LEAST_POLLS = 2


def _polls_out_of_sight(task: Task, loop: CircledLoop | None) -> bool:
    """It wakes and sleeps again, in a loop that is a library's."""
    source = task.proc.host.source(task.wait.place)
    return loop is None and source is not None and len({wait.sample.runs for wait in task.waits}) > _LEAST_POLLS


def _polls(task: Task, loop: CircledLoop | None) -> bool:
    if loop is None or task.motion not in ("still", "repeating"):
        return task.motion == "still" and _polls_out_of_sight(task, loop)
    if task.motion == "repeating" or not loop.only_waits or loop.may_be_reentered:
        return task.motion == "repeating" and not loop.is_endless
    # It has not woken, so it may count something when it does.
    counts = loop.source.assigns or loop.source.kind == "for"
    return loop.fails or bool(loop.parties) or not (counts or loop.is_endless)


def _paces(task: Task, loop: CircledLoop) -> bool:
    """The sleep is part of every round, as between two batches or two syncs."""
    frames = (frame for at, frame in enumerate(task.wait.stack) if task.wait.depth(at) >= loop.depth)
    lines = (task.proc.host.source(frame) for frame in frames)
    return not loop.is_from_first_release and not any(line and line.conditional for line in lines)


def _long_sleep(task: Task, loop: CircledLoop | None) -> End:
    call = task.wait.sample.call
    left_s = call.expires_s if call else None
    limit_s = thresholds.LONGEST_PACE_S if loop and _paces(task, loop) else thresholds.LONG_STALL_S
    if call and (call.timed is False or (left_s or 0) > limit_s):
        how = f"for another {duration(left_s)}" if left_s else "until a signal comes"
        return End(Kind.WAITING, "sleeping", f"{task.label} sleeps {how}")
    more = f", for at most {duration(left_s)} more" if left_s else ""
    return End(Kind.DOUBT, "sleeping", f"{task.label} sleeps{more}")


def _endless(scene: Scene, task: Task, loop: CircledLoop) -> End:
    proc = task.proc
    does_nothing = loop.source.bare if loop.is_from_first_release else loop.effects <= {"pause"} and loop.only_waits
    if (does_nothing and not loop.source.tallies) or (task.motion == "repeating" and (proc.world or loop.only_waits)):
        return End(Kind.WAITING, "sleeping", f"{task.label} sleeps in a loop that has no way out")
    if task.motion == "repeating" and "outside" not in loop.effects:
        return End(
            Kind.DOUBT, "sleeping", f"{task.label} goes round an endless loop that has nothing to do, or is stuck"
        )
    if task in scene.entries and not (proc.world and len(proc.world.members) > 1):
        return End(Kind.IDLE, None, f"{task.label} sleeps between the rounds of an endless loop")
    return _long_sleep(task, loop)


def _sleeper(scene: Scene, task: Task, loop: CircledLoop | None) -> End:
    if (servers := company.listeners(task.proc)) and not task.proc.world:
        return End(Kind.IDLE, None, f"{servers[0].label} waits for a request")
    if task.motion == "ticking":
        return End(Kind.DOUBT, "sleeping", f"{task.label} sleeps in a loop that may only be waiting: {task.moved}")
    if task.motion == "unread":
        return End(Kind.DOUBT, "sleeping", f"{task.label} sleeps between rounds that may be work: {task.moved}")
    if _polls(task, loop):
        where = "in a loop" if loop else "inside one call"
        polls = End(Kind.WAITING, "sleeping", f"{task.label} polls {where}, and nothing changes")
        return (company.died(task) if loop else None) or polls
    return _endless(scene, task, loop) if loop and loop.is_endless else _long_sleep(task, loop)


def bare_context(task: Task) -> End | None:
    proc, holder = task.proc, gpu_load.holder_of(task.proc)
    if proc.gpu and holder and gpu_load.is_bare_context(proc.gpu, holder) and not proc.world:
        summary = gpu_load.only_a_context(proc.gpu, holder)
        return End(
            Kind.IDLE, "gpu_context", summary, inferred="the GPU is idle, and a context alone takes about that much"
        )
    return None


def tested_parties(scene: Scene, task: Task, loop: CircledLoop) -> Need | None:
    """A loop on is_alive(), poll() or ready() waits for that party."""
    proc, kinds = task.proc, {party.kind for party in loop.parties}
    numbers = {(party.kind, party.number) for party in loop.parties}
    found = [each for each in proc.python_tasks if ("thread", each.record.ident) in numbers]
    found += [each.main for each in proc.descendants() if ("process", each.record.pid) in numbers and not each.dead]
    found += threads.runners_of(proc, {number for kind, number in numbers if kind == "future"})
    if found:
        edges = tuple(Edge(each, relation="polls") for each in found)
        return Need(company.unexplained(task, "it polls them"), edges)
    if "pool" in kinds:
        return processes.pool(scene, task)
    return threads.pooled_future(task) if "future" in kinds else None


def _parks(task: Task, loop: CircledLoop | None) -> bool:
    """It waits for nothing, and only keeps the process alive."""
    return loop is not None and loop.is_endless and loop.only_waits


def sleep(scene: Scene, task: Task) -> Need:
    proc, loop = task.proc, progress.circled_loop(task)
    if "launcher" in proc.roles and task is proc.main:
        return processes.child(scene, task)
    polls = _polls(task, loop)
    if polls and ((loop and loop.source.takes_lock_file) or files.contested_file(proc)):
        return files.file_lock(scene, task)
    if loop and (awaited := tested_parties(scene, task, loop)):
        if loop.only_waits or not task.lively:
            return awaited
        # It may be the one that works, while the party is only its helper.
        return Need(_sleeper(scene, task, loop), company.without_stalls(awaited.edges))
    if worker := company.worker_below(task, periodic=_parks(task, loop)) if task is proc.main else None:
        return Need(company.unexplained(task, "others work"), (Edge(worker, relation="sleeps, while there works"),))
    end = (bare_context(task) if task in scene.entries and not polls else None) or _sleeper(scene, task, loop)
    others = [*company.other_threads(task), *(each.main for each in company.live_children(proc))]
    edges = company.guesses(others if task is proc.main else (), "possible", "may be what it polls for")
    # A sleep that ends by itself needs nobody, so another's stall does not explain it.
    return Need(end, company.without_stalls(edges) if end.kind == Kind.DOUBT else edges)
