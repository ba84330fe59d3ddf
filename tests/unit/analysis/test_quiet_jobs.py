"""A job that is quiet because nothing has come is not hung, and its twin that has work in hand is."""

import textwrap

import pytest
from msgspec.structs import replace

from hangdoctor.model import Gap, SystemCall, Value
from hangdoctor.observe.files.sources import describe_lines
from tests.support import recordings
from tests.unit import changes
from tests.unit.analysis.test_both_ends import ACCEPTS, LISTENER, connection, gist, stopped
from tests.unit.jobs import FUTEX, job, on, process, waiter
from tests.unit.server_jobs import answering, with_a_new_worker

RECEIVES = on("recvfrom", connection())
CONSUMERS = {
    "asks for the next": "while True:\n link.send(b'next')\n job = link.recv(9)  # here\n run(job)",
    "acknowledges": "while not stop.is_set():\n job = link.recv(9)  # here\n link.send(run(job))",
    "logs first": "while True:\n print(count)\n job = link.recv(9)  # here\n count += run(job)",
    "lines": "for line in link.makefile():  # here\n run(line)",
    "until closed": "while job := link.recv(9):  # here\n run(job)",
    "lines, on one line": "for line in link.makefile(): run(line)  # here",
    "until closed, on one line": "while job := link.recv(9): run(job)  # here",
    "buffers": "while True:\n while b'.' not in data:\n  data += link.recv(9)  # here\n data = run(data)",
}
CLIENTS = {
    "one reply": "link.send(b'?')\nlink.recv(9)  # here",
    "a list of items": "for item in items:\n link.send(b'next')\n link.recv(9)  # here",
    "so many, on one line": "for _ in range(9): run(link.recv(9))  # here",
    "sends its work": "while True:\n seen = observe()\n link.send(seen)\n act(link.recv(9))  # here",
    "half a message": "while True:\n size = link.recv(1)\n run(link.recv(size[0]))  # here",
    "so many results": "while len(results) < 9:\n results.append(parse(link.recv(9)))  # here",
    "a download": "while block := link.recv(9):  # here\n out.write(block)",
    "a stream for each item": "for item in items:\n for line in ask(item):  # here\n  run(line)",
}


def at_its_line(source, *frames, call=RECEIVES, beside=(), **record):
    """Return a job whose last thread waits on the line that is marked."""
    source = textwrap.dedent(source)
    line = next(number for number, text in enumerate(source.split("\n"), 1) if text.endswith("# here"))
    lines = describe_lines("/job/train.py", source + "\nwait()", {line, source.count("\n") + 2})
    return job(process(1, *beside, waiter(*frames, line=line, call=call), **record), sources=tuple(lines))


@pytest.mark.parametrize("name", CONSUMERS)
def test_a_loop_that_reads_whatever_comes_may_have_no_work(name):
    assert gist(at_its_line(CONSUMERS[name])) == ("unknown", "socket_wait", 1)


@pytest.mark.parametrize("name", CLIENTS)
def test_a_loop_with_work_in_hand_needs_its_reply(name):
    assert gist(at_its_line(CLIENTS[name])) == ("hung", "socket_wait", 1)


@pytest.mark.parametrize(
    "call", [on("recvfrom", connection(unsent=4)), on("sendto", connection(), writing=True)], ids=["unsent", "writes"]
)
def test_a_consumer_whose_own_bytes_do_not_arrive_is_hung(call):
    assert gist(at_its_line(CONSUMERS["acknowledges"], call=call)) == ("hung", "socket_wait", 1)


@pytest.mark.parametrize(("before", "state"), [("while True:", "unknown"), ("for item in items:", "hung")])
def test_a_selector_on_a_connection_is_read_as_the_connection_is(before, state):
    source = f"{before}\n for key, _ in selector.select():  # here\n  run(key)"
    capture = at_its_line(source, "select selectors.py", call=on("epoll_wait", connection()))
    assert gist(capture) == (state, "socket_wait", 1)


def test_a_consumer_whose_server_has_not_accepted_it_is_hung():
    call = on("recvfrom", connection(peer_inode=0))
    assert gist(at_its_line(CONSUMERS["lines"], call=call)) == ("hung", "socket_wait", 1)


@pytest.mark.parametrize(("sender", "state"), [(ACCEPTS, "unknown"), (waiter(line=3, call=FUTEX), "hung")])
def test_a_consumer_that_the_job_itself_feeds_is_hung_unless_the_sender_is_a_server(sender, state):
    ours = connection(peer_inode=8)
    theirs = replace(connection("10.0.0.2:6379", "10.0.0.1:5000"), path="socket:[8]")
    reader = process(1, waiter(call=on("recvfrom", ours)), files=(ours,))
    lines = describe_lines("/job/train.py", CONSUMERS["lines"] + "\nwait()", {1, 3})
    capture = job(reader, process(2, sender, parent=1, files=(theirs, LISTENER)), sources=tuple(lines))
    assert gist(capture)[0] == state


