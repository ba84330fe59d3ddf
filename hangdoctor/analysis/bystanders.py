"""A stall that is not certain is no hang while something outside its chain may be at work."""

from hangdoctor.analysis import history, progress
from hangdoctor.analysis.chain import Chain
from hangdoctor.analysis.channels import is_listener
from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.gpu_doubts import find_gpu_doubt
from hangdoctor.analysis.job import Group, Job, ProcessNode, TaskNode, ThreadNode
from hangdoctor.analysis.needs import Kind
from hangdoctor.analysis.resolve import servers, tasks
from hangdoctor.analysis.resolve.candidates import unread_processes
from hangdoctor.analysis.resolve.pools import may_yet_be_fed

# Waits for the outside world, which a program may well make while its other threads do the work.
_HARMLESS_BESIDE_WORK = {
    "socket_wait", "prompt", "sleeping", "queue_starved", "storage_stall", "exit_blocked", "unknown",
}  # fmt: skip
# These rest on nobody being left who could help.
_NEED_A_WHOLE_READ = {"unknown", "lock_abandoned", "queue_starved", "sleeping", "busy_loop", "exit_blocked"}
_FILE_EVENTS = "anon_inode:inotify"


def _may_be_the_work(thread: ThreadNode, main_is_parked: bool) -> bool:
    if not main_is_parked or thread.is_between_tasks:
        return thread.lively and not progress.is_chatter(thread)
    if thread.has("subscribes") or any(file.path == _FILE_EVENTS for file in thread.wait.files):
        return True
    if thread.lively or thread.motion != "still" or not (progress.pauses(thread) and thread.may_time_out):
        return thread.lively
    # It sleeps out the whole window, and then goes on.
    loop, stack = progress.circled_loop(thread), thread.wait.stack
    is_timer = bool(stack) and all((frame.file or "").endswith("threading.py") for frame in stack)
    # A package that is not known may be the scheduler that the program was started for.
    may_schedule = loop is not None and not progress.is_heartbeat(thread)
    is_the_jobs = progress.runs_user_code(thread) or is_timer or may_schedule
    return is_the_jobs and (not loop.parties if loop else progress.wakes_soon(thread))


def _is_native(thread: ThreadNode) -> bool:
    frames = thread.proc.host.stack(thread.wait.sample.native)
    return bool(frames) and not any("Py" in frame.function for frame in frames)


def _runs_unread_python(thread: ThreadNode) -> bool:
    """As an executor's callback may, whose Python stack is there only while it is called."""
    frames = thread.proc.host.stack(thread.wait.sample.native)
    in_python = any("PyEval_EvalFrame" in frame.function for frame in frames)
    return in_python and not thread.wait.stack and thread.proc.coverage.clock and not progress.has_not_run(thread)


def _threads_come_and_go(proc: ProcessNode) -> bool:
    """As when each timer starts the next."""
    brief = [each for each in proc.threads if len(each.waits) < len(proc.record.samples)]
    # On a busy machine such a thread may have ended before its stack is read.
    may_be_python = [each for each in brief if each.wait.stack or not _is_native(each)]
    return proc.coverage.threads and len(may_be_python) > 1


def _may_serve(root: ThreadNode) -> bool:
    """Its process listens, and what would show a server was not read."""
    proc = root.proc
    if proc.group or not proc.coverage.threads or not any(map(is_listener, proc.record.files)):
        return False
    asleep = [each.wait for each in proc.threads if each.wait.sample.state == "S"]
    has_native = any(each.sample.native is not None for each in asleep)
    is_unread = any(each.sample.call is None or not (each.stack or has_native) for each in asleep)
    return is_unread or (isinstance(root, TaskNode) and proc.host.source(root.wait.place) is None)


def _others_are_served(job: Job, chain: Chain) -> Fact | None:
    first = chain.threads[0]
    if first not in job.requests and not (first in job.entries and servers.is_parked(first)):
        return None
    shown = next((each.progress.shown_by for each in job.handlers if each.working), None) or servers.answers(first.proc)
    return fact("end.others_answered", stall=chain.end.reason, shown=shown) if shown else None


def denial(job: Job, chain: Chain) -> Fact | None:
    """Without stacks, a wait cannot be told from a job that is between two steps. A stop or a zombie needs none."""
    last = next((each for each in reversed(chain.threads) if not each.proc.dead), None)
    if last is None or not last.proc.coverage.denied or job.capture.silence or chain.end.cause == "zombie":
        return None
    if chain.end.kind not in (Kind.DOUBT, Kind.STUCK, Kind.WAITING):
        return None
    if chain.end.cause in ("unknown", None):
        return fact("end.denied", who=last.proc)
    return fact("end.stall_denied", stall=chain.end.reason, who=last.proc)


def find_doubt(job: Job, chain: Chain) -> Fact | None:
    end, threads = chain.end, chain.threads
    if not threads or job.capture.silence or end.kind not in (Kind.STUCK, Kind.WAITING):
        return None
    if end.is_doubtful:
        return end.reason
    if doubt := find_gpu_doubt(chain) or _others_are_served(job, chain):
        return doubt
    # A spin in one call after another looks the same as a spin in one.
    if isinstance(chain.root, Group) and (sender := next(filter(progress.passes_messages, chain.root.members), None)):
        return fact("end.messages_pass", who=threads[-1], other=sender)
    root = threads[-1]
    if root.proc.coverage.gaps and root.proc.coverage.threads and end.cause in _NEED_A_WHOLE_READ:
        return fact("end.read_in_part", who=root)
    if end.cause in ("unknown", "queue_starved") and job.watched and (unread := unread_processes(job)):
        return fact("end.other_unread", stall=end.reason, other=unread[0])
    is_parked = end.cause in ("sleeping", "queue_starved") and root in job.entries
    if (is_parked or threads[0] in job.requests) and end.cause in _HARMLESS_BESIDE_WORK and _may_serve(root):
        return fact("end.may_serve", stall=end.reason)
    if doubt := may_yet_be_fed(job, root, end):
        return doubt
    if end.cause == "unknown" and (runner := next(filter(_runs_unread_python, root.proc.threads), None)):
        return fact("end.other_unread", stall=end.reason, other=runner)
    if end.cause not in _HARMLESS_BESIDE_WORK:
        return None
    is_parked = root in job.entries and (end.cause == "sleeping" or root.has("event"))
    procs = [proc for proc in job.members if not proc.roles & {"helper", "launcher"}]
    # Another rank that cannot be read takes nothing from a stall that is known.
    others = (each for proc in procs for each in (*proc.threads, *tasks.own_tasks(proc.main)))
    for other in (each for each in others if each.working or each.proc.rank == root.proc.rank):
        may_work = other not in threads and _may_be_the_work(other, is_parked)
        if may_work and not history.is_bystander(job, other, is_parked or end.cause in ("prompt", "exit_blocked")):
            key = "end.bystander_advances" if other.motion == "advancing" else "end.bystander_may_work"
            return fact(key, stall=end.reason, other=other)
    return fact("end.threads_come_and_go", stall=end.reason) if _threads_come_and_go(root.proc) else None
