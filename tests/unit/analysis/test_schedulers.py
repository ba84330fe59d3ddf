"""Waits for a scheduler's results, in the states that a recording cannot be made to hold."""

import pytest

import hangdoctor
from hangdoctor.model import PoolDemand, PoolResource, PoolStatus, PoolTask
from tests.unit.jobs import FUTEX, SLEEP, process, waiter
from tests.unit.pool_jobs import COMPUTES, ON_A_SOCKET, ONE_CPU, A, B, driver, gets, on_ray, status, worker

CALL_X, CALL_Y, OTHER = PoolTask("c", "x"), PoolTask("d", "y"), PoolTask("e", "x")
A_GPU = {"GPU": 1.0}


def judged(capture):
    verdict = hangdoctor.diagnose(capture)
    return verdict.state, verdict.cause, verdict.culprit.pid


def test_the_task_is_found_by_its_id():
    workers = worker(11, B, **ON_A_SOCKET), worker(12, A, **ON_A_SOCKET)
    assert judged(on_ray(driver(A), *workers)) == ("hung", "socket_wait", 12)
    assert judged(on_ray(driver(B), *workers)) == ("hung", "socket_wait", 11)


def test_work_that_is_not_awaited_clears_nothing():
    workers = worker(11, A, **ON_A_SOCKET), worker(12, B, **COMPUTES)
    assert judged(on_ray(driver(A), *workers)) == ("unknown", "socket_wait", 11)
    assert judged(on_ray(driver(A, B), *workers))[0] == "progressing"


def test_another_jobs_work_hides_no_stall():
    capture = on_ray(driver(A), worker(11, A, **ON_A_SOCKET), worker(12, B, in_job=False, **COMPUTES))
    assert judged(capture) == ("hung", "socket_wait", 11)


def test_a_task_may_queue_behind_another_jobs():
    capture = on_ray(driver(A), worker(12, B, in_job=False, **COMPUTES), says=status(ONE_CPU))
    assert judged(capture)[0] == "progressing"


@pytest.mark.parametrize(("function", "state"), [("get_objects", "hung"), ("wait", "unknown")])
def test_an_unread_node_may_end_only_a_wait_for_any_result(function, state):
    capture = on_ray(driver(A, B, function=function), worker(11, A, **ON_A_SOCKET), says=status(nodes=2))
    assert judged(capture)[0] == state


def test_the_way_to_other_nodes_is_given():
    verdict = hangdoctor.diagnose(on_ray(driver(A), says=None))
    assert verdict.state == "unknown"
    assert any("--hosts" in advice.text for advice in verdict.advice)


def test_a_call_that_may_be_done_closes_no_cycle():
    """Actor x awaits a call to y, which has ended, and a task. y has since called x."""
    x = worker(11, thread=gets(CALL_Y, A, serves=True, runs=(CALL_X,)), actor="x")
    y = worker(12, thread=gets(OTHER, serves=True, runs=(PoolTask("f", "y"),)), actor="y")
    assert judged(on_ray(driver(CALL_X), x, y, worker(13, A, **COMPUTES)))[0] == "progressing"
    assert judged(on_ray(driver(CALL_X), x, y, worker(13)))[:2] == ("hung", "lock_cycle")


@pytest.mark.parametrize(
    ("says", "beside", "expected"),
    [
        (status(ONE_CPU), worker(11), ("hung", "unschedulable")),
        (status(ONE_CPU, used=1), worker(11), ("unknown", "unknown")),
        (status(ONE_CPU, age_s=600), worker(11), ("unknown", "unknown")),
        (status(ONE_CPU), worker(11, B, **ON_A_SOCKET), ("hung", "socket_wait")),
        (status(ONE_CPU), worker(11, CALL_X, actor="x", **COMPUTES), ("unknown", "unschedulable")),
        (status(A_GPU), worker(11, B, **COMPUTES), ("unknown", "unschedulable")),
        (status(A_GPU), worker(11, B, call=SLEEP), ("unknown", "unschedulable")),
    ],
    ids=["all taken", "one free", "stale", "behind a stall", "actor works", "task works", "task pauses"],
)
def test_what_is_unschedulable(says, beside, expected):
    assert judged(on_ray(driver(A), beside, says=says))[:2] == expected


@pytest.mark.parametrize(
    ("demand", "said"),
    [
        (PoolDemand((ONE_CPU,)), "needs 1 CPU; 0 of 4 is free"),
        (PoolDemand(({"CPU": 4.0},), in_group=True), "needs 4 CPU; 3 of 4 is free"),
        (PoolDemand((A_GPU, A_GPU), "PACK"), "needs 2 GPU; the cluster has 0"),
        (PoolDemand((ONE_CPU, ONE_CPU), "STRICT_SPREAD"), "needs 2 separate nodes; the cluster has 1"),
    ],
)
def test_the_shortage_is_named(demand, said):
    says = PoolStatus("ray", 1, resources=(PoolResource("CPU", 4, 1, reserved=3),), demands=(demand,))
    verdict = hangdoctor.diagnose(on_ray(driver(A), says=says))
    assert verdict.cause == "unschedulable"
    assert any(said in evidence.text for evidence in verdict.evidence)


@pytest.mark.parametrize(
    ("feeder", "nodes", "state"),
    [(worker(12), 1, "hung"), (worker(12, B, call=SLEEP), 1, "unknown"), (worker(12), 2, "unknown")],
)
def test_any_worker_may_feed_an_actors_queue(feeder, nodes, state):
    work = gets(serves=True, runs=(CALL_X,)).sample.work
    taker = worker(11, thread=waiter("get queue.py", "wait threading.py", call=FUTEX, work=work), actor="x")
    assert judged(on_ray(driver(CALL_X), taker, feeder, says=status(nodes=nodes))) == (state, "queue_starved", 11)


def test_a_node_without_the_driver_is_judged_by_its_tasks():
    assert judged(on_ray(worker(11), worker(12, A, **ON_A_SOCKET), says=None)) == ("hung", "socket_wait", 12)
    assert judged(on_ray(worker(11), says=None))[0] == "idle"


def test_a_submitted_driver_is_found_below_the_daemons():
    client, threads = driver(A)
    shell = process(13, waiter(line=0), parent=12)
    submitted = process(1, *threads, parent=13, pool=client.pool)
    capture = on_ray(submitted, shell, worker(11, A, **ON_A_SOCKET), worker(12, actor="supervisor"))
    assert [link.pid for link in hangdoctor.diagnose(capture).chain] == [1, 11]
