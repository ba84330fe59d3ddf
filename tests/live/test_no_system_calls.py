"""Each CPython, on a kernel that shows as little of a thread as gVisor does. The gVisor rig has only one."""

import pytest

import hangdoctor
from tests.support import needs
from tests.support.pythons import VERSIONS, find_python

pytestmark = needs.root

# Of the cycle's three locks, one is waited for deep inside other blocks, one is an RLock, and one a Condition's.
JOB = """
import contextlib, threading, time
plain, again, condition = threading.Lock(), threading.RLock(), threading.Condition(threading.Lock())
everyone = threading.Barrier(3, action=lambda: open("ready.0", "w").close())
def deep():
    with again, contextlib.suppress(OSError):
        for _ in range(2):
            with threading.Lock(), threading.Lock():
                pass
            try:
                raise ValueError
            except ValueError:
                for _ in range(2):
                    everyone.wait()
                    with threading.Lock(), plain:
                        pass
def on_the_rlock():
    with condition:
        everyone.wait()
        with again:
            pass
def sleeps_inside():
    with threading.Lock():
        with threading.Lock():
            pass
        time.sleep(600)
def timed():
    threading.Event().wait(600)
def untimed():
    threading.Event().wait()
for work in (sleeps_inside, timed, untimed, deep, on_the_rlock):
    threading.Thread(target=work, name=work.__name__, daemon=True).start()
with plain:
    everyone.wait()
    with condition:
        pass
"""
HIDE = """
for file in /proc/$0/syscall /proc/$0/task/*/syscall /proc/$0/task/*/schedstat /proc/$0/task/*/sched \\
    /proc/$0/task/*/wchan /proc/$0/task/*/stack; do
    [ ! -e $file ] || mount --bind /dev/null $file
done
exec "$@"
"""


@pytest.mark.parametrize("version", VERSIONS)
def test_waits_are_read_from_frames(lab, version):
    job = lab.program(JOB, find_python(version))
    lab.wait_until_still()
    verdict = lab.attach(job, "--full", before=["unshare", "-m", "sh", "-ec", HIDE, job.pid])
    assert (verdict["cause"], verdict["proven"]) == ("lock_cycle", True), verdict
    [snapshot] = hangdoctor.load(lab.folder / verdict["bundle"]).snapshots
    last = {thread.name: thread.samples[-1] for thread in snapshot.processes[0].threads}
    assert not any(each.call or each.runs for each in last.values())
    assert {name: (each.lock and each.lock.kind, each.timed) for name, each in last.items()} == {
        "MainThread": ("lock", False),
        "deep": ("lock", False),
        "on_the_rlock": ("rlock", False),
        "sleeps_inside": (None, None),
        "timed": (None, True),
        "untimed": (None, False),
    }
