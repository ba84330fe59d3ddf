"""A chain that ends in a guess goes on to a blocked member, and is hung only if the whole job stands still."""

import pytest
from msgspec.structs import replace

import hangdoctor
from hangdoctor.analysis.pipeline import analyse
from hangdoctor.model import Exit, FrameState, Gap, LockWait, Loop, OpenFile, Socket, SourceLine, SystemCall
from tests.support import recordings
from tests.unit import builder, changes, jobs
from tests.unit.jobs import FUTEX, on, process, waiter

LISTENER = OpenFile("socket", "socket:[1]", 3, socket=Socket("tcp", "listening", "0.0.0.0:80"))
FIFO = OpenFile("fifo", "/data/part-7", 5, readable=True)
FILE = OpenFile("file", "/data/shard", 5, filesystem="nfs")
POLL = SystemCall("epoll_wait", timed=True, expires_s=0.1)
# An unknown package's loop watches nothing that can be seen, so the chain ends there in a doubt.
COLLECT = "collect site-packages/foreman.py", "select selectors.py"
WAITS_UNSEEN = waiter(*COLLECT, call=POLL, wakes=True, frame_states=(FrameState(1, "collect"),))
ACCEPTS = waiter(call=on("accept4", LISTENER))
IDLE = waiter("worker multiprocessing/pool.py", "__enter__ multiprocessing/synchronize.py", call=FUTEX)
WORKS = waiter(line=9, state="R", counts=True)


def job(*processes, **more):
    """Return a job whose main line's source was read, as a certificate for a poll needs."""
    return jobs.job(*processes, **{"source": "foreman.collect()"} | more)


def connection(local="10.0.0.1:5000", peer="10.0.0.2:6379", **more):
    link = Socket("tcp", "connected", local, peer, **{"sent": 7, "received": 0, "silent_s": 90} | more)
    return OpenFile("socket", f"socket:[{local}]", 4, readable=True, writable=True, socket=link)


def stopped(pid, **record):
    return process(pid, waiter(line=2, state="T"), sample={"state": "T"}, **record)


def with_thread(blocked):
    """Return a worker whose main thread waits for work, beside this thread."""
    return process(2, IDLE, blocked, parent=1)


def gist(capture):
    verdict = hangdoctor.diagnose(capture)
    return verdict.state, verdict.cause, verdict.culprit.pid


ON_NFS = waiter(line=2, state="D", call=on("read", FILE))
MEMBERS = {
    "stopped": stopped(2, parent=1),
    "child_died": process(2, waiter(line=0, state="Z"), parent=1, exit=Exit(-9, 2)),
    "storage_stall": with_thread(ON_NFS),
    "lock_abandoned": with_thread(waiter(line=2, call=FUTEX, lock=LockWait("rlock", 5, holder_gone=True))),
}


@pytest.mark.parametrize("cause", MEMBERS)
def test_a_blocked_member_ends_a_chain_that_names_nobody(cause):
    verdict = hangdoctor.diagnose(job(process(1, WAITS_UNSEEN), MEMBERS[cause]))
    assert (verdict.state, verdict.cause, verdict.culprit.pid) == ("hung", cause, 2)
    assert (verdict.certificate, verdict.proven, verdict.confidence) == ("open", False, "medium")
    assert not verdict.chain[1].observed


@pytest.mark.parametrize("cause", MEMBERS)
def test_no_hang_while_anybody_works(cause):
    assert gist(job(process(1, WAITS_UNSEEN), MEMBERS[cause], process(3, WORKS, parent=1)))[0] == "progressing"


@pytest.mark.parametrize("cause", MEMBERS)
def test_the_certificate_is_open_and_waits_for_the_timeout(cause):
    analysis = analyse(replace(job(process(1, WAITS_UNSEEN), MEMBERS[cause]), timeout_s=60))
    assert (analysis.conclusion.state, analysis.conclusion.cause) == ("unknown", cause)
    assert [(objection.premise, objection.due_s) for objection in analysis.judgement.objections] == [("old enough", 56)]


def test_a_member_that_was_not_read_may_be_at_work():
    denied = Gap("denied", "stacks and memory", "there is no right to trace it", pid=3)
    unread = process(3, waiter(line=0), parent=1)
    assert gist(job(process(1, WAITS_UNSEEN), MEMBERS["stopped"], unread, gaps=(denied,))) == ("unknown", "stopped", 2)


def test_a_packages_loop_that_was_not_read_may_be_at_work():
    unread = waiter(*COLLECT, call=POLL, wakes=True)
    assert gist(job(process(1, unread), MEMBERS["stopped"])) == ("unknown", "stopped", 2)


def test_a_program_that_began_at_the_end_of_the_window_is_watched_on():
    capture = job(process(1, waiter(call=on("wait4"))), process(2, WORKS, parent=1, rank=(0, 2)))

    def only_just_begun(record):
        threads = tuple(replace(thread, samples=thread.samples[-1:]) for thread in record.threads)
        return replace(record, samples=record.samples[-1:], threads=threads) if record.pid == 2 else record

    (objection,) = analyse(changes.each_process(capture, only_just_begun)).judgement.objections
    assert (objection.reason.key, objection.time_may_tell) == ("objection.new", True)


