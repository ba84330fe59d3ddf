"""Records of collectives: the Flight Recorder, NCCL's RAS service and torch's watchdog."""

import json
import pickle
import random
import sys

import pytest

from hangdoctor.formats.collectives.flight_entries import Outline, calls_of, shortlist, worth_keeping
from hangdoctor.formats.collectives.flight_recorder import parse_flight_record
from hangdoctor.formats.collectives.nccl_log import parse_timeouts
from hangdoctor.formats.collectives.ras_reply import parse_ras
from hangdoctor.model import RasCount, RasRank, as_runs
from tests.support.pastes import timeout_line


@pytest.mark.parametrize("encode", [pickle.dumps, lambda dump: json.dumps(dump).encode()], ids=["pickle", "JSON"])
def test_a_flight_record_keeps_the_entries_around_the_first_that_is_pending(encode):
    entries = [
        {"profiling_name": "nccl:all_reduce", "collective_seq_id": at, "state": "completed" if at < 100 else "started"}
        for at in range(200)
    ]
    dump = {"version": "2.10", "pg_config": {"0": {"ranks": "[0, 3]"}}, "entries": entries}
    record = parse_flight_record("trace_3", encode(dump))
    assert (record.rank, record.process_groups[0].members) == (3, ((0, 4, 3),))
    assert [call.sequence for call in record.entries] == [*range(94, 103), 199]
    assert next((call.sequence, call.operation) for call in record.entries if not call.finished) == (100, "all_reduce")


def batch(number, state, marked=False):
    """As torch 2.14 records batch_isend_irecv after collective 7."""
    numbers = {"collective_seq_id": 7, "p2p_seq_id": number}
    members = [
        {"profiling_name": f"nccl:{name}", "is_p2p": True, "input_sizes": [[4]], "state": "scheduled", **numbers}
        for name in ("send 0->1", "recv 0<-1")
    ]
    return [*members, {"profiling_name": "nccl:coalesced", "is_p2p": marked, "state": state, **numbers}]


def kept(entries, first_id=0):
    entries = [entry | {"record_id": at} for at, entry in enumerate(entries, first_id)]
    record = parse_flight_record("0", pickle.dumps({"version": "2.10", "pg_config": {}, "entries": entries}))
    return [(call.sequence, call.operation, call.finished) for call in record.entries]


@pytest.mark.parametrize("marked", [False, True])
def test_a_batch_has_finished_when_its_own_entry_has(marked):
    done = [entry for number in range(1, 50) for entry in batch(number, "completed", marked)]
    assert kept(done) == [(49, "send 0->1", True), (49, "recv 0<-1", True)]
    assert kept(done + batch(50, "scheduled", marked)) == [(50, "send 0->1", False), (50, "recv 0<-1", False)]


def test_another_groups_call_in_the_middle_of_a_batch():
    *members, own = batch(1, "completed")
    other = {"profiling_name": "nccl:broadcast", "pg_id": 1, "collective_seq_id": 7, "state": "scheduled"}
    assert kept([*members, other, own]) == [(1, "send 0->1", True), (1, "recv 0<-1", True), (7, "broadcast", False)]


def test_what_the_ring_has_left_of_a_batch_is_no_collective():
    assert {call[0] for call in kept(batch(1, "completed")[2:] + batch(2, "completed"), first_id=900)} == {2}


def test_a_dump_of_active_entries_lacks_a_finished_batchs_own():
    assert {call[0] for call in kept(batch(1, "completed")[:2] + batch(2, "scheduled"))} == {2}


@pytest.mark.parametrize("seed", range(30))
def test_the_shortlist_loses_nothing_that_is_worth_keeping(seed):
    chance, outlines = random.Random(seed), []
    for number in range(1, 120):
        group, is_transfer, finished = chance.randrange(3), chance.random() < 0.3, chance.random() < 0.98
        members = 2 * (chance.random() < 0.02)
        outlines += [Outline(group, (number, 0), is_transfer, False)] * members
        outlines.append(Outline(group, (number, 0), is_transfer and not members, finished))
    listed = shortlist(
        *([getattr(outline, name) for outline in outlines] for name in ("group", "is_transfer", "finished"))
    )
    few = [outlines[at] for at in listed]
    chosen = [[listed[at] for at in call] for call in worth_keeping(few, calls_of(few))]
    assert chosen == worth_keeping(outlines, calls_of(outlines))


