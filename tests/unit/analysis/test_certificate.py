"""Each premise of `hung`: a capture that meets them all, and its twins that lack one."""

import pytest
from msgspec.structs import replace

import hangdoctor
from hangdoctor.analysis.pipeline import analyse
from hangdoctor.api.diagnosis import Diagnosis
from hangdoctor.model import Driver, Gap, History, LockWait, OpenFile, Silence, Socket, SystemCall, Value
from tests.support import recordings
from tests.unit import builder, changes, pool_jobs
from tests.unit.gpu_jobs import BUSY_PORT, COLD, HOT, IDLE, IN_CUDA, MIG, ON_A_SOCKET, SILENT, SPINS, gpu, on_gpus
from tests.unit.jobs import FUTEX, job, on, pipe, process, waiter
from tests.unit.recorded_jobs import call, done, ranks

GET = "get queue.py", "wait threading.py"
GETS, WORKS = waiter(*GET, call=FUTEX), waiter(line=9, state="R", counts=True)
LISTENER = OpenFile("socket", "socket:[1]", 3, socket=Socket("tcp", "listening", "0.0.0.0:80"))
DENIED = Gap("denied", "stacks and memory", "there is no right to trace it", pid=2)


def timed(left_s, name="futex", *files):
    return SystemCall(name, files, timed=True, expires_s=left_s)


def sleeper(left_s, **more):
    return waiter(line=2, call=timed(left_s, "clock_nanosleep"), **more)


def alone(*threads, **record):
    return job(process(1, *threads, **record))


def self_deadlock(**record):
    return alone(waiter(call=FUTEX, lock=LockWait("lock", 5, holder=1)), **record)


def on_a_socket(silent_s, timeout_s=60):
    file = replace(SILENT, socket=replace(SILENT.socket, silent_s=silent_s))
    return replace(job(process(1, waiter(call=on("recvfrom", file))), source="link.recv(1)"), timeout_s=timeout_s)


def objection(capture):
    judgement = analyse(capture).judgement
    assert judgement.state == "unknown" and judgement.certificate is None
    return judgement.objections[0]


def certificate(capture):
    verdict = hangdoctor.diagnose(capture)
    return verdict.state, verdict.certificate, verdict.proven, verdict.confidence


def test_a_closed_certificate_needs_no_age():
    assert certificate(replace(self_deadlock(), timeout_s=3600)) == ("hung", "closed", True, "high")
    assert certificate(replace(alone(GETS), timeout_s=3600)) == ("hung", "closed", False, "medium")


def test_a_stopped_process_is_closed_but_never_proven():
    assert certificate(alone(waiter(state="T"), sample={"state": "T"})) == ("hung", "closed", False, "medium")


@pytest.mark.parametrize(
    ("silent_s", "timeout_s", "expected"),
    [
        (5, 60, ("unknown", None, False, "low")),
        (59, 60, ("unknown", None, False, "low")),
        (61, 60, ("hung", "open", False, "high")),
        (61, 300, ("unknown", None, False, "low")),
        (5, 3, ("hung", "open", False, "medium")),
    ],
)
def test_an_open_certificate_is_hung_once_it_is_as_old_as_the_timeout(silent_s, timeout_s, expected):
    verdict = hangdoctor.diagnose(capture := on_a_socket(silent_s, timeout_s))
    assert certificate(capture) == expected
    assert (verdict.cause, verdict.culprit.line, verdict.stalled_s) == ("socket_wait", 1, silent_s)


def test_a_watchdog_has_waited_out_its_own_timeout():
    assert certificate(replace(on_a_socket(5, 300), history=History("timeout", 300)))[:2] == ("hung", "open")


def test_a_stall_is_as_young_as_the_wait_at_its_end():
    """Rank 0 has waited for four minutes, while rank 1 worked until five seconds ago."""
    fetching = waiter(line=2, call=on("recvfrom", replace(SILENT, socket=replace(SILENT.socket, silent_s=5))))
    capture = replace(ranks([call(5)], [done(4)], threads={1: fetching}), timeout_s=60)
    assert objection(capture).premise == "old enough"
    assert hangdoctor.diagnose(capture).stalled_s == 5


