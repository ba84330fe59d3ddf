"""What NCCL's own communicators add to the comparison of collectives, and the healthy jobs that look alike."""

import pytest
from msgspec.structs import replace

import hangdoctor
from hangdoctor.model import Exit, as_runs
from hangdoctor.model.communicators import MemberAddress
from hangdoctor.observe.files.sources import describe_lines
from tests.unit.gpu_jobs import ON_A_SOCKET, SPINS
from tests.unit.jobs import on, waiter
from tests.unit.nccl_jobs import (
    FORMS,
    SKIPS,
    at_step,
    changed,
    engine,
    forming,
    on_own_hosts,
    one_process,
    part,
    recv,
    ring,
    send,
    with_communicators,
)
from tests.unit.recorded_jobs import FILE, call, done, ranks

WORKS = waiter(line=9, state="R", counts=True)
LISTENS = waiter(call=on("accept"))
FIVE, SIX = [part(AllReduce=5)], [part(AllReduce=6)]
any_rank = pytest.mark.parametrize("odd", range(3))


def gist(capture):
    verdict = hangdoctor.diagnose(capture)
    return verdict.state, verdict.cause, verdict.culprit.rank


def said(capture):
    verdict = hangdoctor.diagnose(capture)
    return " / ".join([verdict.summary, *(line.text for line in (*verdict.evidence, *verdict.advice))])


def one_differs(odd, own, usual):
    return [own if rank == odd else usual for rank in range(3)]


@any_rank
@pytest.mark.parametrize("spread", [lambda capture: capture, on_own_hosts], ids=["one host", "three hosts"])
def test_the_rank_that_has_launched_less_leads_on_to_its_own_stall(odd, spread):
    verdict = hangdoctor.diagnose(spread(engine(*one_differs(odd, FIVE, SIX), threads={odd: ON_A_SOCKET})))
    assert (verdict.state, verdict.waits_in, verdict.cause) == ("hung", "collective", "socket_wait")
    assert (verdict.culprit.rank, verdict.culprit.pid) == (odd, 10 + odd)
    assert [(row.read_from, row.sequence) for row in verdict.collectives] == [("communicators", 6)]


def test_a_wrappers_synchronize_is_a_wait_for_the_gpu_and_not_a_collective_of_its_own():
    in_wrapper = waiter("synchronize engine/pynccl.py", state="R", native=["cuStreamSynchronize libcuda.so.1"])
    assert gist(engine(SIX, FIVE, SIX, threads=dict.fromkeys(range(3), in_wrapper))) == ("hung", "gpu_kernel", 1)


def test_a_late_rank_that_works_is_no_hang():
    assert gist(engine(SIX, FIVE, SIX, threads={1: WORKS}))[0] == "progressing"


def test_counts_that_differ_mean_nothing_while_no_rank_waits():
    unlike = [part(AllReduce=5, Broadcast=1)]
    assert gist(engine(SIX, unlike, SIX, threads=dict.fromkeys(range(3), LISTENS)))[0] == "idle"


@pytest.mark.parametrize(
    ("behind", "ahead", "release"),
    [
        ({"unnamed_launches": (0, 5)}, {"unnamed_launches": (0, 6)}, "2.40.1"),
        ({"total": 5}, {"total": 6}, "2.25.1"),
    ],
    ids=["counts without names", "one total"],
)
def test_what_other_releases_count(behind, ahead, release):
    late, usual = ([changed(part(), launches=None, **fields)] for fields in (behind, ahead))
    capture = engine(usual, late, usual, record={rank: {"nccl": release} for rank in range(3)})
    assert gist(capture) == ("hung", "gpu_kernel", 1)


def test_a_total_that_leaves_calls_out_is_not_compared():
    late, usual = ([changed(part(), launches=None, total=total)] for total in (0, 6))
    assert gist(engine(usual, late, usual)) == ("hung", "unknown", None)


