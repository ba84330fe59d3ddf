"""A job that may only await work is hung by an inferred link only if the member is seen to be needed."""

import pytest
from msgspec.structs import replace

from hangdoctor.model import Loop, OpenFile, Socket, SourceLine, SystemCall
from tests.unit.analysis.test_both_ends import ACCEPTS, FIFO, LISTENER, WAITS_UNSEEN, connection, gist, job, stopped
from tests.unit.jobs import FUTEX, on, pipe, process, waiter

INOTIFY = OpenFile("other", "anon_inode:inotify", 6)
STARTED = "run multiprocessing/process.py"
ON_A_FIFO = waiter(line=2, call=on("openat", FIFO), wchan="wait_for_partner")
ENDLESS = SourceLine("/job/train.py", 1, "item = items.get()", Loop("endless", 1, 1))
UNTIL_NONE = SourceLine("/job/train.py", 1, "for item in iter(items.get, None):", Loop("for", 1, 2))
ONCE = SourceLine("/job/train.py", 1, "item = items.get()")
TAKES_AN_ITEM = waiter("get queue.py", "wait threading.py", call=FUTEX)


def server(*files):
    return process(1, ACCEPTS, files=(LISTENER, *files))


def test_an_idle_server_may_keep_a_stopped_spare():
    assert gist(job(server(), stopped(2, parent=1))) == ("unknown", "stopped", 2)


def test_a_stopped_process_is_needed_for_a_port_unless_its_parent_serves_that():
    other_port = OpenFile("socket", "socket:[2]", 4, socket=Socket("tcp", "listening", "0.0.0.0:81"))
    assert gist(job(server(), stopped(2, parent=1, files=(other_port,)))) == ("hung", "stopped", 2)
    assert gist(job(server(), stopped(2, parent=1, files=(LISTENER,)))) == ("unknown", "stopped", 2)


def test_a_stopped_process_is_needed_by_the_client_that_it_has_not_answered():
    client = connection("10.0.0.1:80", "10.0.0.2:5", sent=0, received=7, unanswered=True)
    assert gist(job(server(), stopped(2, parent=1, files=(LISTENER, client)))) == ("hung", "stopped", 2)


@pytest.mark.parametrize(("unread", "state"), [(0, "unknown"), (7, "hung")])
def test_an_idle_server_needs_a_connected_process_only_if_it_has_sent_it_something(unread, state):
    ours = replace(connection(), path="socket:[8]")
    theirs = connection("10.0.0.2:6379", "10.0.0.1:5000", unread=unread, peer_inode=8)
    assert gist(job(server(ours), stopped(2, parent=1, files=(theirs,)))) == (state, "stopped", 2)


@pytest.mark.parametrize(
    ("member", "cause"), [(stopped(2, parent=1), "stopped"), (process(2, ON_A_FIFO, parent=1), "storage_stall")]
)
def test_a_wait_for_a_file_to_change_needs_no_member(member, cause):
    def watches(*files):
        call = on("pselect6", *files)
        return process(1, waiter("watch site-packages/foreman.py", "select selectors.py", call=call))

    assert gist(job(watches(INOTIFY), member)) == ("unknown", cause, 2)
    assert gist(job(process(1, WAITS_UNSEEN), member)) == ("hung", cause, 2)


@pytest.mark.parametrize(("files", "state"), [((LISTENER,), "unknown"), ((), "hung")])
def test_a_wait_that_an_idle_server_could_end_needs_no_stopped_member(files, state):
    reads = waiter("wait multiprocessing/connection.py", "select selectors.py", call=on("poll", pipe(1)))
    sends = pipe(1, writable=True)
    sibling = process(3, ACCEPTS if files else TAKES_AN_ITEM, parent=1, files=(sends, *files))
    capture = job(process(1, reads, files=(pipe(1),)), stopped(2, parent=1, files=(sends,)), sibling)
    assert gist(capture) == (state, "stopped", 2)


@pytest.mark.parametrize(("line", "state"), [(ENDLESS, "unknown"), (UNTIL_NONE, "unknown"), (ONCE, "hung")])
def test_a_consumer_beside_a_listener_may_have_no_work(line, state):
    consumer = process(1, TAKES_AN_ITEM, ACCEPTS, files=(LISTENER,))
    opens = SourceLine("/job/train.py", 2, "rows = open(path)", Loop("while", 2, 2), takes_input=False)
    assert gist(job(consumer, process(2, ON_A_FIFO, parent=1), sources=(line, opens))) == (state, "storage_stall", 2)


@pytest.mark.parametrize(("frames", "state"), [((STARTED,), "unknown"), ((), "hung")])
def test_a_process_that_was_started_for_one_wait_may_be_a_sidecar(frames, state):
    child = process(2, waiter(*frames, line=2, call=on("recvfrom", connection())), parent=1)
    line = SourceLine("/job/train.py", 2, "notice = link.recv(64)")
    assert gist(job(server(), child, sources=(line,))) == (state, "socket_wait", 2)


@pytest.mark.parametrize(("pause_s", "state"), [(300, "unknown"), (10**6, "hung")])
def test_the_pause_of_a_producer_outside_the_job_is_awaited(pause_s, state):
    stdin = replace(pipe(1), fd=0)
    consumer = process(1, waiter(call=on("read", stdin)), files=(stdin,))
    sleeps = waiter(line=2, call=SystemCall("clock_nanosleep", timed=True, expires_s=pause_s))
    producer = process(9, sleeps, in_job=False, command=("python", "feed.py"), files=(pipe(1, writable=True),))
    assert gist(job(consumer, producer, source="for line in sys.stdin:")) == (state, "sleeping", 9)
