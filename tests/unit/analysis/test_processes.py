"""What is gone from a process tree, who uses a pipe, what stopped a process, and what it crashed with."""

import signal

import pytest

from hangdoctor.analysis.pipeline import analyse
from hangdoctor.model import Exit, Frame, Gap, LockWait, OpenFile, Raised, Socket, SystemCall
from hangdoctor.report.verdict import verdict_of
from tests.unit.jobs import FUTEX, SLEEP, job, on, pipe, process, waiter
from tests.unit.process_jobs import (
    AWAITS_POOL,
    IDLE_WORKER,
    TERMINAL,
    communicates,
    keeps_its_own_writing_end,
    parent_of,
    sets_the_terminal,
    stopped_child,
    worker_has_the_writing_end,
)

READS, WRITES = pipe(1), pipe(1, writable=True)
PAUSES = waiter(call=on("pause"))
ZOMBIE = process(3, waiter(line=0, state="Z"), parent=1, exit=Exit(-9, 3))
SENDS = waiter("_send multiprocessing/connection.py", call=on("write", WRITES, writing=True))


def verdict(capture):
    return verdict_of(analyse(capture))


def said(found):
    return " | ".join([found.summary, *(item.text for item in (*found.evidence, *found.advice))])


def receives(file, line=1):
    return waiter("_recv multiprocessing/connection.py", call=on("read", file), line=line)


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGTSTP])
def test_the_stopping_signal_is_named(number):
    found = verdict(stopped_child(stop_signal=int(number)))
    assert found.summary == f"pid 2 (job) was stopped by {number.name}"
    assert "kill -CONT 2" in said(found)


@pytest.mark.parametrize(
    ("capture", "name", "is_inferred"),
    [
        (sets_the_terminal(stop_signal=22, background_group=2), "SIGTTOU", False),
        (sets_the_terminal(background_group=2), "SIGTTOU", True),
        (stopped_child(SystemCall("read", (TERMINAL,)), background_group=2), "SIGTTIN", True),
    ],
)
def test_continuing_is_not_advised_after_a_stop_by_the_terminal(capture, name, is_inferred):
    found = verdict(capture)
    assert f"stopped by {name}" in found.summary
    assert "`fg`" in said(found)
    assert "kill -CONT 2" not in said(found)
    assert any(item.kind == "inferred" for item in found.evidence) == is_inferred


@pytest.mark.parametrize(
    ("capture", "name"),
    [
        (sets_the_terminal(), "a signal"),
        (sets_the_terminal(stop_signal=19, background_group=2), "SIGSTOP"),
        (stopped_child(background_group=2), "a signal"),
        (stopped_child(stop_signal=22), "SIGTTOU"),
    ],
)
def test_a_stop_is_not_laid_on_the_terminal_without_cause(capture, name):
    assert verdict(capture).summary == f"pid 2 (job) was stopped by {name}"


def test_a_pool_with_no_workers_has_lost_them():
    found = verdict(job(process(1, AWAITS_POOL, sample=parent_of())))
    assert (found.state, found.cause) == ("hung", "child_died")


CONNECTION = OpenFile("socket", "socket:[2]", 4, socket=Socket("tcp", "connected", "10.0.0.1:5", "10.0.0.2:8786"))
IN_JOBLIB = waiter("_retrieve site-packages/joblib/parallel.py", call=SLEEP)


@pytest.mark.parametrize(
    "capture",
    [
        pytest.param(job(process(1, AWAITS_POOL)), id="children not listed"),
        pytest.param(job(process(1, AWAITS_POOL, sample=parent_of(2))), id="a child is not in the capture"),
        pytest.param(job(process(1, AWAITS_POOL, sample=parent_of() | {"has_other_children": True})), id="left out"),
        pytest.param(job(process(1, AWAITS_POOL, sample=parent_of()), live=False), id="pasted"),
        pytest.param(job(process(1, IN_JOBLIB, sample=parent_of(), files=(CONNECTION,))), id="workers may be remote"),
        pytest.param(
            job(
                process(1, AWAITS_POOL, sample=parent_of(2)),
                process(2, waiter(line=0), parent=1, sample=parent_of()),
                gaps=(Gap("failed", "Python stacks", "it was busy", pid=2),),
            ),
            id="a child was not read",
        ),
    ],
)
def test_workers_that_were_not_looked_for_are_not_gone(capture):
    assert verdict(capture).cause != "child_died"


