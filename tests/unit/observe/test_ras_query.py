"""When NCCL's RAS service may be asked, and what is done about a rank that takes the connection and does not answer."""

import contextlib
import json
import socket

import pytest

from hangdoctor.model import Communicator, Gap, Process, ProcessSample, RasCommunicator, Snapshot
from hangdoctor.observe.collectives import ras_query

STATUS = json.dumps({"communicators": [{"hash": "0xab", "size": 2}]}).encode()


def rank(release, **fields):
    return Process(1, libraries=("libnccl.so.2",), nccl=release, **fields)


@pytest.fixture
def connections(monkeypatch):
    """Yield the far ends of the connections that are made. `answers` says for each whether its rank runs."""
    far_ends, answers = [], []

    def connect(address, timeout):
        near, far = socket.socketpair()
        far_ends.append(cleanup.enter_context(far))
        if answers.pop(0):
            far.sendall(b"SERVER PROTOCOL 2\nOK\nOK\n" + STATUS)
            far.shutdown(socket.SHUT_WR)
        near.settimeout(0.001)
        return near

    monkeypatch.setattr(ras_query, "_listener", lambda job: (1, "127.0.0.1:28028"))
    monkeypatch.setattr(ras_query, "in_network_of", lambda pid: contextlib.nullcontext())
    monkeypatch.setattr(ras_query.socket, "create_connection", connect)
    monkeypatch.setattr(ras_query.time, "sleep", lambda seconds: None)
    with contextlib.ExitStack() as cleanup:
        yield far_ends, answers


def ask(job):
    values = list(ras_query.ask(job, starting=False))
    replies = sum(isinstance(value, RasCommunicator) for value in values)
    return replies, [value.why for value in values if isinstance(value, Gap)]


@pytest.mark.parametrize(
    ("job", "refusal"),
    [
        ([rank("2.27.3")], "a query can crash NCCL 2.27.3"),
        ([rank("2.28.9")], "a query can crash NCCL 2.28.9"),
        ([rank("2.30.7"), rank("2.26.2")], "a query can crash NCCL 2.26.2"),
        ([rank("2.30.7"), rank(None)], "NCCL's version is unknown, and a query can crash some versions"),
        ([Process(1)], "NCCL's version is unknown, and a query can crash some versions"),
    ],
)
def test_no_connection_is_made_unless_every_release_is_safe(connections, job, refusal):
    assert ask(job) == (0, [refusal])
    assert connections[0] == []


@pytest.mark.parametrize("job", [[rank("2.29.2")], [rank("2.29.7"), rank(None, forked=True)], [rank("2.100.1")]])
def test_a_stopped_rank_gets_only_a_greeting_and_another_is_asked(connections, job):
    far_ends, answers = connections
    answers += [False, False, True, False, True]
    assert ask(job) == (2, [])
    assert [b"STATUS" in far.recv(1024) for far in far_ends] == [False, False, True, False, True]


def test_it_gives_up_where_every_rank_is_stopped(connections):
    connections[1].extend([False] * 8)
    assert ask([rank("2.30.7")]) == (0, ["no rank of this host answers"])


@pytest.mark.parametrize("forming", [False, True])
def test_a_communicator_in_memory_shows_a_start_that_no_stack_does(forming):
    sample = ProcessSample(communicators=(Communicator("ab", 0, 2, forming=forming),))
    assert ras_query.is_initialising(Snapshot(processes=(Process(1, samples=(sample,)),))) == forming
