"""Which rank is called late, and all that only looks like lateness."""

import random

import msgspec
import pytest
from msgspec.structs import replace

import hangdoctor
from hangdoctor.analysis.lateness.timing import find_late
from hangdoctor.api.diagnosis import Diagnosis
from hangdoctor.formats.collectives.arrivals import CallTimes, recent_arrivals
from hangdoctor.model import Driver, Gpu, GpuHolder, GpuSample, Loop, ProcessGroup, SourceLine, as_runs
from hangdoctor.model.history import Slowdown
from hangdoctor.model.process import Spot
from hangdoctor.report.render import screen
from hangdoctor.report.render.page import page
from tests.support.posting import check_verdict_survives
from tests.unit.jobs import FUTEX, SLEEP, job, process, waiter
from tests.unit.late_jobs import (
    AT_WORK,
    FILE,
    LATE_LINE,
    WAIT_LINE,
    WAITING,
    arrivals,
    call_times,
    host,
    spots,
    training,
)
from tests.unit.recorded_jobs import done


def late(*ranks, by_s=0.2, every=1):
    return lambda rank, step: by_s * (rank in ranks and step % every == 0)


def named(capture):
    verdict = hangdoctor.diagnose(capture)
    assert verdict.state == ("slow" if verdict.lateness else "progressing")
    return verdict.lateness.ranks if verdict.lateness else ()


def with_gpus(utilization):
    samples = (GpuSample(utilization=utilization),)
    gpus = (Gpu(rank, samples=samples, holders=(GpuHolder(10 + rank, pid=10 + rank),)) for rank in range(2))
    return {"backend": "nccl", "driver": Driver(gpus=tuple(gpus))}


def test_the_verdict_has_the_rank_its_line_and_its_cost():
    capture = training(3, late(1))
    verdict = hangdoctor.diagnose(capture)
    assert (verdict.state, verdict.waits_in, verdict.certificate) == ("slow", "collective", None)
    assert (verdict.culprit.rank, verdict.culprit.line) == (1, LATE_LINE)
    assert verdict.summary == (
        "rank 1 is late to the collectives, which costs 67% of the job's time; it spends that time at train.py:5"
    )
    assert [(link.who, link.line) for link in verdict.chain] == [("ranks 0,2", WAIT_LINE), ("rank 1", LATE_LINE)]
    assert msgspec.to_builtins(verdict.lateness.waiting) == (
        {"ranks": (0, 2), "share": 0.67},
        {"ranks": (1,), "share": 0.0},
    )
    text = screen.plain(screen.report(verdict, capture, 120))
    assert "#############.......  67%  ranks 0,2\n" in text and "Cause" not in text
    assert '<i style="width:67%">' in page(verdict, capture, [])
    check_verdict_survives(capture)


def test_a_late_rank_that_sleeps_has_that_cause():
    asleep = {1: waiter(line=LATE_LINE, call=SLEEP, counts=True)}
    assert hangdoctor.diagnose(training(2, late(1), threads=asleep)).cause == "sleeping"


def test_a_sample_that_is_torn_between_two_lines_does_not_say_what_the_rank_does():
    torn = {1: waiter(line=LATE_LINE, state="R", counts=True, native=["cuStreamSynchronize libcuda.so.1"])}
    assert hangdoctor.diagnose(training(2, late(1), threads=torn)).chain[-1].doing == "its own work"