@any_rank
@pytest.mark.parametrize(
    ("own", "usual"),
    [
        (part(AllReduce=5, Broadcast=1), part(AllReduce=6)),
        (part(AllReduce=6, last=[("AllReduce", 5000)]), part(AllReduce=6, last=[("AllReduce", 4096)] * 3)),
        (
            part(AllReduce=6, last=[("AllReduce", 8)]),
            part(AllReduce=6, AllGather=1, last=[("AllGather", 8), ("AllReduce", 8)]),
        ),
        (
            part(AllReduce=5, transfers=[recv(0)]),
            part(AllReduce=5, AllGather=1, transfers=[recv(0, operation="AllGather")]),
        ),
    ],
    ids=["another operation", "another size", "a skip, by the last calls", "a skip, by the transfers"],
)
def test_the_rank_whose_call_differs(odd, own, usual):
    verdict = hangdoctor.diagnose(engine(*one_differs(odd, [own], [usual])))
    assert (verdict.state, verdict.cause, verdict.culprit.rank) == ("hung", "rank_mismatch", odd)
    assert (verdict.certificate, verdict.proven) == ("open", False), "a graph's replay is in no count"


def test_sizes_that_only_some_ranks_still_have_are_no_difference():
    with_sizes = [part(AllReduce=6, last=[("AllReduce", 8)])]
    assert gist(engine(with_sizes, SIX, FIVE, threads={2: ON_A_SOCKET})) == ("hung", "socket_wait", 2)


def test_a_rank_that_is_several_calls_ahead_is_no_mismatch():
    far = [part(AllReduce=7, AllGather=2)]
    assert gist(engine(far, SIX, FIVE, threads={2: ON_A_SOCKET})) == ("hung", "socket_wait", 2)


def test_a_skip_shows_in_one_communicator_of_several():
    capture = at_step(engine(*SKIPS), 3, 3, 3)
    assert gist(capture) == ("hung", "rank_mismatch", 2) and "AllGather" in said(capture)


@pytest.mark.parametrize(("elsewhere", "cause"), [(4, "rank_mismatch"), (1, "gpu_kernel")], ids=["in use", "idle"])
def test_without_a_step_a_communicator_in_which_the_ranks_are_level_shows_the_skip(elsewhere, cause):
    capture = engine(*([part(AllReduce=elsewhere), experts] for _, experts in SKIPS))
    assert gist(capture) == ("hung", cause, 2) and "TORCH_" not in said(capture)


def test_a_rank_that_is_a_step_behind_has_skipped_nothing_and_its_gpu_is_not_to_be_reset():
    capture = at_step(engine(*SKIPS), 3, 3, 2)
    assert gist(capture) == ("hung", "gpu_kernel", 2) and "reset" not in said(capture)


def test_ranks_that_call_in_different_communicators():
    usual, odd = [part(AllReduce=6), part("bb", AllReduce=2)], [part(AllReduce=5), part("bb", AllReduce=3)]
    assert gist(engine(usual, usual, odd)) == ("hung", "rank_mismatch", 2)


def test_a_small_communicators_ranks_get_their_numbers_in_the_job():
    world = part(AllReduce=1)
    first, second = ([world, part("bb", among=(3, 1), AllReduce=count)] for count in (5, 6))
    threads = {0: LISTENS, 2: LISTENS, 1: ON_A_SOCKET}
    assert gist(engine([world], first, [world], second, threads=threads)) == ("hung", "socket_wait", 1)


def test_without_a_communicator_of_all_ranks_the_processes_are_counted_off():
    replicas = [
        [part(name, among=among, AllReduce=5)] for name, among in (("aa", (0, 1)), ("bb", (2, 3))) for _ in among
    ]
    replicas[2] = [part("bb", among=(2, 3), AllReduce=6)]
    verdict = hangdoctor.diagnose(engine(*replicas, threads={0: LISTENS, 1: LISTENS, 3: ON_A_SOCKET}))
    assert (verdict.cause, verdict.culprit.rank, verdict.culprit.pid) == ("socket_wait", 3, 13)


def test_a_variable_outranks_nccls_number():
    record = {rank: {"environment": {"RANK": str(4 + rank)}} for rank in range(3)}
    assert gist(engine(SIX, FIVE, SIX, threads={1: ON_A_SOCKET}, record=record)) == ("hung", "socket_wait", 5)


