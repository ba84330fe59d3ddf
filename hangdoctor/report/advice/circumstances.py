"""Leaves out the parts of a piece of advice that do not fit the job.

Advice is a list of clauses, separated by "; ". A clause may begin with the circumstances that it needs, as in
"[not timed] give the request a timeout" or "[queue, not forked] ...". Each is a function below.
"""

import re
from collections.abc import Callable

from hangdoctor.analysis.job import TaskNode, ThreadNode
from hangdoctor.analysis.job.channels import is_only_reader
from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.knowledge import thresholds
from hangdoctor.phrases import signal_number
from hangdoctor.report.wording.hardware import is_on_cpus

CONDITION = re.compile(r"\[([\w ,]+)\] ")
# A request and its reply are often within a few times of each other's size. A transfer's two directions are not.
_ONE_WAY_FACTOR = 10


def _is_timed(thread: ThreadNode) -> bool:
    """Return whether the job's code has given the wait a timeout, or the loop that polls a deadline."""
    if isinstance(thread, TaskNode):
        return thread.awaits.timed and thread.mechanism != "sleep"
    if thread.mechanism == "sleep":
        source = thread.proc.host.source(thread.wait.place)
        return bool(source and source.loop and source.loop.has_deadline)
    call = thread.wait.sample.call
    left_s = (call.expires_s if call else None) or 0
    return max(left_s, thread.wait.sample.timeout_s or 0) > thresholds.POLL_TIMEOUT_S


def _takes_from_a_queue(thread: ThreadNode) -> bool:
    """Return whether the thread is in a get(). SimpleQueue's is written in C, so only the source line shows it."""
    source = thread.proc.host.source(thread.wait.place)
    text = (source.text if source else None) or ""
    return any(frame.name == "get" for frame in thread.wait.stack) or ".get" in text


def _bytes_moved(thread: ThreadNode) -> tuple[int, int]:
    """Return what the sockets that the thread waited on have sent, and what they have received."""
    sockets = [file.socket for wait in thread.waits for file in wait.files if file.socket]
    return sum(socket.sent or 0 for socket in sockets), sum(socket.received or 0 for socket in sockets)


def _writes(thread: ThreadNode) -> bool:
    sent, received = _bytes_moved(thread)
    calls = [wait.sample.call for wait in thread.waits if wait.sample.call]
    if any(call.writing or "sync" in call.name for call in calls):
        return True
    # A request that has had no reply yet has only sent, but little.
    return sent > _ONE_WAY_FACTOR * max(received, thresholds.REQUEST_BYTES)


def _downloads(thread: ThreadNode) -> bool:
    sent, received = _bytes_moved(thread)
    return received > _ONE_WAY_FACTOR * max(sent, thresholds.REQUEST_BYTES)


def _fills_its_own_pipe(thread: ThreadNode) -> bool:
    return thread.mechanism == "pipe_write" and any(is_only_reader(thread.proc, file) for file in thread.wait.files)


def _may_be_out_of_memory(analysis: Analysis) -> bool:
    """Return whether a process was killed as the kernel would, or nothing shows how the dead one ended."""
    records = [proc.record for proc in analysis.job.members]
    exits = [ended for record in records for ended in (record.exit, *record.ended_children) if ended and ended.status]
    return not exits or any(ended.status == -signal_number("SIGKILL") for ended in exits)


def _survives_term(analysis: Analysis) -> bool:
    """Return whether the culprit is a child on which terminate() has no effect, as after it inherited a handler."""
    blamed, waiters = analysis.chain.end.blame, analysis.chain.threads
    if not isinstance(blamed, ThreadNode) or all(blamed.proc.parent is not waiter.proc for waiter in waiters):
        return False
    return blamed.proc.survives_term


def _of_last_thread(holds: Callable[[ThreadNode], bool]) -> Callable[[Analysis], bool]:
    return lambda analysis: any(map(holds, analysis.chain.threads[-1:]))


CIRCUMSTANCES: dict[str, Callable[[Analysis], bool]] = {
    "downloads": _of_last_thread(_downloads),
    "forked": _of_last_thread(lambda thread: thread.proc.record.forked or not thread.proc.coverage.family),
    "gpus": lambda analysis: not is_on_cpus(analysis.job),
    "loader": lambda analysis: analysis.conclusion.waits_in == "dataloader",
    "out_of_memory": _may_be_out_of_memory,
    "own_pipe": lambda analysis: any(map(_fills_its_own_pipe, analysis.chain.threads)),
    "processes": lambda analysis: len(analysis.job.members) > 1,
    "queue": _of_last_thread(_takes_from_a_queue),
    "survives_term": _survives_term,
    "timed": _of_last_thread(_is_timed),
    "writes": _of_last_thread(_writes),
}


def _holds(term: str, analysis: Analysis) -> bool:
    name = term.removeprefix("not ")
    return CIRCUMSTANCES[name](analysis) == (name == term)


def fitting(advice: str, analysis: Analysis) -> str:
    """Return the clauses that fit the job, which may be none."""
    clauses = []
    for clause in advice.split("; "):
        condition = CONDITION.match(clause)
        if condition is None:
            clauses.append(clause)
        elif all(_holds(term, analysis) for term in condition[1].split(", ")):
            clauses.append(clause[condition.end() :])
    return "; ".join(clauses)