@pytest.mark.parametrize(
    ("size", "delay_s", "ranks"),
    [
        pytest.param(2, late(1), (1,), id="one of two"),
        pytest.param(4, late(1, 3), (1, 3), id="two of four"),
        pytest.param(3, late(2, by_s=0.6, every=6), (2,), id="every sixth step"),
        pytest.param(3, lambda rank, step: 0.2 * (rank == 1 and step > 50), (1,), id="only lately"),
        pytest.param(3, lambda rank, step: (0, 0.3, 0.05)[rank], (1,), id="beside a slightly late one"),
        pytest.param(3, late(0), (0,), id="rank 0"),
        pytest.param(3, late(1, by_s=0.04), (1,), id="a smaller share"),
        pytest.param(3, late(0, by_s=0.04), (), id="that share on rank 0, which logs"),
        pytest.param(3, late(1, by_s=0.015), (), id="a small share"),
        pytest.param(3, late(0, 1, 2), (), id="all alike"),
        pytest.param(3, lambda rank, step: 0.2 * (rank == step % 3), (), id="each in turn"),
        pytest.param(3, lambda rank, step: 20 * (rank == 1 and step == 58), (), id="one checkpoint"),
        pytest.param(3, lambda rank, step: 3 * (rank == 1 and step < 3), (), id="a warm-up"),
        pytest.param(3, lambda rank, step: 0.3 * (rank == 1 and step < 20), (), id="no longer"),
    ],
)
def test_who_is_named(size, delay_s, ranks):
    assert named(training(size, delay_s)) == ranks


def test_calls_that_are_late_together_are_counted_once():
    verdict = hangdoctor.diagnose(training(2, late(1), calls_in_a_step=8, backend="nccl"))
    assert verdict.lateness.share == pytest.approx(0.66, abs=0.03)
    assert any("a slow GPU would not show" in note.text for note in verdict.evidence)


@pytest.mark.parametrize("size", [2, 3, 8])
def test_a_last_rank_that_is_drawn_by_chance_is_seldom_named(size):
    def is_named(dice):
        last = [dice.randrange(size) for _ in range(25)]
        return find_late(call_times(size, lambda rank, step: 0.4 * (rank == last[step]), 25), 0) is not None

    assert sum(is_named(random.Random(seed)) for seed in range(100)) <= 2


@pytest.mark.parametrize("clocks_s", [(0, 0), (0, 0.2), (0, -0.2), (3600, 0)])
@pytest.mark.parametrize(
    ("size", "ranks", "read_from"), [(4, (3,), "records"), (4, (2, 3), "stacks"), (2, (1,), "stacks"), (4, (), None)]
)
def test_the_hosts_clocks_have_no_say(clocks_s, size, ranks, read_from):
    capture = training(size, late(*ranks), clocks_s=clocks_s)
    assert named(capture) == ranks
    if lateness := hangdoctor.diagnose(capture).lateness:
        assert (lateness.read_from, lateness.share) == (read_from, 0.67)


def test_a_host_that_is_late_in_most_steps_does_not_make_the_other_look_late():
    assert named(training(2, lambda rank, step: 0.4 * (rank == 1 and step % 3 > 0), clocks_s=(0, 0))) == (1,)


@pytest.mark.parametrize(
    ("of_late", "of_other", "ranks"),
    [
        pytest.param(spots(0.67, 0), spots(0, 0.67), (1,), id="it has more to do"),
        pytest.param(spots(0, 0, 0.3), spots(0, 0.67, 0.1), (1,), id="it has more to do, on a busy host"),
        pytest.param(spots(0, 0, 0.67), spots(0, 0.67), (), id="it only waits for a CPU"),
        pytest.param(
            (Spot(AT_WORK, 40, 1.6, 0.4), Spot(WAITING, 60, 2.4, 0.4)),
            (Spot(AT_WORK, 15, 0.6, 0.15), Spot(WAITING, 85, 3.4, 3.2)),
            (),
            id="it waits for a CPU within the call in which the other waits",
        ),
        pytest.param(spots(0, 0.67), spots(0, 0.67), (), id="it does the same, a moment later"),
    ],
)
def test_what_the_stacks_rule_out(of_late, of_other, ranks):
    calls = call_times(2, late(1), 30)
    assert named(host({0: ([arrivals(calls, 0)], of_other), 1: ([arrivals(calls, 1)], of_late)}, 2)) == ranks


def test_without_spots_the_samples_give_the_line():
    calls, waits = call_times(2, late(1), 30), {0: waiter(line=WAIT_LINE, call=FUTEX, counts=True)}
    capture = host({rank: ([arrivals(calls, rank)], ()) for rank in (0, 1)}, 2, threads=waits)
    assert hangdoctor.diagnose(capture).culprit.line == LATE_LINE


