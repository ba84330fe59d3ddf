"""What goes first when a bundle is too large."""

import msgspec
from msgspec.structs import replace

from hangdoctor.bundle import trimming
from hangdoctor.model import CAPTURE_FORMAT, IN_MEMORY, Capture, Collective, FlightRecord, Log, Snapshot
from tests.support import recordings


def test_logs_go_first_and_each_cut_is_counted():
    capture = recordings.load("training-barrier-on-one-of-two.zip")
    log = Log("out", tuple(f"line {at}" for at in range(200)))
    capture = replace(capture, snapshots=(replace(capture.snapshots[0], logs=(log,)),))
    whole, first, *_, last = versions = list(trimming.smaller(capture))

    assert whole == capture and first.snapshots[0].processes == capture.snapshots[0].processes
    assert first.snapshots[0].logs == (replace(log, lines=log.lines[-50:], trimmed=True),)
    sizes = [len(msgspec.json.encode(each.snapshots)) for each in versions]
    assert sizes == sorted(set(sizes), reverse=True)
    assert last.removed["log lines, for size"] == 200 and {
        len(each.samples) for each in last.snapshots[0].processes
    } == {2}


def test_collectives_lose_only_the_call_sites_of_those_that_have_finished():
    stack = (("main", "train.py", 7),)
    done, pending = (Collective("0", at, "all_reduce", finished=at == 1, stack=stack) for at in (1, 2))
    snapshot = Snapshot(flight_records=(FlightRecord(IN_MEMORY, entries=(done, pending)),))
    *_, last = trimming.smaller(Capture(CAPTURE_FORMAT, (snapshot,)))

    assert last.snapshots[0].flight_records[0].entries == (replace(done, stack=()), pending)
    assert last.removed == {"call sites of finished collectives, for size": 1}
