"""The premise `owed`: somebody needs the result, and no other thread is doing the job's work meanwhile."""

from hangdoctor.analysis import progress
from hangdoctor.analysis.certificate import activity, needed, stillness
from hangdoctor.analysis.certificate.terms import Claim, Objection
from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import Job, Node, RecordedGroup, TaskNode, ThreadNode
from hangdoctor.analysis.job.channels import far_ends, is_listener
from hangdoctor.analysis.parties import family, serving, standby
from hangdoctor.analysis.progress.loops import is_called_by_the_user
from hangdoctor.analysis.topology.entries import has_left

# No program makes these waits by design while its other threads do the work.
_NEVER_BY_DESIGN = ("lock", "gil", "file_lock", "pipe_write", "driver", "running", "spin", "stopped", "dead")
# A request's handler that waits in one of these may be a long poll.
_AWAITS_NEWS = ("queue", "future", "channel", "message", "sleep")


def _not_owed(key: str, thread: ThreadNode, **values: object) -> Objection:
    reason = fact(key, who=thread, **values)
    return Objection("owed", reason, fact("next.declare_progress"), thread, time_may_tell=False)


def _reads_piped_input(thread: ThreadNode) -> bool:
    """Return whether a thread may be a filter with nothing to read. Only its source tells that from a prompt."""
    on_stdin = any(file.fd == 0 and file.kind == "pipe" for file in thread.wait.files)
    return on_stdin and thread.proc.host.source(thread.wait.place) is None and bool(thread.proc.record.python)


def may_have_no_work(root: ThreadNode) -> bool:
    """Return whether a thread is a consumer whose sender may have nothing to send."""
    if root.has("listens") and any(map(is_listener, root.proc.record.files)):
        return True
    if root.proc.group or "request" in root.roles or progress.step_of(root.wait):
        return False
    if root.mechanism == "pipe_read" and any(far_ends(root.proc, file) for file in root.wait.files):
        return False
    return root.has("subscribes") or serving.has_answered(root) or _reads_piped_input(root)


def _needs_nothing(entry: ThreadNode) -> bool:
    """Return whether a thread has ended or awaits its next request. A worker whose parent is gone will get none."""
    if entry.mechanism == "dead":
        return all(thread.mechanism == "dead" for thread in entry.proc.threads)
    if entry.proc.roles & {"pool_worker", "loader_worker"}:
        return False
    if entry.mechanism == "idle" or serving.listens(entry):
        return True
    # A main thread that waits for a thread which has raised does not just keep a server alive.
    has_lost_a_thread = bool(family.logged_failure(entry.proc, family.OF_A_THREAD))
    has_lost_a_task = any(task.task.failure for task in entry.proc.tasks)
    if entry.proc.group or has_lost_a_thread or has_lost_a_task:
        return False
    return serving.is_parked(entry)


def _may_be_a_long_poll(job: Job, root: ThreadNode) -> bool:
    if root not in job.handlers or root.mechanism not in _AWAITS_NEWS:
        return False
    return not any(map(family.has_a_failure, family.with_descendants(root.proc)))


def _may_idle_in_its_loop(root: ThreadNode) -> bool:
    """Return whether a thread repeats an endless loop that does more than wait, like a daemon with nothing to do."""
    loop = progress.enclosing_loop(root) if progress.pauses(root) else None
    if loop is None or not loop.is_endless or root.proc.group:
        return False
    return not loop.only_waits and root.motion == "repeating"


def _may_serve(root: ThreadNode) -> bool:
    """Return whether a thread's process listens, and what would show a server was not read."""
    proc = root.proc
    if proc.group or not any(map(is_listener, proc.record.files)):
        return False
    asleep = [thread.last_read_wait for thread in proc.threads if thread.wait.sample.state == "S"]
    has_native = any(wait.sample.native is not None for wait in asleep)
    is_unread = any(wait.sample.call is None or not (wait.stack or has_native) for wait in asleep)
    return is_unread or (isinstance(root, TaskNode) and proc.host.source(root.wait.place) is None)


def _others_are_served(job: Job, first: ThreadNode) -> Fact | None:
    if first not in job.requests and not (first in job.entries and serving.is_parked(first)):
        return None
    working = (handler.progress.shown_by for handler in job.handlers if activity.does_work(handler))
    return next(working, None) or serving.answers(first.proc, counts_heartbeats=True)


def _may_be_scheduled(thread: ThreadNode) -> bool:
    """Return whether a thread waits for news or sleeps until its next turn, beside a main thread that has parked."""
    if needed.awaits_news(thread):
        return True
    if activity.is_a_frameworks(thread) or activity.only_keeps_alive(thread):
        return False
    if thread.wait.sample.state == "S" and thread.wait.sample.call is None and thread.wait.timed is not False:
        return True
    if thread.motion != "still" or not (progress.pauses(thread) and thread.may_time_out):
        return False
    loop = progress.enclosing_loop(thread)
    return loop is None or not loop.parties


def is_only_a_helper(thread: ThreadNode, first: ThreadNode) -> bool:
    """Return whether a thread is periodic, beside a first thread that waits in the middle of the job's work."""
    if not activity.is_periodic(thread):
        return False
    if first.proc.record.main_raised:
        return True
    if activity.does_work(thread):
        return False
    if first.proc.group or progress.step_of(first.wait):
        return True
    # On the line of the `for` itself, the first thread may be reading commands.
    loop = progress.enclosing_loop(first)
    is_in_the_body = loop is not None and loop.source.kind == "for" and loop.source.first not in loop.lines
    return is_in_the_body and activity.keeps_its_state(thread)