@pytest.mark.parametrize(("utilization", "ranks"), [(33, (1,)), (100, ())])
def test_a_late_cpu_costs_nothing_while_its_gpu_has_work(utilization, ranks):
    assert named(training(2, late(1), **with_gpus(utilization))) == ranks


def test_where_the_others_queue_far_ahead_the_cost_is_the_gpus_idle_time():
    calls = [[-0.3 * step - 5, -0.3 * step] for step in range(60)][::-1]
    ranks = {rank: ([arrivals(calls, rank, backend="nccl")], spots(0.9 * rank, 0.9 - 0.9 * rank)) for rank in (0, 1)}
    assert hangdoctor.diagnose(host(ranks, 2, driver=with_gpus(60)["driver"])).lateness.share == 0.4
    assert named(host(ranks, 2)) == ()


@pytest.mark.parametrize(
    ("others_step_s", "utilization", "share"),
    [(0.05, 30, 0.7), (0.15, 10, 0.45), (0.29, 30, None), (0.05, 100, None)],
    ids=["its GPU's idle time", "the growth of their lead", "a drift", "its GPU has work"],
)
def test_a_rank_that_falls_ever_further_behind_ranks_that_never_wait(others_step_s, utilization, share):
    calls = [[-18 + others_step_s * step, -18 + 0.3 * step] for step in range(1, 61)]
    ranks = {rank: ([arrivals(calls, rank, backend="nccl")], spots(0.95, 0.05)) for rank in (0, 1)}
    verdict = hangdoctor.diagnose(host(ranks, 2, driver=with_gpus(utilization)["driver"]))
    if share is None:
        assert (verdict.state, verdict.lateness) == ("progressing", None)
    else:
        assert (verdict.state, verdict.culprit.rank, verdict.culprit.line) == ("slow", 1, LATE_LINE)
        assert verdict.lateness.share == pytest.approx(share, abs=0.03)


@pytest.mark.parametrize("paused_step", [40, 52, 58])
def test_one_pause_is_no_lateness_though_the_others_stay_ahead(paused_step):
    calls = [[-20 + 0.3 * step, -19.5 + 0.3 * step + 1.5 * (step >= paused_step)] for step in range(1, 61)]
    ranks = {rank: ([arrivals(calls, rank, backend="nccl")], spots(0.95, 0.05)) for rank in (0, 1)}
    assert named(host(ranks, 2, driver=with_gpus(30)["driver"])) == ()


@pytest.mark.parametrize(
    "sign",
    [
        {"backend": "nccl", "has_transfers": True},
        {"threads": {0: waiter("send torch/distributed/distributed_c10d.py", call=FUTEX, counts=True)}},
        {"sources": (SourceLine(FILE, LATE_LINE, loop=Loop("for", 1, 9, calls=("dist.irecv",))),)},
    ],
    ids=["recorded", "in a stack", "in the loop"],
)
def test_the_stages_of_a_pipeline_are_not_compared(sign):
    assert named(training(3, late(2), **sign)) == ()


def test_a_socket_in_the_loop_makes_no_pipeline():
    loop = Loop("for", 1, 9, calls=("server.recv",))
    assert named(training(3, late(2), sources=(SourceLine(FILE, LATE_LINE, loop=loop),))) == (2,)


@pytest.mark.parametrize(("functions", "ranks"), [(("act", "learn"), ()), (("learn", "learn"), (1,))])
def test_ranks_with_different_roles_are_not_compared(functions, ranks):
    (snapshot,) = (capture := training(2, late(1))).snapshots
    records = tuple(
        replace(record, entries=(replace(done(60), stack=((function, FILE, 9),)),))
        for record, function in zip(snapshot.flight_records, functions, strict=True)
    )
    assert named(replace(capture, snapshots=(replace(snapshot, flight_records=records),))) == ranks


