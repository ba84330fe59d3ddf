"""Which variables a verdict calls for. A job with no mismatch and no poll for a file is asked for none."""

from hangdoctor.analysis.chain import Chain
from hangdoctor.analysis.job import Job, TaskNode, ThreadNode
from hangdoctor.analysis.progress.loops import own_frames
from hangdoctor.analysis.variables.partings import have_parted, ranks_of
from hangdoctor.analysis.variables.polling import polls_for_a_path
from hangdoctor.analysis.verdict import Conclusion
from hangdoctor.model.variables import Inquiry, WantedThread

# A request is one word of a command line.
_MOST_PIDS = 2048
_VARIABLES_OF_ALL_HOSTS, _LEAST_VARIABLES = 100_000, 50


def poller(chain: Chain, conclusion: Conclusion) -> ThreadNode | None:
    """Return the chain's last thread, if it polls for a path that the chain does not name yet."""
    last = chain.root
    if conclusion.cause is None or chain.end.thing or not isinstance(last, ThreadNode):
        return None
    return last if polls_for_a_path(last) else None


def culprit_thread(job: Job, chain: Chain, conclusion: Conclusion) -> ThreadNode | None:
    """Return the culprit's thread or task; or, if that runs none of the job's code, the nearest that waits for it."""
    culprit = conclusion.culprit
    blamed = [chain.end.blame] if isinstance(chain.end.blame, ThreadNode) else []
    threads = [*blamed, *reversed(chain.threads), *(thread for proc in job.members for thread in proc.threads)]
    who = culprit.host, culprit.pid, culprit.tid
    own = [one for one in threads if (one.proc.host.snapshot.host, one.proc.record.pid, one.record.tid) == who]
    waiting = [thread for thread in reversed(chain.threads) if thread.proc.rank == culprit.rank] if own else []
    readable = (thread for thread in (*own[:1], *waiting) if thread.proc.record.in_job and not thread.proc.dead)
    return next((thread for thread in readable if own_frames(thread.wait)), None)


def _wanted(thread: ThreadNode | None) -> WantedThread | None:
    if thread is None or not thread.proc.record.pid:
        return None
    task = thread.task.address if isinstance(thread, TaskNode) else None
    ident = (thread.loop if isinstance(thread, TaskNode) else thread).record.ident
    return WantedThread(thread.proc.record.pid, ident or 0, len(thread.wait.stack), task)


def inquiry_for(job: Job, chain: Chain, conclusion: Conclusion, with_locals: bool) -> Inquiry | None:
    ranks = ranks_of(job, conclusion.culprit) if have_parted(conclusion) else {}
    pids = {proc.record.pid for proc in ranks if proc.record.pid and not proc.dead}
    inquiry = Inquiry(
        tuple(sorted(pids)) if len(pids) <= _MOST_PIDS else None,
        max(_LEAST_VARIABLES, _VARIABLES_OF_ALL_HOSTS // len(job.hosts)) if pids else 0,
        _wanted(culprit_thread(job, chain, conclusion)) if with_locals else None,
        _wanted(poller(chain, conclusion)),
    )
    return None if inquiry == Inquiry() else inquiry
