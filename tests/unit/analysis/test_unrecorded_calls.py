"""Records that mislead: entries that never finish, calls that leave none, and RAS's many communicators."""

import pytest
from msgspec.structs import replace

import hangdoctor
from hangdoctor.model import RasCommunicator, RasCount, RasRank
from tests.unit.analysis.test_communicators import WORKS, gist, said
from tests.unit.gpu_jobs import IN_CUDA, ON_A_SOCKET
from tests.unit.jobs import job, process, waiter
from tests.unit.nccl_jobs import at_step
from tests.unit.recorded_jobs import call, done, dumps, ranks

LATE_FOR_RANK_0 = [call(1, group="a")], [done(4)], [done(4)]


@pytest.mark.parametrize(
    ("third", "expected"),
    [
        (ON_A_SOCKET, ("hung", "socket_wait", 2)),
        (WORKS, ("progressing", None, None)),
        (IN_CUDA, ("hung", "gpu_kernel", 1)),
    ],
    ids=["it is stuck", "it works", "it waits too"],
)
def test_a_rank_outside_communication_outranks_a_guess_at_a_kernel(third, expected):
    capture = ranks(*LATE_FOR_RANK_0, groups={"a": (0, 1)}, threads={2: third})
    assert gist(capture) == expected and "reset" not in said(capture)


def captured(rank):
    """A batch of a send and a receive, which torch recorded while a CUDA graph was captured."""
    return [call(1, f"send {rank}->{1 - rank}", order=2), call(1, f"recv {rank}<-{1 - rank}", order=2)]


@pytest.mark.parametrize("make", [ranks, dumps])
def test_a_captured_transfer_does_not_hide_a_later_mismatch(make):
    capture = make(*([*captured(rank), call(5, shape=(8 + rank,), order=3)] for rank in range(2)))
    verdict = hangdoctor.diagnose(capture)
    assert (verdict.cause, [row.sequence for row in verdict.collectives]) == ("rank_mismatch", [5])


def test_a_transfer_is_passed_over_once_a_later_call_has_finished():
    calls = [*captured(0), done(5, order=3), call(6, order=4)], [*captured(1), done(5, order=3)]
    verdict = hangdoctor.diagnose(ranks(*calls, threads={1: ON_A_SOCKET}))
    assert [link.who for link in verdict.chain[:2]] == ["rank 0", "rank 1"]
    assert (verdict.cause, [row.sequence for row in verdict.collectives]) == ("socket_wait", [6])


@pytest.mark.parametrize(
    ("last", "cause"), [("ALLREDUCE", "unknown"), ("COALESCED", "transport"), ("RECV", "transport")]
)
def test_a_transfer_is_passed_over_if_the_counters_show_nothing_outstanding(last, cause):
    (host,) = (capture := ranks(captured(0), captured(1))).snapshots
    counters = {"enqueued": 4, "completed": 4, "last_operation": last}
    records = (replace(r, process_groups=(replace(r.process_groups[0], **counters),)) for r in host.flight_records)
    assert gist(replace(capture, snapshots=(replace(host, flight_records=tuple(records)),)))[1] == cause


def test_a_receive_that_nobody_has_sent_stays_pending_whatever_finishes_later():
    capture = ranks([call(1, "recv 0<-1"), done(5)], [done(5)], threads={1: ON_A_SOCKET})
    assert [row.sequence for row in hangdoctor.diagnose(capture).collectives] == [None]


@pytest.mark.parametrize("make", [ranks, dumps])
@pytest.mark.parametrize(
    ("operation", "expected"), [("broadcast", ("rank_mismatch", 1)), ("all_reduce", ("transport", None))]
)
def test_a_call_that_an_error_left_pending_does_not_hide_the_next(make, operation, expected):
    usual = [done(3), call(4)]
    assert gist(make(usual, [call(3), call(4, operation)], usual))[1:] == expected


def test_torchs_line_after_an_error_is_not_called_a_timeout():
    assert "failed or timed out" in said(job(live=False, log=["failure detected by watchdog at work sequence id: 4"]))


WORLD = RasCommunicator("aa", 4, tuple(RasRank(rank, "10.0.0.1", 70 + rank) for rank in range(4)))


def behind(name, pids, listed=True):
    """A reply in which the last of these processes lacks an all-gather."""
    members, last = tuple(RasRank(rank, "10.0.0.1", pid) for rank, pid in enumerate(pids)), len(pids) - 1
    counts = RasCount("AllGather", 3, 1, (last,)), RasCount("AllGather", 4, last, tuple(range(last)) if listed else ())
    return RasCommunicator(name, len(pids), members if listed else members[-1:], counts)


@pytest.mark.parametrize(
    ("replies", "rank", "pid"),
    [
        ((WORLD, behind("bb", (70, 71, 72, 73))), 3, 73),
        ((WORLD, behind("bb", (73, 70, 71))), 1, 71),
        ((replace(WORLD, ranks=()), behind("bb", (73, 70, 71), listed=False)), None, 71),
    ],
    ids=["as large", "smaller", "its number in the job is not given"],
)
def test_ras_counts_are_compared_in_every_communicator(replies, rank, pid):
    culprit = hangdoctor.diagnose(job(live=False, ras=replies)).culprit
    assert (culprit.rank, culprit.pid) == (rank, pid)


def test_ras_shows_a_skip_among_ranks_that_wait_in_one_step():
    capture = ranks(*[None] * 4, ras=(WORLD, behind("bb", (70, 71, 72, 73))))
    assert gist(at_step(capture, 3, 3, 3, 3))[1:] == ("rank_mismatch", 3)


def test_a_rank_that_ras_cannot_reach_may_only_be_stopped():
    silent = RasCommunicator("bb", 2, (RasRank(1, "10.0.0.1", 72, missing=True),))
    capture = job(live=False, ras=(WORLD, silent))
    assert gist(capture)[2] == 2
    assert "stopped or gone" in said(capture) and "cannot be saved" not in said(capture)


@pytest.mark.parametrize(
    ("frame", "is_advised"),
    [
        ("all_reduce torch/distributed/distributed_c10d.py", True),
        ("all_reduce vllm/distributed/device_communicators/pynccl.py", False),
        ("replay torch/cuda/graphs.py", False),
        ("_value jax/_src/array.py", False),
    ],
)
def test_a_paste_gets_the_recorder_advised_only_for_a_call_that_it_can_see(frame, is_advised):
    frames = "_call_impl torch/nn/modules/module.py", frame
    waiting = waiter(*frames, state="R", native=["cuStreamSynchronize libcuda.so.1"])
    capture = job(*(process(10 + rank, waiting, rank=(rank, 2)) for rank in range(2)), live=False)
    assert ("TORCH_NCCL_TRACE_BUFFER_SIZE" in said(capture)) == is_advised


@pytest.mark.parametrize(("enqueued", "is_advised"), [(7, True), (4, False)])
def test_a_live_job_gets_it_only_if_torch_has_a_call_outstanding(enqueued, is_advised):
    capture = ranks(*[{"enqueued": enqueued, "completed": 4, "last_operation": "ALLREDUCE"}] * 2)
    assert ("TORCH_NCCL_TRACE_BUFFER_SIZE" in said(capture)) == is_advised
