"""Threads that name nobody: they sleep, idle, run, or are stopped or dead."""

from hangdoctor.analysis import gpu_load, progress
from hangdoctor.analysis.graph import Edge, End, Kind, Need
from hangdoctor.analysis.resolve import company, files, processes
from hangdoctor.analysis.scene import Scene, Task
from hangdoctor.knowledge import thresholds
from hangdoctor.model import Loop
from hangdoctor.model.phrases import counted, duration, ending, size

_LEAST_POLLS = 2


def _polls_out_of_sight(task: Task, loop: Loop | None) -> bool:
    """It wakes and sleeps again, in a loop that is a library's."""
    source = task.proc.host.source(task.wait.place)
    return loop is None and source is not None and len({wait.sample.runs for wait in task.waits}) > _LEAST_POLLS


def _sleeper(scene: Scene, task: Task) -> End:
    proc, loop, call = task.proc, progress.circled_loop(task), task.wait.sample.call
    unneeded = task in scene.entries and not (proc.world and len(proc.world.members) > 1)
    if (servers := company.listeners(proc)) and not proc.world:
        return End(Kind.IDLE, None, f"{servers[0].label} waits for a request")
    if task.motion == "ticking":
        return End(Kind.DOUBT, "sleeping", f"{task.label} sleeps in a loop that may only be waiting: {task.moved}")
    if _polls_out_of_sight(task, loop):
        return End(Kind.WAITING, "sleeping", f"{task.label} polls inside one call, and nothing changes")
    if loop and (progress.polls(loop) or loop.kind == "while" or (loop.kind == "endless" and loop.exits)):
        return company.died(task) or End(Kind.WAITING, "sleeping", f"{task.label} polls in a loop, and nothing changes")
    if loop and loop.kind == "endless":
        if unneeded and not loop.bare:
            return End(Kind.IDLE, None, f"{task.label} sleeps between the rounds of an endless loop")
        return End(Kind.WAITING, "sleeping", f"{task.label} sleeps in a loop that has no way out")
    left_s = call.expires_s if call else None
    if call and (call.timed is False or (left_s or 0) > thresholds.LONG_STALL_S):
        return End(
            Kind.WAITING,
            "sleeping",
            f"{task.label} sleeps" + (f" for another {duration(left_s)}" if left_s else " until a signal comes"),
        )
    return End(
        Kind.DOUBT, "sleeping", f"{task.label} sleeps" + (f", for at most {duration(left_s)} more" if left_s else "")
    )


def _bare_context(task: Task) -> End | None:
    proc, holder = task.proc, gpu_load.holder_of(task.proc)
    if proc.gpu and holder and gpu_load.is_bare_context(proc.gpu, holder) and not proc.world:
        summary = gpu_load.only_a_context(proc.gpu, holder)
        return End(
            Kind.IDLE, "gpu_context", summary, inferred="the GPU is idle, and a context alone takes about that much"
        )
    return None


def sleep(scene: Scene, task: Task) -> Need:
    proc, loop = task.proc, progress.circled_loop(task)
    if "launcher" in proc.roles and task is proc.main:
        return processes.child(scene, task)
    polls = progress.polls(loop) or _polls_out_of_sight(task, loop)
    if (loop and loop.takes_lock_file) or (polls and files.contested_file(proc)):
        return files.file_lock(scene, task)
    if worker := company.worker_below(task) if task is proc.main else None:
        return Need(company.unexplained(task, "others work"), (Edge(worker, relation="sleeps, while there works"),))
    context = _bare_context(task) if task in scene.entries and not polls else None
    others = (
        [*company.other_threads(task), *(each.main for each in company.live_children(proc))]
        if task is proc.main
        else []
    )
    return Need(context or _sleeper(scene, task), company.guesses(others, "possible", "may be what it polls for"))


