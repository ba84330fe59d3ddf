"""The comparison of the ranks' collectives, and the healthy jobs whose records differ just as much."""

import pytest
from msgspec.structs import replace

import hangdoctor
from hangdoctor.model import Exit, Guard, RasCommunicator, RasCount, SourceLine
from tests.unit.changes import each_process
from tests.unit.gpu_jobs import ON_A_SOCKET, SPINS
from tests.unit.jobs import FUTEX, SAMPLES, job, process, waiter
from tests.unit.recorded_jobs import FILE, call, done, dumps, ranks

WORKS = waiter(line=9, state="R", counts=True)
ON_RANK = SourceLine(FILE, 30, "dist.barrier()", on_rank=True, guard=Guard(29, "if rank == 0:", 30, 30))
PAIRS = {"a": (0, 1), "b": (1, 2), "c": (0, 2)}
both_backends = pytest.mark.parametrize("backend", ["gloo", "nccl"])
live_or_dumped = pytest.mark.parametrize("make", [ranks, dumps])


def gist(capture):
    verdict = hangdoctor.diagnose(capture)
    return verdict.cause, verdict.culprit.rank


def said(capture):
    verdict = hangdoctor.diagnose(capture)
    return " / ".join([verdict.summary, *(line.text for line in (*verdict.evidence, *verdict.advice))])


@both_backends
@live_or_dumped
@pytest.mark.parametrize("odd", range(3))
@pytest.mark.parametrize(
    "differs",
    [
        {"operation": "broadcast"},
        {"shape": (9,)},
        {"shape": (0, 8)},
        {"dtype": "Half"},
        {"shape": (9,), "finished": True},
    ],
    ids=str,
)
def test_the_rank_whose_call_differs(make, backend, odd, differs):
    calls = [[call(5, line=30, **differs) if rank == odd else call(5), call(6)] for rank in range(3)]
    verdict = hangdoctor.diagnose(make(*calls, backend=backend))
    assert (verdict.state, verdict.cause, verdict.waits_in) == ("hung", "rank_mismatch", "collective")
    assert (verdict.culprit.rank, verdict.culprit.file, verdict.culprit.line) == (odd, FILE, 30)
    assert (verdict.certificate, verdict.proven) == ("closed", make is ranks)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (call(5, shape=(2, 4)), call(5, shape=(8,))),
        (call(5, line=30), call(5)),
        (call(5, "all_gather"), call(5, "_all_gather_base")),
        (call(5, "scatter", (3, 8)), call(5, "scatter", ())),
        (call(5, "gather", (3,)), call(5, "gather", (4,))),
        (call(5, "all_to_all", elements=(10, 4)), call(5, "all_to_all", (2,), elements=(2, 5))),
    ],
)
def test_calls_that_rightly_differ_agree(one, other):
    assert gist(ranks([one], [other], [other])) == ("transport", None)


def test_an_all_to_all_that_sends_more_than_is_received():
    capture = ranks([call(5, "all_to_all", elements=(10, 4))], [call(5, "all_to_all", elements=(2, 5))])
    assert gist(capture) == ("rank_mismatch", None) and "send 12 elements and expect 9" in said(capture)


@pytest.mark.parametrize(
    ("odd", "usual", "words"),
    [
        ([call(5, "broadcast"), call(6)], [call(5)], "rank 1 made one call too many"),
        ([call(5, "barrier")], [call(5), call(6, "barrier")], "rank 1 skipped a call"),
        ([call(5, "broadcast"), call(6)], [call(5), call(6, "broadcast")], "in the opposite order"),
    ],
)
def test_a_call_more_or_less(odd, usual, words):
    assert words in said(ranks(usual, odd, usual))


def test_another_size_on_the_same_line_is_no_extra_call():
    assert "more" not in said(ranks([done(5, shape=(0,)), call(6)], [call(5)], [call(5)], backend="gloo"))


@pytest.mark.parametrize("odd", range(2))
@pytest.mark.parametrize(
    ("unusual", "sources"),
    [(call(5, "barrier", line=30), (ON_RANK,)), (call(5, shape=(2,)), ()), (call(5, "broadcast", line=8), ())],
    ids=["under a test of the rank", "a size that is new", "out of turn"],
)
def test_of_two_ranks_the_odd_one_is_a_guess(odd, unusual, sources):
    history = [done(1), done(2, "broadcast", line=8), done(3), done(4, "broadcast", line=8)]
    capture = ranks(*([*history, unusual if rank == odd else call(5)] for rank in range(2)), sources=sources)
    assert gist(capture) == ("rank_mismatch", odd)
    assert hangdoctor.diagnose(capture).confidence == "medium"


