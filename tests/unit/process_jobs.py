"""Captures of processes that have crashed, are gone or are stopped. Each has a twin that differs in one fact."""

from hangdoctor.model import OpenFile, SystemCall
from tests.unit.jobs import FUTEX, SLEEP, job, on, pipe, process, waiter

TERMINAL = OpenFile("terminal", "/dev/pts/3", 0, readable=True, writable=True)
AWAITS_POOL = waiter("get multiprocessing/pool.py", "wait threading.py", call=FUTEX)
IDLE_WORKER = waiter("worker multiprocessing/pool.py", "_recv multiprocessing/connection.py", call=on("read", pipe(2)))


def parent_of(*pids):
    """The `sample` of a process whose children were listed."""
    return {"children": pids}


def stopped_child(call=SLEEP, **sample):
    child = process(2, waiter(call=call, state="T"), parent=1, sample={"state": "T"} | sample)
    return job(process(1, waiter(call=on("wait4"))), child)


def sets_the_terminal(**sample):
    return stopped_child(SystemCall("ioctl", (TERMINAL,)), **sample)


def communicates(*others, children=(), files=(), call=None):
    """Process 1 is in communicate(), and polls pipe 1."""
    reader = waiter("_communicate subprocess.py", "select selectors.py", call=call or on("poll", pipe(1), pipe(1)))
    return job(process(1, reader, files=(pipe(1), *files), sample={"children": children}), *others)


def worker_has_the_writing_end():
    reader = process(1, waiter(call=on("read", pipe(1))), files=(pipe(1),))
    return job(reader, process(2, IDLE_WORKER, parent=1, forked=True, files=(pipe(1, writable=True),)))


def keeps_its_own_writing_end(**more):
    return communicates(files=(pipe(1, writable=True),), **more)