def test_a_rank_that_passes_a_delay_on_is_not_named():
    """Rank 3 holds rank 2 up in their pair, and both then come late to their other pairs."""
    first, second = call_times(4, late(3), 30), call_times(4, late(2, 3), 30)
    ranks = {
        rank: (
            [arrivals(first, rank, f"tp{rank // 2}"), arrivals(second, rank, f"dp{rank % 2}")],
            spots(0.67 * (rank > 1), 0.67 * (rank < 2)) if rank != 2 else (),
        )
        for rank in range(4)
    }
    waits = {2: waiter(line=WAIT_LINE, state="R", counts=True)}
    assert named(host(ranks, 4, threads=waits)) == (3,)
    assert named(host({rank: ranks[rank] for rank in (0, 1, 2)}, 4, threads=waits)) == ()


def test_many_ranks_fold_into_a_few_rows():
    capture = training(64, lambda rank, step: 0.5 if rank == 37 else rank / 400, steps=14)
    verdict = hangdoctor.diagnose(capture)
    assert verdict.lateness.ranks == (37,) and len(verdict.lateness.waiting) <= 4
    assert sorted(rank for row in verdict.lateness.waiting for rank in row.ranks) == list(range(64))
    assert len(list(screen.report(verdict, capture, 120))) <= 24


def test_lateness_does_not_touch_a_hang():
    stuck = {0: waiter("all_reduce torch/distributed/distributed_c10d.py", call=FUTEX), 1: waiter(line=2, call=FUTEX)}
    verdict = hangdoctor.diagnose(training(2, late(1), threads=stuck))
    assert (verdict.state, verdict.culprit.line, verdict.lateness) == ("hung", 2, None)


def test_the_times_that_are_kept_of_a_ring():
    now_ns, own, gone = 10**18, (0, "nccl"), (1, "nccl")
    entries = [(own, 4, 200, 0), (own, 5, 9, 0), (own, 5, 8, 0), (gone, 1, 7, 0), (own, 5, 6, 1), (own, 7, 2, 0)]
    series, sequences, ages_s, is_transfer = zip(*entries, strict=True)
    ring = CallTimes({own: "0"}, series, sequences, [now_ns - age * 10**9 for age in ages_s], is_transfer)
    (kept,) = recent_arrivals([ring, None], [], now_ns)
    assert (kept.group, kept.first, kept.ages_us, kept.has_transfers) == ("0", 5, (9 * 10**6, None, 2 * 10**6), True)


@pytest.mark.parametrize(("world", "kept"), [(8, 2000), (16_384, 64)])
def test_a_larger_job_keeps_fewer_times_of_each_rank(world, kept):
    ring = CallTimes({(0, "nccl"): "0"}, [(0, "nccl")] * 3000, range(3000), [10**18] * 3000, bytes(3000))
    (own,) = recent_arrivals([ring], [ProcessGroup("0", members=as_runs(range(world)))], 10**18)
    assert (own.first, len(own.ages_us)) == (3000 - kept, kept)


@pytest.mark.parametrize(
    ("capture", "rank", "said"),
    [
        (training(3, late(1)), 1, "; rank 1 is late to the collectives"),
        (training(3, late()), None, ", and this check found no cause for the slowdown"),
        (job(process(1, waiter(state="R"))), None, ", and this check found no cause for the slowdown"),
    ],
    ids=["a late rank", "no cause", "a step longer than the window"],
)
def test_a_watchdogs_slowdown_is_slow_and_names_only_what_the_capture_shows(capture, rank, said):
    slowed = replace(capture, slowdown=Slowdown(10, 0.4, 45))
    verdict = hangdoctor.diagnose(slowed)
    assert (verdict.state, verdict.culprit.rank, verdict.slowdown) == ("slow", rank, slowed.slowdown)
    assert verdict.summary.startswith(f"the step rate has fallen to 4% of the usual{said}")
    assert verdict.evidence[0].text == "a step every 2.5 s for the last 45 s, down from 10 steps a second"
    check_verdict_survives(slowed)
    assert "slow, with no certificate of a hang" in "".join(Diagnosis(slowed).explanation)
    assert "has fallen to 4%" in page(verdict, slowed, [])


def test_a_slowdown_does_not_hide_a_hang():
    hung = job(process(1, waiter(call=FUTEX)))
    verdict = hangdoctor.diagnose(replace(hung, slowdown=Slowdown(10, 4, 45)))
    assert (verdict.state, verdict.slowdown) == ("hung", None)