@both_backends
@live_or_dumped
@pytest.mark.parametrize("odd", range(3))
def test_the_rank_that_calls_in_another_group(make, backend, odd):
    calls = [[done(4), call(1, group="eval")] if rank == odd else [done(4), call(5)] for rank in range(3)]
    assert gist(make(*calls, backend=backend, groups={"eval": range(3)})) == ("rank_mismatch", odd)


@both_backends
def test_a_cycle_across_groups_is_shown_whole(backend):
    verdict = hangdoctor.diagnose(ranks(*([call(1, group=name)] for name in "abc"), backend=backend, groups=PAIRS))
    assert (verdict.cause, sorted(row.group for row in verdict.collectives)) == ("rank_mismatch", ["a", "b", "c"])


CROSSED = [call(1, group="c"), call(5)], [call(5)], [call(5), call(1, group="c")]


def test_two_groups_queued_in_opposite_orders_stop_a_gpu_but_not_gloo():
    assert gist(ranks(*CROSSED, groups=PAIRS)) == ("rank_mismatch", 0)
    assert gist(ranks(*CROSSED, groups=PAIRS, backend="gloo")) == ("transport", None)


def test_opposite_orders_are_harmless_while_a_member_is_still_to_come():
    calls = CROSSED[0], [done(4)], CROSSED[2]
    assert hangdoctor.diagnose(ranks(*calls, groups=PAIRS, threads={1: WORKS})).state == "progressing"
    assert gist(ranks(*calls, groups=PAIRS, threads={1: ON_A_SOCKET})) == ("socket_wait", 1)


@both_backends
def test_a_late_rank_leads_on_to_its_own_stall(backend):
    calls = [call(1, group="a")], [call(1, group="b")], [done(4)]
    verdict = hangdoctor.diagnose(ranks(*calls, backend=backend, groups=PAIRS, threads={2: ON_A_SOCKET}))
    assert (verdict.waits_in, verdict.cause, verdict.culprit.rank) == ("collective", "socket_wait", 2)
    assert [link.who for link in verdict.chain[:3]] == ["rank 0", "rank 1", "rank 2"]
    assert verdict.stalled_s < 250, "it may have worked for most of the time that the others have waited"


def test_a_wait_that_no_stack_explains_may_be_for_the_pending_call():
    threads = dict.fromkeys(range(3), waiter(call=FUTEX))
    verdict = hangdoctor.diagnose(ranks([call(5)], [call(5, "barrier")], [call(5)], threads=threads))
    assert (verdict.cause, verdict.culprit.rank, verdict.confidence) == ("rank_mismatch", 1, "medium")
    assert hangdoctor.diagnose(ranks([call(5)], [done(4)], threads=threads | {1: WORKS})).state == "progressing"


def test_calls_that_differ_need_no_native_stack_or_gpu_reading():
    capture = ranks([call(5)], [call(5, "barrier")], [call(5)], threads=dict.fromkeys(range(3), SPINS))
    assert (hangdoctor.diagnose(capture).state, *gist(capture)) == ("hung", "rank_mismatch", 1)


def test_a_late_rank_that_waits_for_its_own_gpu():
    assert gist(ranks([call(5)], [done(4)], [call(5)])) == ("gpu_kernel", 1)


@pytest.mark.parametrize(("backend", "proven"), [("gloo", True), ("nccl", False)])
def test_a_member_that_has_ended(backend, proven):
    capture = ranks([call(5)], [call(5)], None, backend=backend, record={2: {"exit": Exit(1)}})
    assert gist(capture) == ("rank_exited", 2) and hangdoctor.diagnose(capture).proven == proven


def test_a_rank_that_has_ended_is_nothing_to_a_group_without_it():
    capture = ranks(
        [call(1, group="a")], [done(4)], None, groups=PAIRS, threads={1: WORKS}, record={2: {"exit": Exit(0)}}
    )
    assert hangdoctor.diagnose(capture).state == "progressing"


def test_a_stopped_member_holds_up_a_call_that_it_has_made():
    assert gist(ranks([call(5)], [call(5)], record={1: {"sample": {"state": "T"}}})) == ("stopped", 1)


@live_or_dumped
def test_the_rank_that_has_not_finished_what_its_peers_have(make):
    assert gist(make([call(9)], [call(5), call(9)], [call(9)])) == ("unknown", 1)


@both_backends
def test_a_broken_link_may_let_some_ranks_finish_the_call_under_way(backend):
    assert gist(ranks([done(5), call(6)], [call(5)], backend=backend)) == ("transport", None)


def test_the_gpu_that_has_not_begun_what_the_others_have():
    assert gist(ranks([call(5, started=True)], [call(5)], [call(5, started=True)])) == ("gpu_kernel", 1)