def test_a_pool_that_is_used_after_a_fork_stayed_behind():
    capture = job(
        process(1, waiter(call=on("wait4", child=2)), sample=parent_of(2, 3)),
        process(2, AWAITS_POOL, parent=1, forked=True, sample=parent_of()),
        process(3, IDLE_WORKER, parent=1, forked=True, sample=parent_of()),
    )
    found = verdict(capture)
    assert (found.cause, found.culprit.pid) == ("lock_abandoned", 2)


def test_an_orphan_that_keeps_the_pipe_is_the_culprit():
    found = verdict(communicates(process(7, PAUSES, in_job=False, files=(WRITES,), command=("daemon",))))
    assert (found.state, found.culprit.pid) == ("hung", 7)
    assert "kill 7" in said(found)


@pytest.mark.parametrize(
    "capture",
    [
        pytest.param(communicates(), id="the pipe's writer was not found"),
        pytest.param(keeps_its_own_writing_end(children=(2,)), id="the child is not in the capture"),
        pytest.param(keeps_its_own_writing_end(call=on("wait4")), id="the kernel knows a child"),
    ],
)
def test_a_child_that_may_be_there_is_not_called_ended(capture):
    found = verdict(capture)
    assert (found.state, found.cause) == ("unknown", "unknown")


@pytest.mark.parametrize(("inner_pid", "has_ended"), [(5, False), (6, True)])
def test_a_child_in_a_container_is_known_by_its_inner_pid(inner_pid, has_ended):
    child = process(2, PAUSES, parent=1, inner_pid=inner_pid, sample=parent_of())
    awaits = waiter("_wait subprocess.py", call=on("poll", child=5))
    found = verdict(job(process(1, awaits, sample=parent_of(2)), child))
    assert ("has already ended" in found.summary) == has_ended


def test_a_worker_that_inherited_the_writing_end_keeps_the_pipe_open():
    found = verdict(worker_has_the_writing_end())
    assert found.culprit.pid == 2
    assert "inherited through a fork, and keeps open" in found.summary
    assert "kill" not in said(found)


@pytest.mark.parametrize(("holder", "is_named"), [(IDLE_WORKER, False), (PAUSES, True)])
def test_a_worker_that_inherited_the_reading_end_is_not_the_reader(holder, is_named):
    holder = process(2, holder, parent=1, forked=True, files=(READS,))
    found = verdict(job(process(1, SENDS, files=(READS, WRITES)), holder))
    assert found.cause == "pipe_full"
    assert ("its reader is pid 2" in repr(found.chain)) == is_named
    assert ("communicate()" in said(found)) == is_named


@pytest.mark.parametrize(("others", "cause"), [((ZOMBIE,), "child_died"), ((), "pipe_full")])
def test_a_full_pipe_is_laid_on_its_dead_reader(others, cause):
    assert verdict(job(process(1, SENDS, files=(READS, WRITES)), *others)).cause == cause


@pytest.mark.parametrize(("function", "is_the_reader"), [("drain", True), ("submit", False)])
def test_the_reader_may_wait_for_the_writers_lock(function, is_the_reader):
    writer = waiter("submit jobs.py", call=on("write", WRITES, writing=True))
    other = waiter(f"{function} jobs.py", call=FUTEX, lock=LockWait("lock", 5, holder=1))
    found = verdict(job(process(1, writer, other, files=(READS, WRITES))))
    assert found.cause == "pipe_full"
    assert ("whose reader waits for it" in found.summary) == is_the_reader