def test_a_consumer_in_a_training_step_is_hung():
    def in_a_step(sample):
        return replace(sample, values=(Value(0, "step", "int", number=7),))

    assert gist(changes.each_sample(at_its_line(CONSUMERS["lines"]), in_a_step)) == ("hung", "socket_wait", 1)


@pytest.mark.parametrize(
    ("frame", "state"),
    [
        ("iter_lines site-packages/requests/models.py", "unknown"),
        ("recv site-packages/websocket/_core.py", "unknown"),
        ("__next__ site-packages/docker/types/daemon.py", "unknown"),
        ("iter_content site-packages/requests/models.py", "hung"),
        ("getresponse http/client.py", "hung"),
    ],
)
def test_through_a_library_only_a_stream_of_messages_may_be_quiet(frame, state):
    assert gist(at_its_line(CONSUMERS["lines"], frame, "readinto socket.py")) == (state, "socket_wait", 1)


@pytest.mark.parametrize(
    "main", [("join threading.py", "_wait_for_tstate_lock threading.py"), ("wait threading.py", "wait threading.py")]
)
def test_a_main_thread_that_only_keeps_a_consumer_alive_needs_nothing(main):
    parked = waiter(*main, line=3, call=FUTEX)
    assert gist(at_its_line(CONSUMERS["lines"], beside=[parked]))[0] == "unknown"


@pytest.mark.parametrize(("threads", "state"), [((ACCEPTS,), "unknown"), ((), "hung")])
def test_a_join_shows_no_need_for_a_stopped_child_if_it_may_only_keep_a_server_alive(threads, state):
    parent = process(1, waiter(call=on("wait4", child=2)), *threads, files=(LISTENER,) * len(threads))
    assert gist(job(parent, stopped(2, parent=1), source="child.join()")) == (state, "stopped", 2)


@pytest.mark.parametrize(("frames", "state"), [((), "unknown"), (("workloop site-packages/billiard/pool.py",), "hung")])
def test_a_task_queues_stopped_worker_is_needed(frames, state):
    child = process(2, waiter(*frames, state="T"), sample={"state": "T"}, parent=1)
    assert gist(job(process(1, ACCEPTS, files=(LISTENER,)), child)) == (state, "stopped", 2)


def test_a_packages_loop_that_only_takes_notes_between_its_timeouts_does_no_work():
    works = replace(recordings.load("quiet.package_works_beside_a_paused_child"), timeout_s=0)
    (host,) = works.snapshots

    def taking_notes(line):
        return replace(line, loop=replace(line.loop, calls=("self.polls.append",))) if line.loop else line

    takes_notes = replace(works, snapshots=(replace(host, sources=tuple(map(taking_notes, host.sources))),))
    assert (gist(works)[:2], gist(takes_notes)[:2]) == (("unknown", "stopped"), ("hung", "stopped"))


@pytest.mark.parametrize(("has_an_alarm", "state"), [(True, "unknown"), (False, "hung")])
def test_a_sleep_until_an_alarm_is_the_jobs_own_pause(has_an_alarm, state):
    sleeper = waiter(call=SystemCall("pause", timed=False), asleep_s=200)
    capture = job(process(1, sleeper, sample={"catches_alarm": has_an_alarm}), source="signal.pause()")
    assert gist(capture) == (state, "sleeping", 1)


@pytest.mark.parametrize(("requests_per_s", "state"), [(0, "idle"), (1, "idle"), (3, "progressing")])
def test_a_server_that_answers_more_than_probes_is_not_idle(requests_per_s, state):
    assert gist(answering(requests_per_s))[0] == state


@pytest.mark.parametrize(
    ("status", "idle_s", "expected"),
    [(-9, 59.9, ("unknown", "child_died", 2)), (-9, 20, ("idle", None, None)), (-15, 59.9, ("idle", None, None))],
)
def test_a_pool_that_has_done_nothing_since_it_lost_a_worker_is_not_idle(status, idle_s, expected):
    assert gist(with_a_new_worker(status, idle_s)) == expected


def test_a_server_with_a_worker_that_was_not_read_is_not_idle():
    denied = Gap("denied", "stacks and memory", "there is no right to trace it", pid=2)
    capture = job(process(1, ACCEPTS, files=(LISTENER,)), process(2, waiter(line=0), parent=1), gaps=(denied,))
    assert gist(capture)[0] == "unknown"