@pytest.mark.parametrize("data", [b"", b"{}", b"\x80\x04", b'{"version": 2}'])
def test_anything_else_is_no_flight_record(data):
    assert parse_flight_record("trace_0", data) is None


def test_a_ras_reply_that_lacks_a_comma():
    seen = '{"rank": 0, "collective_counts": {"AllReduce": 40, "Broadcast": 1}}'
    reply = (
        f'{{"communicators": [{{"hash": "0xab", "ranks": [{seen}], "missing_ranks": [{{"nvml_dev": 1 "rank": 1}}]}}]}}'
    )
    (communicator,) = parse_ras(reply)
    assert communicator.ranks == (RasRank(0), RasRank(1, missing=True))


def ras_block(kind, *lines):
    (found,) = parse_ras("\n  ".join((f"#0-0 ({'ab' * 8}) {kind}", *lines)))
    return found


ON_NODE = "-- GPU 1 managed by process 77 on node n1"


def test_ras_counts_each_kind_of_operation_apart():
    found = ras_block(
        "MISMATCH",
        "Communicator ranks have different status",
        f"Rank 4 has status ABORT {ON_NODE}",
        "Communicator ranks have different Broadcast operation counts",
        "3 ranks have not launched any operations",
        "2 ranks have launched up to operation 2",
        f"Rank 1 {ON_NODE}",
        "Rank 2 -- [process information not found]",
        "Communicator ranks have different AllReduce operation counts",
        "4 ranks have launched up to operation 9",
        f"Rank 3 has not launched any operations {ON_NODE}",
    )
    assert found.size == 5
    assert found.counts == (
        RasCount("Broadcast", 0, 3),
        RasCount("Broadcast", 2, 2, (1, 2)),
        RasCount("AllReduce", 9, 4),
        RasCount("AllReduce", 0, 1, (3,)),
    )


@pytest.mark.parametrize(
    ("kind", "line", "expected"),
    [
        ("INCOMPLETE", f"Rank 2 {ON_NODE}", [RasRank(2, "n1", 77, missing=True)]),
        ("INCOMPLETE", "Rank 2 -- [process information not found]", [RasRank(2, missing=True)]),
        ("INCOMPLETE", "The missing ranks: 2, 5", [RasRank(2, missing=True), RasRank(5, missing=True)]),
        ("ERROR", f"Rank 2 reported Remote process error {ON_NODE}", [RasRank(2, "n1", 77, error=True)]),
    ],
)
def test_ras_names_the_ranks_in_trouble(kind, line, expected):
    assert list(ras_block(kind, line).ranks) == expected


def test_a_rank_with_nothing_pending_is_told_from_one_that_timed_out():
    idle = "[rank2]: [PG 0 Rank 2] Last enqueued NCCL work: 811, last completed NCCL work: 811."
    found = parse_timeouts([(None, timeout_line(1, "ALLREDUCE")), (None, idle)])
    calls = {
        record.rank: [(call.sequence, call.operation, call.finished) for call in record.entries] for record in found
    }
    assert calls == {1: [(812, "ALLREDUCE", False)], 2: [(811, "", True)]}


@pytest.mark.parametrize("members", [[], [5], [0, 1, 2], [0, 8, 16, 3, 4, 2], [3, 2, 1], list(range(0, 16384, 8))])
def test_members_keep_their_order_as_runs(members):
    assert [rank for run in as_runs(members) for rank in range(*run)] == members


def test_the_work_on_a_flood_of_timeouts_grows_with_their_number():
    def lines_run(count):
        calls = [(0, f"WorkNCCL(SeqNum={at}, OpType=ALLREDUCE)") for at in range(count)]
        counts = [(1, f"[PG 1 Rank 1] last enqueued work: {at}, last completed work: {at}") for at in range(count)]
        own = [(0, f"[PG 1 Rank 0] last enqueued work: {at + 1}, last completed work: {at}") for at in range(count)]
        events = []

        def trace(frame, event, argument):
            events.append(event)
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            parse_timeouts([*calls, *counts, *own])
        finally:
            sys.settrace(before)
        return len(events)

    assert lines_run(1000) < 11 * lines_run(100)
