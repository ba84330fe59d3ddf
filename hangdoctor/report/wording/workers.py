"""What a job's worker processes are called: by the role, number or name that the job's own logs use."""

import os
import re

from hangdoctor.analysis.job import ProcessNode
from hangdoctor.knowledge.libraries import AnyOf
from hangdoctor.knowledge.names import NUMBERED_WORKER
from hangdoctor.phrases import shortened

_LONGEST_NAME = 40
_LIBRARY_TITLE = AnyOf(lambda library: library.processes.worker_titles)
_SCRIPT = re.compile(r"[\w.+-]+\.py")


def _own_name(proc: ProcessNode) -> str | None:
    """Return the worker's name, unless it has only inherited that through os.fork()."""
    name = proc.record.worker_name
    return None if proc.parent and proc.parent.record.worker_name == name else name


def _script(proc: ProcessNode) -> str | None:
    """Return the script that a Python process was started with."""
    arguments = (word for word in proc.record.command[1:] if word not in ("-u", "-B", "-O"))
    name = os.path.basename(next(arguments, ""))
    return name if _SCRIPT.fullmatch(name) else None


def loader_label(proc: ProcessNode) -> str:
    """Return a text such as "rank 1's DataLoader worker 0". The number is that of get_worker_info()."""
    number = proc.record.worker_number
    worker = "DataLoader worker" if number is None else f"DataLoader worker {number}"
    if proc.rank is not None:
        return f"rank {proc.rank}'s {worker}"
    return f"a {worker}" if number is None else worker


def worker_label(proc: ProcessNode, title: str | None) -> str | None:
    """Return a text such as "pool worker 2", "process writer" or "VLLM::EngineCore", or None if there is only a PID.

    `title` is the name that the kernel shows, unless that is just Python's.
    """
    name = _own_name(proc)
    numbered = NUMBERED_WORKER.match(name or "")
    if title and _LIBRARY_TITLE.match(title):
        return title
    if name and not numbered:
        return f"process {shortened(name, _LONGEST_NAME)}"
    if "pool_worker" in proc.roles:
        return f"pool worker {numbered['number']}" if numbered else "a pool worker"
    is_inherited = proc.parent is not None and proc.parent.record.name == proc.record.name
    if title and proc.record.python and not is_inherited:
        return title if proc.parent else None
    if name or title or not proc.parent:
        return name
    script = _script(proc)
    return None if script == _script(proc.parent) else script
