"""What threads, processes and GPU readings are called."""

import os
import re

from hangdoctor.analysis.job import ProcessNode, TaskNode, ThreadNode, gpu_load
from hangdoctor.analysis.progress import step_of
from hangdoctor.analysis.progress.loops import own_frames
from hangdoctor.model import Gpu, Process
from hangdoctor.phrases import counted, joined, numbered, shortened, size
from hangdoctor.report.wording import workers

# The kernel keeps only this many characters of a process's name.
NAME_LENGTH = 15
_MOST_TITLE = 60
_PYTHON = re.compile(r"python[\d.]*t?")


def _title(record: Process) -> str | None:
    """Return a process's name. Where the kernel has cut it, as with ray::Class.method, the command line has it all."""
    if record.name and len(record.name) == NAME_LENGTH:
        program = "".join(record.command[:1])
        for whole in (program, os.path.basename(program)):
            if whole.startswith(record.name):
                return shortened(whole.strip(), _MOST_TITLE)
    return record.name


def label_by_role(proc: ProcessNode) -> str | None:
    """Return the label of a rank or a DataLoader worker. Any other process's label has its PID."""
    if proc.group and proc.rank is not None:
        return f"rank {proc.rank}"
    return workers.loader_label(proc) if "loader_worker" in proc.roles else None


def _process_label(proc: ProcessNode) -> str:
    if by_role := label_by_role(proc):
        return by_role
    record = proc.record
    number = f"pid {record.pid}" if record.pid else "a process"
    # In a Python job, that a process is Python goes without saying.
    is_plain = not record.name or (record.in_job and _PYTHON.fullmatch(record.name))
    title = None if is_plain else _title(record)
    named = f"{number} ({title})" if title else number
    if not record.in_job:
        return f"{named} outside the job"
    if as_worker := workers.worker_label(proc, title):
        named = f"{as_worker} ({number})" if record.pid else as_worker
    return named if proc.rank is None else f"{named} of rank {proc.rank}"


def _task_label(task: TaskNode) -> str:
    """Return a task's label. Task-17 alone says little, so its outermost function in the job's own code is added."""
    name, own = task.record.name or "", own_frames(task.wait)
    if "cell" in task.roles:
        return "the running cell"
    # anyio names a task after its function's whole path.
    if "<locals>" in name:
        name = f"task {name.rpartition('.')[2]}"
    elif name and not re.fullmatch(r"Task-\d+", name):
        return f"task {name}"
    return (name or "a task") + (f" ({own[0].function})" if own else "")


def label(who: ThreadNode | ProcessNode) -> str:
    if isinstance(who, ProcessNode):
        return _process_label(who)
    proc, name = who.proc, who.record.name or who.record.tid
    if isinstance(who, TaskNode):
        return _task_label(who) + ("" if proc.alone else f" of {_process_label(proc)}")
    if who is proc.main and not proc.alone:
        return _process_label(proc)
    if who.record.main and proc.alone:
        return "the main thread"
    thread = f"thread {name}" if name else "a thread"
    return thread if proc.alone else f"{thread} of {_process_label(proc)}"


def labels(procs: list[ProcessNode]) -> str:
    ranks = [proc.rank for proc in procs if proc.rank is not None]
    if len(ranks) == len(procs):
        return numbered("rank", ranks)
    return label(procs[0]) if len(procs) == 1 else counted(len(procs), "process")


def step_of_thread(thread: ThreadNode) -> str | None:
    """Return a text such as "global_step 7"."""
    step = step_of(thread.wait)
    return f"{step.name.rpartition('.')[2].strip('_')} {step.number}" if step else None


def gpu_readings(gpu: Gpu) -> str:
    """Return a text such as "100% busy, 24% of power" or "0% busy, 37 GiB held"."""
    busy, share, used = gpu_load.utilization(gpu), gpu_load.power_share(gpu), gpu_load.used_bytes(gpu)
    held = f"{size(used)} held" if used else None
    if gpu.fault or busy is None:
        return gpu.fault or held or "not read"
    power = None if share is None else f"{share:.0%} of power"
    return joined(", ", f"{busy:.0f}% busy", held if gpu_load.load(gpu) == "idle" else power)