@pytest.mark.parametrize("thread", [None, SPINS], ids=["in CUDA", "with no native stack"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (part(AllReduce=4), part(AllReduce=5)),
        (changed(part(AllReduce=5), total=8), changed(part(AllReduce=5), total=9)),
        (part(AllReduce=5, transfers=[recv(0, 1)]), part(AllReduce=5, transfers=[recv(0, 2)])),
    ],
    ids=["launches", "replays of a graph", "a slow link"],
)
def test_counts_that_rise_are_progress(thread, before, after):
    threads = {1: thread} if thread else {}
    assert gist(engine(FIVE, [after], SIX, earlier={1: [before]}, threads=threads))[0] == "progressing"
    assert gist(engine(FIVE, [after], SIX, threads=threads))[0] != "progressing"


def test_counts_that_were_read_only_later_have_not_risen():
    unread = [changed(part(), launches=None, total=None, transfers=None)]
    assert gist(engine(FIVE, FIVE, earlier={1: unread}))[0] == "hung"


@pytest.mark.parametrize(("last", "cause"), [([("AllReduce", 8)], "transport"), (None, "unknown")])
def test_over_nvlink_no_rank_is_blamed_and_the_report_says_why(last, cause):
    capture = engine(*[[part(AllReduce=5, last=last)]] * 3)
    assert gist(capture) == ("hung", cause, None)
    assert "over NVLink" in said(capture) and "reset" not in said(capture) and "--ask-nccl" not in said(capture)


@pytest.mark.parametrize(("body", "state"), [("graph.replay()", "unknown"), ("graph.replay(); step += 1", "hung")])
def test_a_loop_of_replays_is_hung_only_if_it_would_have_shown_progress(body, state):
    sources = tuple(describe_lines(FILE, f"while True:\n    {body}\n    stream.synchronize()", {3}))
    in_the_loop = waiter(line=3, state="R", native=["cuStreamSynchronize libcuda.so.1"])
    capture = engine(FIVE, FIVE, threads=dict.fromkeys(range(2), in_the_loop), sources=sources)
    assert gist(capture)[::2] == (state, None)
    assert ("would look the same in a healthy job" in said(capture)) == (state == "unknown")


def test_a_graph_that_one_rank_has_not_replayed_shows_on_the_network():
    replays = [changed(part(AllReduce=1, transfers=[recv(1, number=8)]), total=9)]
    late = [changed(part(AllReduce=1), total=8)]
    verdict = hangdoctor.diagnose(engine(replays, late, threads={1: ON_A_SOCKET}))
    assert (verdict.cause, verdict.culprit.rank, verdict.collectives[0].calls[-1].state) == (
        "socket_wait",
        1,
        "not_called",
    )


def message(transfer, *arguments):
    return transfer(*arguments, operation="SendRecv")


@pytest.mark.parametrize(("receive_waits_for", "send_waits_for"), [("network", "gpu"), ("gpu", "network")])
def test_two_ranks_that_both_begin_with_the_same_half(receive_waits_for, send_waits_for):
    pair = [
        [part(transfers=[message(recv, p, 0, receive_waits_for), message(send, p, 0, send_waits_for)])] for p in (1, 0)
    ]
    assert gist(engine(*pair, [part()], threads={2: LISTENS})) == ("hung", "rank_mismatch", 0)


def test_a_receive_leads_to_its_sender_and_not_to_a_bystander():
    capture = engine([part(transfers=[message(recv, 2)])], [part()], [part()], threads={1: LISTENS, 2: ON_A_SOCKET})
    assert gist(capture) == ("hung", "socket_wait", 2)


@any_rank
def test_the_gpu_that_leaves_its_data_untouched(odd):
    members = ring(3)
    members[odd] = [part(AllReduce=5, transfers=[send((odd + 1) % 3, 0), recv((odd - 1) % 3, 2, "gpu")])]
    assert gist(engine(*members)) == ("hung", "gpu_kernel", odd) and "reset" not in said(engine(*members))


@pytest.mark.parametrize("error", [0, 6])
def test_a_dead_rank_comes_before_the_errors_that_it_causes(error):
    others = [part(AllReduce=6, error=error)]
    capture = engine(others, None, others, record={1: {"exit": Exit(-9), "environment": {}}})
    assert gist(capture) == ("hung", "rank_exited", 1)