def test_a_rank_that_spins_for_a_straggler_takes_nothing_from_its_age():
    fetching = waiter(line=2, call=on("recvfrom", replace(SILENT, socket=replace(SILENT.socket, silent_s=120))))
    assert (
        hangdoctor.diagnose(replace(on_gpus([IN_CUDA], [fetching], gpus=[COLD, IDLE]), timeout_s=60)).stalled_s == 120
    )
    assert objection(replace(on_gpus([IN_CUDA], [IN_CUDA], gpus=[COLD, COLD]), timeout_s=60)).premise == "old enough"


CHILD = "wait subprocess.py"
TIMERS = {
    "its own timeout": alone(waiter(*GET, call=timed(15))),
    "a socket's timeout": alone(waiter(call=timed(15, "poll", SILENT))),
    "a feeder's sleep": alone(GETS, sleeper(15)),
    "a child's sleep": job(process(1, waiter(call=on("wait4"))), process(2, sleeper(15), parent=1)),
    "a parent's timed join of a deadlock": job(
        process(1, waiter(CHILD, call=timed(15, "poll"))),
        process(2, waiter(call=FUTEX, lock=LockWait("lock", 5, holder=2)), parent=1),
    ),
    "the same in a process that also serves": job(
        process(1, waiter(CHILD, call=timed(15, "poll")), waiter(call=on("accept", LISTENER)), files=(LISTENER,)),
        process(2, waiter(call=FUTEX, lock=LockWait("lock", 5, holder=2)), parent=1),
    ),
    "a timeout that its library polls for": job(
        process(1, waiter(CHILD, call=timed(0.05, "clock_nanosleep"), wakes=True, timeout_s=19.0)),
        process(2, GETS, parent=1),
    ),
}


@pytest.mark.parametrize("name", TIMERS)
def test_a_timer_that_fires_within_a_minute_is_awaited_whatever_the_timeout(name):
    found = objection(TIMERS[name])
    assert (found.premise, found.is_timer, found.due_s) == ("no way out", True, 15)


@pytest.mark.parametrize("seconds", [61, 600, 10**6])
def test_a_long_timeout_on_a_wait_for_data_only_leaves_the_certificate_open(seconds):
    capture = job(process(1, waiter(*GET, call=timed(seconds))), source="item = items.get(timeout=limit)")
    assert certificate(capture)[:3] == ("hung", "open", False)


def test_a_timer_that_has_fired_and_changed_nothing_no_longer_counts():
    source = "while True:\n    try:\n        print(items.get(timeout=1))\n    except Empty:\n        continue"
    assert builder.verdict(source, builder.thread([3], doing="queue")).state == "hung"
    assert builder.verdict(source, builder.thread([3], doing="queue", wakes=False)).state == "unknown"


@pytest.mark.parametrize(
    "source",
    [
        "while not os.path.exists(flag):\n    time.sleep(1)\n    if time.time() > end:\n        raise TimeoutError",
        "while not os.path.exists(flag):\n    time.sleep(1)\n    assert time.monotonic() < end",
    ],
)
def test_a_loops_deadline_is_a_timer_of_unknown_length(source):
    assert objection(builder.capture(source, builder.thread([2]))).is_timer
    assert builder.verdict("\n".join(source.split("\n")[:2]), builder.thread([2])).state == "hung"


@pytest.mark.parametrize(("asleep_s", "state"), [(5, "unknown"), (59, "unknown"), (62, "hung")])
def test_an_alarm_is_awaited_for_a_minute_and_rules_out_a_proof(asleep_s, state):
    blocked = waiter(call=FUTEX, lock=LockWait("lock", 5, holder=1), asleep_s=asleep_s)
    verdict = hangdoctor.diagnose(alone(blocked, sample={"catches_alarm": True}))
    assert (verdict.state, verdict.cause, verdict.proven) == (state, "lock_cycle", False)
    assert ("SIGALRM" in verdict.summary) == (state == "unknown")


