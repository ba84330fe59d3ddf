"""Threads that name nobody: they idle, run, or are stopped or dead."""

from hangdoctor.analysis import gpu_load, progress
from hangdoctor.analysis.graph import Edge, End, Kind, Need
from hangdoctor.analysis.resolve import company, polling
from hangdoctor.analysis.scene import Scene, Task
from hangdoctor.model.phrases import counted, ending, size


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
    end = polling.bare_context(task) or End(Kind.IDLE, None, f"{task.waiting}")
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
            if task.has("regex")
            else "in one loop"
            if task.mechanism == "running"
            else f"on {task.wait.doing}"
        )
        why, loop = f"it burns CPU, and {task.moved}", progress.circled_loop(task)
        if loop and loop.only_waits and (awaited := polling.tested_parties(scene, task, loop)):
            return awaited
        # A spin that waits for a flag is over when another thread has done its work.
        edges = (
            company.guesses(company.other_threads(task), "possible", "may be what it spins for")
            if loop and (loop.only_waits or loop.source.kind == "until")
            else ()
        )
        return Need(
            End(Kind.STUCK, "busy_loop", f"{task.label} spins {what}, and nothing advances", inferred=why), edges
        )
    if task.motion == "busy":
        how = (
            f"in a loop that may be stuck: {task.moved}"
            if task.moved
            else "in one long call, where progress cannot be seen"
        )
        return Need(End(Kind.DOUBT, "unknown", f"{task.label} computes {how}"))
    unclear = "" if task.wait.sample.has_gil else " in native code, which is also how a wait for the GPU looks"
    return Need(End(Kind.DOUBT, "unknown", f"{task.label} was running{unclear}"))
