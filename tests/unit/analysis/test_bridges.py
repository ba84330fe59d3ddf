"""Waits through an event loop on another thread, a finalizer, and a native library."""

import pytest
from msgspec.structs import replace

import hangdoctor
from hangdoctor.analysis.job import TaskNode
from hangdoctor.knowledge.native_libraries import waiting_library
from hangdoctor.model import Frame, Handover, LockWait, Value
from tests.support import recordings
from tests.unit.jobs import FUTEX, SLEEP, job, on, process, waiter

SYNC = "sync site-packages/fsspec/asyn.py", "wait threading.py", "wait threading.py"
DASK = "sync site-packages/distributed/utils.py", "wait threading.py", "wait threading.py"
BLOCKED = waiter("run_forever asyncio/base_events.py", line=5, call=FUTEX, lock=LockWait("rlock", 7, holder_gone=True))
WORKS = waiter("run_forever asyncio/base_events.py", line=5, state="R", counts=True)


@pytest.mark.parametrize(
    ("libraries", "expected"),
    [
        (["libc.so.6", "libscipy_openblas64_-8fb3d286.so", "_flapack.so"], "libscipy_openblas64_"),
        (["libpthread-2.28.so", "libstdc++.so.6.0.30", "libgomp-a34b3233.so.1"], "libgomp"),
        (["libc-2.28.so", "_core.cpython-311-x86_64-linux-gnu.so"], "_core"),
        (["libc.so.6", "libcudnn.so.9"], "libcudnn"),
        (["libc.so.6", "libffi.so.8", "_ctypes.cpython-311-x86_64-linux-gnu.so"], None),
        (["libc.so.6", "libpython3.11.so.1.0", "libtorch_python.so"], None),
        (["libc.so.6"], None),
    ],
)
def test_the_library_is_the_first_beyond_the_runtimes(libraries, expected):
    assert waiting_library(tuple(Frame("?", library=library) for library in libraries)) == expected


@pytest.mark.parametrize(
    ("lock", "cause"),
    [(LockWait("mutex", 7, 1), "lock_cycle"), (LockWait("rwlock", 7, holder_gone=True), "lock_abandoned")],
)
def test_a_native_lock_is_called_by_its_library(lock, cause):
    thread = waiter(call=FUTEX, lock=lock, native=["pthread_mutex_lock libc.so.6", "H5open libhdf5-1a2b3c4d.so.310"])
    verdict = hangdoctor.diagnose(job(process(1, thread)))
    assert (verdict.state, verdict.cause) == ("hung", cause)
    assert "a lock in libhdf5" in str(verdict.chain)


@pytest.mark.parametrize("forked", [False, True])
def test_a_lock_that_records_no_owner_is_called_by_its_library_too(forked):
    thread = waiter(call=FUTEX, native=["syscall libc.so.6", "? _polars.abi3.so"])
    assert "the wait is inside _polars" in str(hangdoctor.diagnose(job(process(1, thread, forked=forked))).evidence)


def test_a_generators_lock_is_no_deadlock_while_another_thread_may_finish_it():
    thread = waiter(call=FUTEX, lock=LockWait("lock", 7, 1, in_generator=True))
    assert hangdoctor.diagnose(job(process(1, thread))).state == "hung"
    assert hangdoctor.diagnose(job(process(1, thread, WORKS))).state != "hung"


@pytest.mark.parametrize(("owner", "has_left"), [(WORKS, True), (waiter(line=5, call=SLEEP), False)])
def test_an_rlock_is_not_abandoned_while_its_owner_works_or_may_release_it(owner, has_left):
    thread = waiter(call=FUTEX, lock=LockWait("rlock", 7, 101, holder_has_left=has_left))
    assert hangdoctor.diagnose(job(process(1, thread, owner))).cause != "lock_abandoned"


@pytest.mark.parametrize("frames", [SYNC, DASK])
def test_a_blocked_loop_is_blamed_for_the_work_that_it_was_given(frames):
    verdict = hangdoctor.diagnose(job(process(1, waiter(*frames, call=FUTEX, handover=Handover(101)), BLOCKED)))
    assert (verdict.state, verdict.cause, verdict.culprit.tid) == ("hung", "lock_abandoned", 101)


def test_a_loop_at_work_is_the_waiters_progress():
    verdict = hangdoctor.diagnose(job(process(1, waiter(*SYNC, call=FUTEX, handover=Handover(101)), WORKS)))
    assert verdict.state == "progressing"


def test_a_loop_that_was_only_given_its_work_is_not_a_link():
    between_tasks = waiter("run_forever asyncio/base_events.py", call=on("epoll_wait", timed=True), wakes=True)
    verdict = hangdoctor.diagnose(job(process(1, waiter(*SYNC, call=FUTEX, handover=Handover(101)), between_tasks)))
    assert verdict.state != "hung"


@pytest.mark.parametrize("name", ["on_bridges.fsspec_body_stalls", "on_bridges.portal_waits_on_a_socket"])
def test_the_link_to_the_coroutine_is_observed(name):
    chain = recordings.analysis_of(name).chain
    assert isinstance(chain.root, TaskNode)
    assert all(edge.is_observed for edge in chain.edges)


def _in_a_finalizer(interrupted):
    """Return the verdict for a finalizer that asks for the lock of the object at address 8."""
    selves = Value(1, "self", "Pool", interrupted), Value(3, "self", "Pool", 8)
    frames = (
        "borrow site-packages/pools/pool.py",
        "__del__ site-packages/pools/link.py",
        "give site-packages/pools/pool.py",
    )
    thread = waiter(*frames, call=FUTEX, lock=LockWait("lock", 7))
    capture = job(process(1, thread))
    (host,) = capture.snapshots
    (record,) = host.processes
    samples = tuple(replace(sample, values=selves) for sample in record.threads[0].samples)
    record = replace(record, threads=(replace(record.threads[0], samples=samples),))
    return hangdoctor.diagnose(replace(capture, snapshots=(replace(host, processes=(record,)),)))


def test_a_finalizer_that_interrupts_its_own_object_is_taken_to_hold_its_lock():
    assert (_in_a_finalizer(8).cause, _in_a_finalizer(8).proven) == ("lock_cycle", False)
    assert _in_a_finalizer(9).cause == "lock_abandoned"