@pytest.mark.parametrize(("others", "cause", "pid"), [((ZOMBIE,), "child_died", 3), ((), "queue_starved", 1)])
def test_a_worker_that_waits_for_work_does_not_hide_a_dead_one(others, cause, pid):
    files = (READS, WRITES, pipe(2), pipe(2, writable=True))
    survivor = process(2, receives(pipe(2), line=2), parent=1, forked=True, files=files)
    found = verdict(job(process(1, receives(READS), files=files), survivor, *others))
    assert (found.cause, found.culprit.pid) == (cause, pid)


def test_workers_that_the_pool_ended_do_not_hide_the_one_that_died():
    ended = (Exit(-11, 2), Exit(-15, 3))
    assert verdict(job(process(1, AWAITS_POOL, ended_children=ended))).culprit.pid == 2


@pytest.mark.parametrize(("expected", "cause"), [((2,), "child_died"), ((), "queue_starved")])
def test_a_child_that_multiprocessing_still_lists_is_gone(expected, cause):
    parent = process(1, receives(READS), files=(READS, WRITES), expected_children=expected, sample=parent_of())
    assert verdict(job(parent)).cause == cause


TRACEBACK = (Frame("loads", "/usr/lib/python3.11/json/__init__.py", 346), Frame("<module>", "/job/train.py", 12))
SHUTS_DOWN = waiter("_shutdown threading.py", call=FUTEX)


def raised(stage, *threads, log=(), depth=0, **record):
    exception = Raised("ValueError", stage, TRACEBACK, None if stage == "uncaught" else depth)
    return verdict(job(process(1, *threads, raised=exception, **record), log=log))


def test_a_crash_leads_the_summary():
    found = raised("uncaught", SHUTS_DOWN, PAUSES, log=["Traceback (most recent call last):", "ValueError: no shard"])
    assert found.summary.startswith("the main code of pid 1 (job) crashed with ValueError at train.py:12, and")
    assert "has finished" not in found.summary
    assert said(found).count("ValueError: no shard") == 1


def test_an_exception_that_is_not_yet_printed_is_named():
    assert "failed with ValueError at train.py:12, and is still cleaning up" in raised("unwinding", PAUSES).summary


def test_an_exception_that_was_caught_is_no_crash():
    found = raised("caught", PAUSES)
    assert "ValueError" not in found.summary
    assert "is handling ValueError, which was raised at train.py:12" in said(found)


def test_a_forked_child_does_not_have_its_parents_exception():
    child = waiter("_launch multiprocessing/popen_fork.py", call=on("pause"))
    assert "ValueError" not in said(raised("unwinding", child, forked=True))


def test_a_job_that_advances_is_not_said_to_have_failed():
    found = raised("unwinding", waiter(state="R", counts=True))
    assert found.state == "progressing"
    assert "ValueError" not in said(found)


@pytest.mark.parametrize(("name", "has_crashed"), [("Process-1", True), ("Process-2", False)])
def test_a_childs_crash_is_known_by_its_name_in_the_log(name, has_crashed):
    log = ["Process Process-1:", "Traceback (most recent call last):", '  File "/job/train.py", line 7, in work']
    child = process(2, SHUTS_DOWN, PAUSES, parent=1, forked=True, worker_name=name)
    found = verdict(job(process(1, waiter(call=on("wait4"))), child, log=[*log, "KeyError: 'lr'"]))
    assert ("crashed with KeyError at train.py:7" in found.summary) == has_crashed
    assert ("fix the KeyError first" in said(found)) == has_crashed


@pytest.mark.parametrize("survives", [True, False])
def test_a_child_that_survives_sigterm_is_not_told_to_be_a_daemon(survives):
    parent = process(1, waiter("_exit_function multiprocessing/util.py", call=on("wait4")))
    found = verdict(job(parent, process(2, PAUSES, parent=1, sample={"survives_term": survives})))
    assert found.cause == "exit_blocked"
    assert ("ignores SIGTERM" in said(found)) == survives
    assert ("start it with daemon=True" in said(found)) != survives