@pytest.mark.parametrize(("address", "expected"), [("10.0.0.1", ("rank_exited", 0)), ("10.0.0.2", ("unknown", None))])
def test_a_rank_that_is_not_there_is_gone_only_if_it_was_on_this_host(address, expected):
    addresses = MemberAddress("aa", address, as_runs([0])), MemberAddress("aa", "10.0.0.1", as_runs([1, 2]))
    assert gist(engine(*ring(3), seen=[1, 2], member_addresses=addresses))[1:] == expected


@pytest.mark.parametrize(
    ("failure", "cause", "words"),
    [
        ({"error": 2}, "transport", "ncclSystemError"),
        ({"error": 5}, "rank_mismatch", "ncclInvalidUsage"),
        ({"error": 6}, "transport", "a peer has exited"),
        ({"aborted": True}, "rank_exited", "has aborted"),
    ],
)
def test_a_failure_is_reported_and_then_no_link(failure, cause, words):
    members = ring(3, cut=1)
    members[0] = [changed(members[0][0], **failure)]
    capture = engine(*members)
    assert gist(capture) == ("hung", cause, 0)
    assert words in said(capture) and "does not reach" not in said(capture)


def test_a_rank_that_has_destroyed_its_communicator_keeps_its_number():
    capture = engine(SIX, [], SIX, threads={1: ON_A_SOCKET})
    assert gist(capture) == ("hung", "socket_wait", 1) and "may have aborted or destroyed it" in said(capture)


@pytest.mark.parametrize(
    ("second", "cause"),
    [(part(AllReduce=5), "rank_mismatch"), (part(AllReduce=5, Reduce=1), "rank_mismatch"), (SIX[0], "gpu_kernel")],
    ids=["a call less", "another call", "the same calls"],
)
def test_the_gpus_of_one_process_are_compared_too(second, cause):
    capture = one_process(*SIX, second, *SIX)
    assert gist(capture) == ("hung", cause, None) and "reset" not in said(capture)
    assert ("rank 1 of NCCL communicator aa" in said(capture)) == (cause == "rank_mismatch")


def test_a_rank_that_has_not_come_to_form_the_communicator():
    verdict = hangdoctor.diagnose(engine([forming()], [], [forming()], threads={0: FORMS, 1: ON_A_SOCKET, 2: FORMS}))
    assert (verdict.waits_in, verdict.cause, verdict.culprit.rank) == ("collective", "socket_wait", 1)


@pytest.mark.parametrize("thread", [FORMS, SPINS], ids=["by its stack", "with no native stack"])
def test_a_communicator_that_lacks_a_rank_is_a_rendezvous(thread):
    capture = engine(*[[forming()]] * 3, seen=[0, 1], threads=dict.fromkeys(range(3), thread))
    assert gist(capture) == ("hung", "rendezvous", 2)


def test_a_call_past_torch_leads_on_from_one_that_torch_has_recorded():
    capture = ranks([call(1, group="a")], [done(4)], [done(4)], groups={"a": (0, 1)}, threads={2: ON_A_SOCKET})
    capture = with_communicators(capture, [], *([part(among=(1, 2), AllReduce=count)] for count in (6, 5)))
    verdict = hangdoctor.diagnose(capture)
    assert [(link.who, link.observed) for link in verdict.chain[:3]] == [(f"rank {rank}", True) for rank in range(3)]
    assert [row.read_from for row in verdict.collectives] == ["memory", "communicators"]


def test_torchs_own_call_is_shown_once_and_by_its_record():
    capture = with_communicators(ranks([call(5)], [done(4)], threads={1: ON_A_SOCKET}), SIX, FIVE)
    assert [row.read_from for row in hangdoctor.diagnose(capture).collectives] == ["memory"]


def test_an_old_call_of_torchs_does_not_date_a_stall_in_nccl():
    capture = with_communicators(ranks([done(4)], [done(4)], threads={1: ON_A_SOCKET}), SIX, FIVE)
    assert hangdoctor.diagnose(replace(capture, timeout_s=60)).state == "unknown"
    capture = with_communicators(ranks(*[[done(4)]] * 3), *ring(3, cut=1))
    assert hangdoctor.diagnose(replace(capture, timeout_s=60)).state == "unknown"