def _may_do_the_work(thread: ThreadNode, first: ThreadNode, stuck: set[Node], is_parked: bool) -> bool:
    if is_parked and not thread.is_between_tasks:
        return thread.may_be_working or _may_be_scheduled(thread)
    if not thread.may_be_working or thread in stuck or progress.only_logs(thread):
        return False
    return not is_only_a_helper(thread, first)


def _bystander_at_work(job: Job, claim: Claim, stuck: set[Node], is_parked: bool) -> Objection | None:
    """Return an objection if a thread outside the chain may be doing the job's work, or in another rank is seen to."""
    first, root, on_chain = claim.threads[0], claim.threads[-1], set(claim.threads)
    has_parked = is_parked or root.mechanism == "prompt" or "exiting" in root.proc.main.roles
    for proc in job.members:
        is_same_rank = proc.rank == root.proc.rank
        if proc.roles & {"helper", "launcher"} or (not is_same_rank and has_left(proc)):
            continue
        # A known stall holds even if another rank cannot be read.
        if is_same_rank and not proc.dead and (objection := stillness.unread_process(proc)):
            return objection
        for thread in (*proc.threads, *filter(progress.runs_user_code, proc.typical_tasks)):
            if thread in on_chain or not (is_same_rank or activity.does_work(thread)):
                continue
            if stillness.lacks_its_stack(thread) and not progress.has_not_run(thread):
                return stillness.unread(thread)
            may_work = _may_do_the_work(thread, first, stuck, is_parked)
            if may_work and not activity.was_a_bystander(job, thread, has_parked):
                return _not_owed("objection.bystander", thread, shown=thread.progress.shown_by)
    if activity.threads_come_and_go(root.proc):
        return Objection("owed", fact("objection.threads_come_and_go"))
    return None


def worker_beside(claim: Claim) -> ThreadNode | None:
    """Return a thread off the chain that may do the work or await its turn, if the user's code has parked the first."""
    first = claim.threads[0]
    may_park = first.mechanism in ("sleep", "queue") and standby.may_be_parked(first)
    has_parked = may_park and is_called_by_the_user(first.wait)
    others = (thread for thread in activity.activities(first.proc) if has_parked and thread not in claim.threads)
    return next((thread for thread in others if _may_do_the_work(thread, first, set(), is_parked=True)), None)


def _is_never_by_design(claim: Claim) -> bool:
    root, end = claim.threads[-1], claim.path[-1]
    if isinstance(end, RecordedGroup) or root.mechanism in _NEVER_BY_DESIGN:
        return True
    return root.has("cuda") or bool(family.failed_children(root.proc))


def _unread_family(job: Job, first: ThreadNode) -> Objection | None:
    """Return an objection if a parent that could not be read may do the work itself, or through another child."""
    parent = first.proc.parent
    if first.proc.group or parent is None or not parent.coverage.denied:
        return None
    if "launcher" in parent.roles:
        return None
    # Another of its threads may be a server with nothing to do.
    if len(parent.threads) > 1 or not progress.has_not_run(parent.main):
        return stillness.unread_process(parent)
    siblings = (entry.proc for entry in job.entries if entry.proc.parent is parent and entry is not first)
    return next(filter(None, map(stillness.unread_process, siblings)), None)


def _may_only_await_news(job: Job, claim: Claim, is_closed: bool) -> Objection | None:
    """Return an objection if the chain ends in a consumer, a long poll or a standby."""
    root = claim.threads[-1]
    if may_have_no_work(root) or _may_idle_in_its_loop(root):
        return _not_owed("objection.may_have_no_work", root)
    if needed.may_await_a_signal(job, claim):
        return _not_owed("objection.awaits_a_signal", root)
    if _may_be_a_long_poll(job, root):
        return _not_owed("objection.long_poll", root)
    # A stopped process's own wait is always closed, which does not show that anybody needs it.
    may_be_unneeded = not is_closed or root.mechanism == "stopped"
    if may_be_unneeded and needed.may_be_spare(job, claim, has_a_worker=worker_beside(claim) is not None):
        return _not_owed("objection.standby", root)
    return _not_owed("objection.may_have_no_work", root) if needed.may_have_no_news(job, claim) else None


def objection_to(job: Job, claim: Claim, stuck: set[Node], is_closed: bool) -> Objection | None:
    first, root = claim.threads[0], claim.threads[-1]
    if shown := _others_are_served(job, first):
        return _not_owed("objection.others_served", first, shown=shown)
    if root is first and root in job.entries and _needs_nothing(root):
        return _not_owed("objection.nothing_owed", root)
    if objection := _unread_family(job, first):
        return objection
    if objection := _may_only_await_news(job, claim, is_closed):
        return objection
    has_unread_gpu = root.proc.uses_cuda and not root.proc.host.gpus
    if root in job.entries and root.mechanism == "sleep" and has_unread_gpu:
        # The process may hold nothing but a CUDA context, and idle by design.
        return Objection("read", fact("objection.gpu_unread", who=root.proc), fact("next.read_gpu"))
    if is_closed or _is_never_by_design(claim):
        return None
    is_parked = root in job.entries and standby.may_be_parked(root)
    may_wait_by_design = is_parked or root.mechanism in ("queue", "future") or first in job.requests
    if may_wait_by_design and _may_serve(root):
        return _not_owed("objection.may_serve", root)
    return _bystander_at_work(job, claim, stuck, is_parked)
