"""What a server with no open request shows of its recent past: quick requests, or a worker that it has lost."""

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import Job, ProcessNode, ThreadNode
from hangdoctor.analysis.parties import blocked, family, serving
from hangdoctor.knowledge.frames import attributes_to_store
from hangdoctor.model import Exit

# Health probes come about once a second. A window may hold one more of them than it has whole seconds.
_PROBES_PER_S = 1
# How long a pool's new worker takes to reach its wait for a task.
_WORKER_START_S = 2


def _request_counts(thread: ThreadNode) -> list[int | float]:
    """Return the server's own count of requests in each sample, if this thread or task keeps it."""
    counts = []
    for wait in thread.waits:
        for position, frame in enumerate(wait.stack):
            rows = (row for row in attributes_to_store(frame.file or "", frame.name) if row.counts_requests)
            values = (wait.value(position, f"self.{row.attribute}") for row in rows)
            counts += [value.number for value in values if value and value.number is not None]
    return counts


def quick_answers(job: Job, entry: ThreadNode) -> Fact | None:
    """Return evidence of more answers than health probes explain. They say nothing of an open request or a stall."""
    servers = family.with_descendants(entry.proc) if serving.is_parked(entry) else []
    histories = (_request_counts(thread) for server in servers for thread in (*server.threads, *server.typical_tasks))
    answered = sum(counts[-1] - counts[0] for counts in histories if counts)
    if answered <= 1 + _PROBES_PER_S * (entry.proc.watched_s or 0):
        return None
    return None if job.requests or blocked.blocked_members(job) else fact("motion.counted_requests", count=answered)


def lost_worker(proc: ProcessNode) -> Exit | None:
    """Return how a worker was killed, if no worker has had a task since another took its place.

    The pool soon forgets the worker, but the one that it forked next still has the old handle (billiard 4).
    """
    workers = family.live_children(proc)
    idle_s = min((worker.main.wait.sample.asleep_s or 0 for worker in workers), default=0)
    newest = (worker for worker in workers if (worker.record.age_s or float("inf")) < idle_s + _WORKER_START_S)
    endings = (ending for worker in newest if worker.record.forked for ending in worker.record.ended_children)
    return next((ending for ending in endings if blocked.is_a_kill(ending.status)), None)