def test_in_dumps_of_active_entries_a_rank_that_is_further_on_is_not_absent():
    behind, ahead = [call(1, group="a", order=10), call(5, order=11)], [call(9, order=30)]
    assert gist(dumps(behind, ahead, groups={"a": (0, 1)}))[0] == "unknown"


@pytest.mark.parametrize(
    ("capture", "words"),
    [
        (ranks([call(5)], [call(5)], None), "no record of it from rank 2"),
        (ranks([call(5)], [call(5)], [call(5)], seen=[0, 1]), "no record of it from rank 2"),
        (dumps([call(5)], [call(5)], None), "no record of it from rank 2"),
        (ranks(None, None), "their records could not be read"),
        (ranks([], []), "Flight Recorder is off"),
        (ranks([], [], backend="nccl2"), "nccl2 backend has kept no records"),
        (ranks([done(5)], [done(5)]), "a call that torch does not record"),
        (ranks(*[{"enqueued": 5, "completed": 4, "last_operation": "ALLREDUCE"}] * 2), "only counters"),
        (ranks([call(5)], {"enqueued": 5, "completed": 4}), "only counters"),
    ],
)
def test_transport_needs_every_members_record(capture, words):
    assert gist(capture) == ("unknown", None) and words in said(capture)


def test_a_rank_of_which_only_another_backend_was_read_is_not_absent():
    capture = ranks([call(5)], [done(2)])
    (host,) = capture.snapshots
    first, second = host.flight_records
    second = replace(second, entries=(replace(second.entries[0], backend="gloo"),))
    capture = replace(capture, snapshots=(replace(host, flight_records=(first, second)),))
    assert gist(capture) == ("unknown", None) and "no record of it from rank 1" in said(capture)


def test_without_records_the_stacks_still_tell_and_it_says_so():
    threads = {1: waiter("barrier torch/distributed/distributed_c10d.py", line=2, call=FUTEX)}
    capture = ranks([], [], [], backend="nccl2", threads=threads)
    assert gist(capture) == ("rank_mismatch", 1) and "by their stacks alone: torch's nccl2" in said(capture)


def counted(enqueued, completed, operation="ALLREDUCE"):
    return {"enqueued": enqueued, "completed": completed, "last_operation": operation}


def test_counters_name_a_late_rank_and_a_last_call_that_differs():
    assert gist(ranks(counted(7, 4), counted(4, 4), threads={1: ON_A_SOCKET})) == ("socket_wait", 1)
    verdict = hangdoctor.diagnose(ranks(counted(5, 4), counted(5, 4, "BROADCAST"), counted(5, 4)))
    assert (verdict.cause, verdict.culprit.rank, verdict.confidence) == ("rank_mismatch", 1, "medium")


@pytest.mark.parametrize("other", [counted(7, 4, "BROADCAST"), counted(9, 8), counted(2, 5), counted(5, 4, "SEND")])
def test_counters_that_do_not_stand_at_one_call_prove_nothing(other):
    assert gist(ranks(counted(5, 4), other, counted(5, 4)))[0] == "unknown"


@live_or_dumped
@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ([call(1, "recv 0<-1")], [call(1, "recv 1<-0")], "rank_mismatch"),
        ([call(1, "send 0->1"), call(2, "recv 0<-1")], [call(1, "send 1->0"), call(2, "recv 1<-0")], "rank_mismatch"),
        ([call(1, "send 0->1")], [call(4, "recv 1<-0", (9,))], "rank_mismatch"),
        ([call(1, "send 0->1")], [call(5)], "rank_mismatch"),
        ([call(1, "send 0->1")], [call(4, "recv 1<-0")], "transport"),
    ],
    ids=["both receive", "both send first", "another size", "a collective instead", "they match"],
)
def test_sends_and_receives(make, first, second, cause):
    assert gist(make(first, second))[0] == cause


def test_a_transfer_is_in_its_groups_own_numbers():
    assert gist(dumps([done(4)], [call(1, "recv 0<-1", group="b")], [done(4)], groups=PAIRS)) == ("unknown", 2)


def test_a_batch_whose_other_half_is_through_is_no_cycle():
    batch = [call(1, "send 0->1", order=1), call(1, "recv 0<-2", order=1)]
    capture = ranks(batch, [call(1, group="a")], [done(4)], groups=PAIRS, threads={2: ON_A_SOCKET})
    assert gist(capture) == ("socket_wait", 2)


def completing(capture, counts):
    def change(old):
        return replace(
            old, samples=tuple(replace(sample, completed_collectives=counts[sample.index]) for sample in old.samples)
        )

    return each_process(capture, change)


