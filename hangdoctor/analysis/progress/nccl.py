"""What NCCL's communicators show of a main thread: that it gets on, or that it waits for a communicator to form."""

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import ProcessNode, ThreadNode
from hangdoctor.analysis.job.communicators import have_advanced, is_forming
from hangdoctor.analysis.job.results import Progress
from hangdoctor.analysis.progress.loops import changes_place, own_frames
from hangdoctor.analysis.progress.motion import has_not_run

# NCCL's bootstrap spins on its sockets, or sleeps or joins while a thread of its own does (2.21 to 2.32).
_IN_NATIVE_CODE = ("running", "spin", "unseen", "futex", "sleep", "join")


def _may_launch(thread: ThreadNode) -> bool:
    return bool(own_frames(thread.wait)) and not has_not_run(thread)


def _with_launches(proc: ProcessNode, main: Progress) -> Progress:
    """Return the main thread as advancing, unless the launches may be another thread's, such as a heartbeat's."""
    waits_or_runs = proc.main.has("communicates") or not has_not_run(proc.main)
    others = (thread for thread in proc.python_threads if thread is not proc.main)
    # A loop that is seen to poll may well do so with a collective.
    if not waits_or_runs or main.motion == "ticking" or any(map(_may_launch, others)):
        return main
    return main._replace(motion="advancing", shown_by=fact("motion.nccl"), is_working=True, may_be_working=True)


def _stands_in_one_call(thread: ThreadNode) -> bool:
    return thread.mechanism in _IN_NATIVE_CODE and not thread.wait.sample.has_gil and not changes_place(thread)


def with_communicators(proc: ProcessNode, main: Progress) -> Progress:
    """Return the main thread's progress, with what the process's communicators add to it."""
    if main.motion == "advancing":
        return main
    if have_advanced(proc):
        return _with_launches(proc, main)
    if not (is_forming(proc) and _stands_in_one_call(proc.main)):
        return main
    label, why = "forming the NCCL communicator", fact("inferred.forms_communicator", who=proc.main)
    wait = proc.main.wait._replace(mechanism="rendezvous", label=label, traits=(), operation="", inferred=why)
    return Progress("still", disguised_wait=wait)