def test_another_members_pause_is_awaited():
    sleeper = process(3, waiter(line=3, call=SystemCall("clock_nanosleep", timed=True, expires_s=600)), parent=1)
    assert gist(job(process(1, WAITS_UNSEEN), MEMBERS["stopped"], sleeper)) == ("unknown", "stopped", 2)


def test_a_child_that_was_asked_to_end_explains_nothing():
    ended = process(2, waiter(line=0, state="Z"), parent=1, exit=Exit(-15, 2))
    assert gist(job(process(1, waiter(call=on("recvfrom", connection()))), ended)) == ("hung", "socket_wait", 1)
    assert gist(job(process(1, WAITS_UNSEEN), ended))[0] == "unknown"


@pytest.mark.parametrize("call", [on("recvfrom", connection()), on("openat", FIFO), FUTEX])
def test_a_side_thread_may_wait_by_design_where_its_source_is_not_known(call):
    lock = LockWait("lock", 5) if call is FUTEX else None
    side = waiter(line=2, call=call, lock=lock, **({"wchan": "wait_for_partner"} if call.name == "openat" else {}))
    assert gist(job(process(1, WAITS_UNSEEN), with_thread(side)))[0] == "unknown"


def test_a_stopped_member_comes_before_a_blocked_one():
    assert gist(job(process(1, WAITS_UNSEEN), with_thread(ON_NFS), stopped(3, parent=1))) == ("hung", "stopped", 3)


def test_an_observed_end_is_kept():
    on_a_socket = process(1, waiter(call=on("recvfrom", connection())))
    assert gist(job(on_a_socket, MEMBERS["stopped"])) == ("hung", "socket_wait", 1)


def test_a_server_whose_broker_is_stopped_is_not_idle():
    ours, theirs = connection(), connection("10.0.0.2:6379", "10.0.0.1:5000")
    server = process(1, ACCEPTS, files=(LISTENER, ours))
    running = process(9, waiter(line=0, call=on("epoll_wait")), in_job=False, files=(theirs,))
    assert gist(job(server, running)) == ("idle", None, None)
    halted = job(server, stopped(9, in_job=False, files=(theirs,)))
    assert gist(halted) == ("hung", "stopped", 9)
    assert gist(replace(halted, timeout_s=60)) == ("unknown", "stopped", 9)


def test_a_server_whose_client_is_stopped_is_idle():
    ours, theirs = connection("10.0.0.1:80", "10.0.0.2:5"), connection("10.0.0.2:5", "10.0.0.1:80")
    server = process(1, ACCEPTS, files=(LISTENER, ours))
    assert gist(job(server, stopped(9, in_job=False, files=(theirs,)))) == ("idle", None, None)


@pytest.mark.parametrize(("files", "expected"), [((LISTENER,), ("hung", "socket_wait", 2)), ((), ("idle", None, None))])
def test_a_servers_child_on_a_socket_matters_if_it_should_be_accepting(files, expected):
    child = process(2, waiter(line=2, call=on("recvfrom", connection())), parent=1, files=files)
    line = SourceLine("/job/train.py", 2, "reply = link.recv(64)", Loop("endless", 1, 2), takes_input=False)
    assert gist(job(process(1, ACCEPTS, files=(LISTENER,)), child, sources=(line,))) == expected


def test_a_request_that_is_answered_before_its_timeout_is_no_retry():
    retries = recordings.load("both_ends.library_retries_a_silent_server")

    def with_a_long_timeout(sample):
        return replace(sample, call=replace(sample.call, expires_s=30)) if sample.call and sample.call.timed else sample

    assert gist(replace(retries, timeout_s=0))[:2] == ("hung", "socket_wait")
    assert gist(replace(changes.each_sample(retries, with_a_long_timeout), timeout_s=0))[0] != "hung"


@pytest.mark.parametrize(
    ("statement", "name", "expected"),
    [
        ("cell = rng.integers(4)", "cell", ("unknown", "busy_loop")),
        ("cell = random.choice(cells)", "cell", ("unknown", "busy_loop")),
        ("cell = improve(cell)", "cell", ("progressing", None)),
        ("cell = rng.integers(4); visit(cell)", "cell", ("progressing", None)),
        ("cell = rng.integers(4)", "self.blocked", ("progressing", None)),
    ],
)
def test_a_value_that_is_only_drawn_again_is_no_progress(statement, name, expected):
    source = f"while True:\n    {statement}\n    if is_free(cell):\n        break"
    spinner = builder.thread([2, 3], {name: builder.RISING}, doing="running", unread="a Generator object")
    assert gist(builder.capture(source, spinner))[:2] == expected


def test_a_poll_whose_source_was_not_read_may_be_a_daemons_loop():
    assert gist(job(process(1, WAITS_UNSEEN), MEMBERS["stopped"], source=None)) == ("unknown", "stopped", 2)