@pytest.mark.parametrize(("counts", "state"), [(range(SAMPLES), "progressing"), ([3, 4, 4, 4, 4], "hung")])
def test_collectives_that_complete_are_progress(counts, state):
    assert hangdoctor.diagnose(completing(ranks([call(5)], [call(5)]), counts)).state == state


def test_a_heartbeats_collectives_are_not_the_main_threads_progress():
    capture = ranks(*[[call(5), done(90, group="beat", age_s=0.5, thread=7)]] * 2, groups={"beat": (0, 1)})
    (host,) = capture.snapshots
    stacks = (*host.stacks, (replace(host.stacks[0][0], function="_bootstrap", file="threading.py"),))

    def with_heartbeat(old):
        asleep = (
            replace(sample, stack=len(host.stacks), native=None, state="S", cpu_s=0)
            for sample in old.threads[0].samples
        )
        beat = replace(old.threads[0], tid=old.pid + 100, ident=7, main=False, samples=tuple(asleep))
        return replace(old, threads=(*old.threads, beat))

    capture = each_process(replace(capture, snapshots=(replace(host, stacks=stacks),)), with_heartbeat)
    assert hangdoctor.diagnose(completing(capture, range(SAMPLES))).state == "hung"


def test_the_job_has_stood_since_its_last_call_and_ends_at_the_first_timeout():
    verdict = hangdoctor.diagnose(ranks([call(5, "barrier")], *[[call(5, age_s=200.0), call(6, age_s=90.0)]] * 2))
    assert (verdict.stalled_s, verdict.confidence) == (90, "high")
    assert [(collective.pending_s, collective.timeout_in_s) for collective in verdict.collectives] == [(250, 350)]


def test_the_rank_that_torch_holds_outranks_the_environments():
    capture = each_process(
        ranks([call(5)], [call(5)], [call(5, "barrier")]), lambda old: replace(old, environment={"RANK": "0"})
    )
    assert gist(capture) == ("rank_mismatch", 2)


def logged(*lines):
    return job(live=False, log=lines)


def timed_out(rank, group, number):
    work = f"Watchdog caught collective operation timeout: WorkNCCL(SeqNum={number}, OpType=ALLREDUCE)"
    counts = f"last enqueued work: {number}, last completed work: {number - 1}"
    return f"[rank{rank}]: [Rank 0] {work}", f"[rank{rank}]: [PG ID 3 PG GUID {group} Rank 0] {counts}"


@pytest.mark.parametrize(("group", "count", "blamed"), [("0", 8, 2), ("0", 5, 2), ("7", 8, None), ("7", 5, None)])
def test_a_dump_signals_counts_are_the_default_groups(group, count, blamed):
    counts = f"Last enqueued NCCL work: {count}, last completed NCCL work: {count}."
    signal = f"[rank2]: [PG ID 0 PG GUID 0(default_pg) Rank 2] {counts}"
    assert gist(logged(*timed_out(0, group, 9), *timed_out(1, group, 9), signal)) == ("unknown", blamed)


def asked(*replies):
    ras = tuple(RasCommunicator("ab", 8, counts=reply) for reply in replies)
    return job(live=False, ras=ras)


BEHIND = RasCount("AllReduce", 900, 7), RasCount("AllReduce", 899, 1, (5,))


def ahead(rank):
    return RasCount("Broadcast", 12, 7), RasCount("Broadcast", 13, 1, (rank,))


@pytest.mark.parametrize(
    ("capture", "expected"),
    [
        (asked(BEHIND), ("unknown", 5)),
        (asked((*ahead(0), *BEHIND)), ("unknown", 5)),
        (asked((*ahead(5), *BEHIND)), ("rank_mismatch", 5)),
        (asked(ahead(0)), ("unknown", None)),
        (asked(ahead(0), BEHIND), ("unknown", None)),
    ],
    ids=["behind", "another is ahead", "called another operation", "most are behind", "counts move"],
)
def test_ras(capture, expected):
    assert gist(capture) == expected


def test_where_all_wait_for_their_gpus_ras_names_the_one_that_is_behind():
    assert gist(ranks(*[None] * 8, ras=(RasCommunicator("ab", 8, counts=BEHIND),))) == ("unknown", 5)


def test_two_jobs_under_one_script_are_not_compared_with_each_other():
    (first,), (second,) = (ranks([last], [last]).snapshots for last in (call(5), call(5, "barrier")))
    moved = {"MASTER_PORT": "2"}
    both = replace(
        first,
        processes=(
            *first.processes,
            *(replace(proc, pid=proc.pid + 5, environment=proc.environment | moved) for proc in second.processes),
        ),
        flight_records=(
            *first.flight_records,
            *(replace(record, pid=record.pid + 5) for record in second.flight_records),
        ),
    )
    assert gist(replace(job(process(1)), snapshots=(both,))) == ("transport", None)
