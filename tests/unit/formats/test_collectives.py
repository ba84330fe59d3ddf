"""Records of collectives: the Flight Recorder, NCCL's RAS service and torch's watchdog."""

import json
import pickle

import pytest

from hangdoctor.formats.flight_recorder import parse_flight_record
from hangdoctor.formats.nccl_log import parse_timeouts
from hangdoctor.formats.ras import parse_ras
from hangdoctor.model import RasRank
from tests.support.pastes import timeout_line


@pytest.mark.parametrize("encode", [pickle.dumps, lambda dump: json.dumps(dump).encode()], ids=["pickle", "JSON"])
def test_a_flight_record_keeps_the_entries_around_the_first_that_is_pending(encode):
    entries = [
        {"profiling_name": "nccl:all_reduce", "collective_seq_id": at, "state": "completed" if at < 100 else "started"}
        for at in range(200)
    ]
    dump = {"version": "2.10", "pg_config": {"0": {"ranks": "[0, 3]"}}, "entries": entries}
    record = parse_flight_record("trace_3", encode(dump))
    assert (record.rank, record.groups, len(record.entries)) == (3, {"0": (0, 3)}, 64)
    assert next((each.sequence, each.operation) for each in record.entries if not each.finished) == (100, "all_reduce")


@pytest.mark.parametrize("data", [b"", b"{}", b"\x80\x04", b'{"version": 2}'])
def test_anything_else_is_no_flight_record(data):
    assert parse_flight_record("trace_0", data) is None


def test_a_ras_reply_that_lacks_a_comma():
    seen = '{"rank": 0, "collective_counts": {"AllReduce": 40, "Broadcast": 1}}'
    reply = (
        f'{{"communicators": [{{"hash": "0xab", "ranks": [{seen}], "missing_ranks": [{{"nvml_dev": 1 "rank": 1}}]}}]}}'
    )
    (communicator,) = parse_ras(reply)
    assert communicator.ranks == (RasRank(0, launched=41), RasRank(1, missing=True))


def test_a_rank_with_nothing_pending_is_told_from_one_that_timed_out():
    idle = "[rank2]: [PG 0 Rank 2] Last enqueued NCCL work: 811, last completed NCCL work: 811."
    found = parse_timeouts([(None, timeout_line(1, "ALLREDUCE")), (None, idle)])
    assert {rank: (each.sequence, each.operation) for rank, each in found.pending.items()} == {1: (812, "ALLREDUCE")}
    assert found.idle == {2}