def idle(scene: Scene, task: Task) -> Need:
    proc = task.proc
    if worker := company.worker_below(task) if task is proc.main else None:
        return Need(company.unexplained(task, "others work"), (Edge(worker, relation="waits, while there works"),))
    if proc.live and proc.parent is None and proc.roles & {"pool_worker", "loader_worker"} and task is proc.main:
        summary = f"{task.label} is a worker whose parent is gone"
        return Need(
            End(
                Kind.WAITING,
                "queue_starved",
                summary,
                "a queue that nobody is left to feed",
                now="end the orphaned workers; nothing will reach them",
            )
        )
    if task not in scene.entries and not company.listens(task):
        return Need(End(Kind.WAITING, "queue_starved", f"{task.waiting}, which nobody will send"))
    # A server whose handlers are stuck still accepts. Its other threads may wait on the network by design.
    others = [
        each
        for each in company.other_threads(task)
        if each.mechanism != "socket" or each.roles & {"request", "executor"}
    ]
    others += [
        each.main for each in company.live_children(proc) if not each.main.parked and each.main.mechanism != "socket"
    ]
    end = _bare_context(task) or End(Kind.IDLE, None, f"{task.waiting}")
    return Need(end, company.guesses(others, "possible", "is stuck while the server goes on accepting"))


def stopped(scene: Scene, task: Task) -> Need:
    proc, last = task.proc, task.proc.record.samples[-1]
    if last.frozen:
        return Need(
            End(
                Kind.STOPPED,
                "stopped",
                f"{proc.label} is in a frozen control group",
                blame=proc.main,
                now="thaw it (docker unpause, scontrol resume) and the job goes on",
            )
        )
    if last.tracer:
        return Need(
            End(
                Kind.STOPPED,
                "stopped",
                f"{proc.label} is held by a debugger, pid {last.tracer}",
                blame=proc.main,
                now="continue or detach that debugger, and the job goes on",
            )
        )
    return Need(End(Kind.STOPPED, "stopped", f"{proc.label} was stopped by a signal", blame=proc.main))


def dead(scene: Scene, task: Task) -> Need:
    proc = task.proc
    living = [each for each in proc.tasks if each.mechanism != "dead" and each.present]
    if living:
        holder = gpu_load.holder_of(proc)
        held = f", and {size(holder.used_bytes)} of GPU memory" if holder and holder.used_bytes else ""
        in_kernel = any(each.mechanism == "driver" or each.wait.sample.state == "D" for each in living)
        now = (
            "a thread is stuck in the kernel, so no kill frees it: reset the GPU, or reboot the host"
            if in_kernel
            else None
        )
        summary = f"pid {proc.record.pid} shows as defunct, but still has {counted(len(living), 'live thread')}{held}"
        return Need(End(Kind.STUCK, "zombie", summary, blame=living[0], now=now))
    how = ending(proc.record.exit.status) if proc.record.exit and proc.live else "has ended"
    if proc.record.vanished:
        return Need(
            End(Kind.DOUBT if task in scene.entries else Kind.MOVING, None, f"{proc.label} ended while it was observed")
        )
    if task in scene.entries:
        summary = f"{proc.label} {how}, and holds nothing; its parent has not collected it"
        return Need(
            End(
                Kind.DOUBT,
                "zombie",
                summary,
                now="nothing is lost by leaving it; it goes when its parent waits for it or ends",
            )
        )
    return Need(End(Kind.STUCK, "child_died", f"{proc.label} {how}"))


def running(scene: Scene, task: Task) -> Need:
    if task.motion == "spinning":
        what = (
            "in one regular expression"
            if "regular" in task.wait.doing
            else "in one loop"
            if task.mechanism == "running"
            else f"on {task.wait.doing}"
        )
        why = "no counter, text or file changed while it burned CPU"
        # A spin that waits for a flag is over when another thread has done its work.
        edges = (
            company.guesses(company.other_threads(task), "possible", "may be what it spins for")
            if progress.polls(progress.circled_loop(task))
            else ()
        )
        return Need(
            End(Kind.STUCK, "busy_loop", f"{task.label} spins {what}, and nothing advances", inferred=why), edges
        )
    if task.motion == "busy":
        return Need(
            End(Kind.DOUBT, "unknown", f"{task.label} computes in one long call, where progress cannot be seen")
        )
    unclear = "" if task.wait.sample.has_gil else " in native code, which is also how a wait for the GPU looks"
    return Need(End(Kind.DOUBT, "unknown", f"{task.label} was running{unclear}"))
