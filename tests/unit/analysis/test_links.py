"""The link on which a collective is held up, from NCCL's steps and from the sockets."""

import pytest
from msgspec.structs import replace

import hangdoctor
from hangdoctor.model import as_runs
from hangdoctor.model.communicators import MemberAddress
from tests.unit.analysis.test_communicators import LISTENS, gist, message, said
from tests.unit.gpu_jobs import ON_A_SOCKET
from tests.unit.nccl_jobs import (
    connection,
    cut_sockets,
    engine,
    on_own_hosts,
    part,
    recv,
    ring,
    send,
    with_communicators,
)
from tests.unit.recorded_jobs import call, done, ranks

IN_ONE_CALL = [[call(5)]] * 3


@pytest.mark.parametrize("cut", range(3))
def test_steps_that_were_sent_and_not_received_name_the_link_and_its_hosts(cut):
    verdict, after = hangdoctor.diagnose(on_own_hosts(engine(*ring(3, cut)))), (cut + 1) % 3
    assert (verdict.cause, verdict.culprit.rank, verdict.culprit.host) == ("transport", cut, f"node{cut}")
    assert f"from rank {cut} on node{cut} does not reach rank {after} on node{after}" in verdict.summary
    assert verdict.certificate == "open", "a link may come back"


def test_ranks_that_only_wait_in_turn_name_no_link():
    assert gist(engine(*ring(3, last=[("AllReduce", 8)]))) == ("hung", "transport", None)


def test_a_link_is_named_under_torch_too():
    assert gist(with_communicators(ranks(*IN_ONE_CALL), *ring(3, cut=2))) == ("hung", "transport", 2)


def test_a_rank_that_got_through_and_waits_in_the_next_call_does_not_make_the_others_late():
    members = ring(3, cut=1)
    members[0] = [part(AllReduce=6, transfers=[send(1, number=5), recv(2, number=5)])]
    assert gist(engine(*members)) == ("hung", "transport", 1)


def test_steps_that_still_move_name_no_link():
    earlier = {2: [part(AllReduce=5, transfers=[send(0, 1), recv(1, 1)])]}
    assert gist(with_communicators(ranks(*IN_ONE_CALL), *ring(3, cut=1), earlier=earlier)) == (
        "progressing",
        None,
        None,
    )


def test_a_stopped_receiver_is_no_broken_link():
    assert gist(engine(*ring(3, cut=1), record={2: {"sample": {"state": "T"}}})) == ("hung", "stopped", 2)


def test_a_transfer_that_a_proxy_carries_for_another_rank_is_not_its_own():
    members = ring(3)
    members[1] = [part(AllReduce=5, transfers=[send(2, 6, "network", relayed=True), recv(0)])]
    assert gist(engine(*members))[2] is None


def test_the_host_that_all_broken_links_share_is_blamed():
    record = {rank: {"files": (connection(rank, 2, unsent=9, retries=5),)} for rank in (0, 1)}
    record[2] = {"files": (connection(2, 0), connection(2, 1))}
    capture = on_own_hosts(engine(*ring(3), record=record))
    assert gist(capture) == ("hung", "transport", 2) and "1 other link" in said(capture)


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize("calls", [IN_ONE_CALL, [[done(5), call(6)], [call(5)], [call(5)]], [[]] * 3])
def test_data_that_is_not_acknowledged_names_the_link(backend, calls):
    capture = ranks(*calls, backend=backend, record=cut_sockets(1, 2))
    assert gist(capture) == ("hung", "transport", 1)
    assert "10.0.0.1:40002 to 10.0.0.2:40001 has 4096 bytes unacknowledged after 5 retransmissions" in said(capture)


@pytest.mark.parametrize(("sender", "receiver"), [(1, 2), (2, 1)])
def test_the_direction_that_only_loses_its_acknowledgements_is_not_the_cut_one(sender, receiver):
    cut = connection(sender, receiver, sent=100, unsent=10, received=600, retries=5)
    sound = connection(receiver, sender, sent=100, unsent=500, received=100, retries=5)
    capture = ranks(*IN_ONE_CALL, backend="gloo", record={sender: {"files": (cut,)}, receiver: {"files": (sound,)}})
    assert gist(capture) == ("hung", "transport", sender) and "other link" not in said(capture)


@pytest.mark.parametrize("retries", [0, 1], ids=["the peer does not read", "one lost packet"])
def test_data_that_only_waits_in_a_socket_names_none(retries):
    assert gist(ranks(*IN_ONE_CALL, backend="gloo", record=cut_sockets(1, 2, retries))) == ("hung", "transport", None)


def test_a_rank_that_has_not_come_outranks_a_link():
    capture = ranks([done(4)], [call(5)], [call(5)], backend="gloo", threads={0: ON_A_SOCKET}, record=cut_sockets(1, 2))
    assert gist(capture) == ("hung", "socket_wait", 0)


def test_a_send_that_fitted_in_its_socket_is_not_missing():
    members = [part()], [part(transfers=[message(recv, 0)])]
    assert gist(engine(*members, threads={0: LISTENS}, record=cut_sockets(0, 1))) == ("hung", "transport", 0)


@pytest.mark.parametrize(
    ("port", "seen", "expected"),
    [(40001, [0, 1], ("transport", 1)), (443, [0, 1], ("unknown", None)), (40001, [0, 1, 2], ("transport", None))],
    ids=["a rank that was not read", "a server", "no rank is unread"],
)
def test_a_connection_to_a_process_that_was_not_read(port, seen, expected):
    file = connection(1, 9, unsent=4096, retries=5)
    file = replace(file, socket=replace(file.socket, peer=f"10.0.0.9:{port}"))
    assert gist(ranks(*IN_ONE_CALL, backend="gloo", seen=seen, record={1: {"files": (file,)}}))[1:] == expected


def test_the_unread_rank_that_is_waited_for_is_placed_but_not_blamed():
    addresses = MemberAddress("aa", "10.0.0.1", as_runs([0, 1])), MemberAddress("aa", "10.0.0.2", as_runs([2]))
    capture = engine(*ring(3), seen=[0, 1], member_addresses=addresses)
    assert gist(capture) == ("hung", "unknown", None)
    assert "rank 0 waits for data from rank 2 of communicator aa, at 10.0.0.2" in said(capture)