@pytest.mark.parametrize(("left_s", "state"), [(61, "unknown"), (600, "unknown"), (86_000, "unknown"), (10**5, "hung")])
@pytest.mark.parametrize("frames", [(), ("wait threading.py", "wait threading.py")], ids=["sleep", "event"])
def test_the_jobs_own_pause_is_no_hang_if_it_ends_within_a_day(frames, left_s, state):
    pausing = waiter(*frames, call=timed(left_s, "futex" if frames else "clock_nanosleep"))
    assert hangdoctor.diagnose(alone(pausing)).state == state


@pytest.mark.parametrize(("left_s", "state"), [(300, "unknown"), (400, "hung")])
def test_a_pause_that_outlasts_its_waiters_timeout_is_a_hang(left_s, state):
    """Rank 0's collective has 350 s left."""
    assert hangdoctor.diagnose(ranks([call(5)], [done(4)], threads={1: sleeper(left_s)})).state == state


def with_server(*threads, **record):
    """The job's socket leads to a process on this host that is no part of the job."""
    far = replace(SILENT, path="socket:[3]", socket=Socket("tcp", "connected", SILENT.socket.peer, SILENT.socket.local))
    server = process(2, *threads, in_job=False, files=(far,), **{"command": ("python", "serve.py")} | record)
    return job(process(1, waiter(call=on("recvfrom", SILENT)), files=(SILENT,)), server, source="link.recv(1)")


@pytest.mark.parametrize(
    ("threads", "state", "cause"),
    [
        ([WORKS], "progressing", None),
        ([waiter(state="R")], "unknown", "socket_wait"),
        ([sleeper(15)], "unknown", "socket_wait"),
        ([sleeper(3600)], "hung", "socket_wait"),
        ([GETS], "hung", "socket_wait"),
        ([waiter(call=FUTEX, lock=LockWait("lock", 5, holder=2))], "hung", "lock_cycle"),
    ],
)
def test_a_wait_for_a_peer_on_this_host_is_judged_by_what_that_does(threads, state, cause):
    verdict = hangdoctor.diagnose(with_server(*threads))
    assert (verdict.state, verdict.cause, verdict.proven) == (state, cause, False)


@pytest.mark.parametrize(("thread", "state"), [(waiter(line=0, state="R"), "unknown"), (waiter(line=0), "hung")])
def test_of_another_users_server_the_counters_are_enough(thread, state):
    capture = changes.each_process(
        with_server(thread, command=()), lambda record: record if record.in_job else replace(record, python=None)
    )
    assert hangdoctor.diagnose(capture).state == state


OBJECTIONS = {
    "gpu_may_work": on_gpus([IN_CUDA], gpus=[gpu(watts=85, limit=None)]),
    "gpu_works": on_gpus([IN_CUDA], gpus=[HOT]),
    "gpu_unread": changes.each_snapshot(on_gpus([IN_CUDA], gpus=[COLD]), lambda host: replace(host, driver=Driver())),
    "port_moves": ranks([call(5)], [call(5)], ports=(BUSY_PORT,)),
    "spin_may_compute": on_gpus([SPINS], [ON_A_SOCKET], gpus=[MIG, MIG]),
    "read_in_part": job(process(1, waiter(call=FUTEX)), gaps=(Gap("skipped", "lock holders", "no time", pid=1),)),
    "denied": job(process(1, GETS), process(2, waiter(line=0), parent=1), gaps=(DENIED,)),
    "stack_unread": job(process(1, GETS), process(2, waiter(line=0, call=FUTEX), parent=1)),
    "wait_unread": alone(waiter()),
    "child_unseen": alone(waiter(call=on("wait4"))),
    "may_serve": alone(GETS, waiter(line=0), files=(LISTENER,)),
    "works": alone(GETS, WORKS),
    "bystander": alone(waiter(call=on("read", pipe(1))), WORKS),
    "pause_unread": alone(waiter(call=SystemCall("nanosleep", timed=True))),
    "nodes_unread": pool_jobs.on_ray(pool_jobs.driver(pool_jobs.A), says=pool_jobs.status(pool_jobs.ONE_CPU, nodes=2)),
    "workers_start": pool_jobs.on_ray(
        pool_jobs.driver(pool_jobs.A), says=pool_jobs.status(pool_jobs.ONE_CPU, starting_nodes=1)
    ),
    "ended": replace(self_deadlock(), ended=True),
}


