"""Captures of servers that have no open request."""

from msgspec.structs import replace

from hangdoctor.model import Exit, OpenFile, Socket, Value
from tests.unit import changes
from tests.unit.jobs import job, on, pipe, process, waiter

LISTENER = OpenFile("socket", "socket:[1]", 3, socket=Socket("tcp", "listening", "0.0.0.0:80"))


def answering(requests_per_s):
    """Return a gunicorn worker that is never caught in a request, although its count of them may rise."""
    accepts = waiter("run site-packages/gunicorn/workers/sync.py", call=on("accept4", LISTENER))

    def counted(sample):
        return replace(sample, values=(Value(1, "self.nr", number=40 + requests_per_s * sample.index),))

    return changes.each_sample(job(process(1, accepts, files=(LISTENER,))), counted)


def with_a_new_worker(status, idle_s):
    """Return a Celery worker whose child ended a minute ago. The child's successor has had no task for `idle_s`."""
    loop = waiter("asynloop site-packages/celery/worker/loops.py", "poll selectors.py", call=on("epoll_wait"))
    receives = waiter("receive site-packages/billiard/pool.py", call=on("read", pipe(1)), asleep_s=idle_s)
    successor = process(3, receives, parent=1, forked=True, age_s=60, ended_children=(Exit(status, 2),))
    return job(process(1, loop), successor)


ENDINGS = {"idle_since_a_kill": (with_a_new_worker(-9, 59.9), "unknown", "child_died")}