@pytest.mark.parametrize("key", OBJECTIONS)
def test_objection(key):
    assert objection(OBJECTIONS[key]).reason.key == f"objection.{key}"


def test_a_wait_that_was_served_once_is_no_hang():
    def woken(sample):
        return replace(sample, runs=1 + (sample.index > 2))

    assert objection(changes.each_sample(alone(GETS), woken)).reason.key == "objection.woken"


@pytest.mark.parametrize(("got", "state"), [(0, "hung"), (None, "unknown"), (64, "progressing")])
def test_a_read_from_a_pipe_was_served_only_if_bytes_came(got, state):
    def woken(sample):
        is_later = sample.index > 2
        return replace(sample, runs=1 + is_later, io_bytes=got and got * is_later)

    reads = alone(waiter(call=on("read", pipe(7))), files=(pipe(7), pipe(7, writable=True)))
    assert hangdoctor.diagnose(changes.each_sample(reads, woken)).state == state


@pytest.mark.parametrize(("child_age_s", "state"), [(100, "hung"), (2, "unknown")])
def test_a_parents_count_is_part_of_its_wait_only_while_the_child_stays_the_same(child_age_s, state):
    def counting(sample):
        return replace(sample, values=(Value(0, "waited", "int", number=sample.index),)) if sample.values else sample

    parent = process(1, waiter(CHILD, call=timed(0.5, "wait4"), counts=True), age_s=100)
    family = job(parent, process(2, GETS, parent=1, age_s=child_age_s))
    assert hangdoctor.diagnose(changes.each_sample(family, counting)).state == state


def test_an_objection_is_the_reports_sentence_and_its_next_step():
    verdict = hangdoctor.diagnose(on_a_socket(5))
    assert verdict.summary == (
        "the main thread waits on a silent socket; but the stall is only 5 s old, "
        "and a slow job cannot be ruled out before 1m 00s"
    )
    assert "without --window" in verdict.advice[-1].text


def test_a_job_that_has_ended_keeps_its_last_wait():
    verdict = hangdoctor.diagnose(replace(on_a_socket(5), ended=True))
    assert (verdict.state, verdict.ended, verdict.cause, verdict.culprit.line) == ("unknown", True, "socket_wait", 1)


def test_declared_silence_is_a_certificate_whatever_the_timers():
    capture = replace(alone(waiter(*GET, call=timed(15))), silence=Silence("no heartbeat", 300))
    assert certificate(capture)[:3] == ("hung", "open", False)


def test_a_stopped_member_is_never_idle():
    server = process(1, waiter(call=on("accept", LISTENER)), files=(LISTENER,))
    assert hangdoctor.diagnose(job(server)).state == "idle"
    assert hangdoctor.diagnose(job(server, process(2, waiter(state="T"), sample={"state": "T"}))).state != "idle"


@pytest.mark.parametrize("capture", [self_deadlock(), on_a_socket(5), on_a_socket(100), TIMERS["a feeder's sleep"]])
def test_explain_shows_each_premise(capture):
    lines = Diagnosis(capture).explanation
    state, *premises = lines[lines.index("6. State") + 1 :]
    names = [line.strip().partition(":")[0] for line in premises]
    assert names == ["read", "no progress", "no way out", "needed", "old enough"]
    assert any("NOT SHOWN" in line for line in premises) == ("unknown" in state)


def test_a_request_that_is_deadlocked_proves_nothing_of_its_server():
    verdict = recordings.gist_of("threads.server_with_a_deadlocked_handler")
    assert (verdict["state"], verdict["certificate"], verdict["proven"]) == ("hung", "closed", False)


def test_every_hung_recording_has_a_certificate_and_no_other_has():
    for name, verdict in recordings.read_verdicts().items():
        assert (verdict["state"] == "hung") == (verdict["certificate"] is not None), name
        assert not verdict["proven"] or verdict["certificate"] == "closed", name
