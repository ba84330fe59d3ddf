"""What is read from a rank's memory, held to torch's own dump. Each job is slow to start, so each test checks much."""

import os
import time

from msgspec.structs import replace

import hangdoctor
from hangdoctor.api.merging import merge_captures
from hangdoctor.formats.collectives.flight_recorder import parse_flight_record
from hangdoctor.model import CAPTURE_FORMAT, IN_MEMORY, Capture
from hangdoctor.observe.collectives import recorder_search
from hangdoctor.observe.collectives.recorder_layout import Head
from hangdoctor.observe.memory.reader import Memory, maps_of
from hangdoctor.observe.probe.messages import COLLECTIVES
from hangdoctor.observe.recorder import Options, record
from tests.support import cuda_torch, needs
from tests.support.harness import JOBS, marked_lines

JOB = JOBS / "known_calls.py"
BOTH = ((0, 2, 1),)


def attach(lab, job, window=0):
    lab.attach(job, "--full", "--output", "read.zip", window=window)
    (snapshot,) = hangdoctor.load(lab.folder / "read.zip").snapshots
    (lab.folder / "read.zip").unlink()
    return snapshot


def doubts(snapshot):
    return [(gap.pid, gap.why) for gap in snapshot.gaps if gap.what == COLLECTIVES]


def ranks_of(lab, snapshot):
    """The launcher, which has imported torch, and each rank's forked child must have no record."""
    pids = [int(lab.text(f"pid_{rank}")) for rank in range(2)]
    records = sorted(snapshot.flight_records, key=lambda each: each.rank)
    assert [(each.source, each.rank, each.pid) for each in records] == [(IN_MEMORY, *each) for each in enumerate(pids)]
    counted = {each.pid for each in snapshot.processes if each.samples[-1].completed_collectives is not None}
    assert len(snapshot.processes) == 5 and counted == set(pids) and not doubts(snapshot)
    return records


def dumped(lab, name):
    return parse_flight_record(name, (lab.folder / name).read_bytes())


def ageless(entries):
    return [replace(each, age_s=None) for each in entries]


def totals(snapshot, pid):
    (process,) = (each for each in snapshot.processes if each.pid == pid)
    return [each.completed_collectives for each in process.samples]


def described(flight_record):
    return {
        (each.description, each.backend): (each.members, each.enqueued, each.last_operation)
        for each in flight_record.process_groups
    }


def look(pid, window_s):
    """As the watchdog does."""
    return record([pid], Options(window_s, whole_job=False, workers=1))


def spoil_the_newest_entry(pid):
    memory = Memory(pid)
    library = next(each for each in maps_of(pid).containing("/libtorch_cpu.so") if not each.offset)
    (slot,) = recorder_search.search(memory, library, with_maps=False)
    head = Head.read(memory, *recorder_search.recorders_at(memory, library, slot))
    size = (head.end - head.begin) // head.capacity
    with open(f"/proc/{pid}/mem", "r+b", buffering=0) as file:
        place = head.begin + (head.next - 1) % head.capacity * size
        os.pwrite(file.fileno(), b"\xa5" * 8, place)


@needs.torch
def test_gloo(lab):
    began = time.time()
    job = lab.scenario("known_calls.gloo", ready=2, still=False)
    written = time.time()
    snapshot = attach(lab, job, window=0.3)
    on, off = ranks_of(lab, snapshot)

    # The dump also has what is left of the world that was destroyed, whose name the new one has taken.
    dump = dumped(lab, "gloo_0")
    assert ageless(on.entries) == list(dump.entries[-5:]) and dump.entries[-6].operation == "barrier"
    (pending,) = (each for each in on.entries if not each.finished)
    assert (pending.operation, pending.sequence, pending.sizes, pending.dtypes) == ("all_reduce", 2, "[5]", "Long")
    assert pending.stack[0] == ("gloo_calls", str(JOB), marked_lines(JOB)[0])
    assert snapshot.started_at - written - 0.01 <= pending.age_s <= time.time() - began
    # Its name is a hash, which must survive redaction.
    assert len(pending.group) == 16 and pending.group in {each.name for each in off.process_groups}
    assert described(on) == {
        ("default_pg", "gloo"): (BOTH, 3, "ALLREDUCE"),
        ("pair", "gloo"): (BOTH, 2, "ALLREDUCE"),
    }
    assert not off.entries and described(off) == {
        ("default_pg", "gloo"): (BOTH, 3, "ALLREDUCE"),
        ("pair", "gloo"): (BOTH, 1, "ALLGATHER"),
        ("unused", "gloo"): (((1, 2, 1),), -1, ""),
    }
    # gloo's threads may note the ends of calls out of order, so only after a single call is this number certain.
    assert [group.completed for each in (on, off) for group in each.process_groups if group.name != "0"] == [1, 1, -1]
    ((on_before,), (off_before,)) = (set(totals(snapshot, each.pid)) for each in (on, off))

    # A send and its receive leave no entry and no status.
    (lab.folder / "go").touch()
    lab.wait_until_ready(4, still=False)
    sent, received = look(on.pid, 0), look(off.pid, 0)
    assert totals(sent, on.pid) == [on_before]
    assert totals(received, off.pid) == [off_before]

    spoil_the_newest_entry(on.pid)
    spoilt = look(on.pid, 0)
    ((pid, why),), (left,) = doubts(spoilt), spoilt.flight_records
    assert pid == on.pid and "Flight Recorder" in why and totals(spoilt, on.pid) == [None]
    assert not left.entries and left.process_groups == on.process_groups

    # The ring is now overwritten many times a second. A read may fail, but must never be wrong.
    (lab.folder / "race").touch()
    lab.wait_until_ready(6, still=False)
    busy = look(on.pid, 0.3)
    (merged,) = merge_captures(Capture(CAPTURE_FORMAT, (sent,)), Capture(CAPTURE_FORMAT, (busy,))).snapshots
    assert merged.flight_records == busy.flight_records and totals(merged, on.pid)[0] == totals(sent, on.pid)[0]
    numbers = [each.sequence for each in busy.flight_records[0].entries if each.group == "0"]
    assert not numbers or numbers == list(range(numbers[0], numbers[-1] + 1))


def test_nccl(nccl_lab):
    lab = nccl_lab
    job = lab.scenario("known_calls.nccl", python=cuda_torch.PYTHON, ready=2, still=False)
    on, off = ranks_of(lab, attach(lab, job))

    common, nccl = dumped(lab, "gloo_0"), dumped(lab, "nccl_0")
    assert ageless(on.entries) == [*common.entries, *nccl.entries]
    assert {each.backend for each in on.entries} == {"gloo", "c10d", "nccl"}
    assert [(each.group, each.sequence, each.operation, each.sizes) for each in on.entries if not each.finished] == [
        ("1", 2, "all_reduce", "[7]"),
        ("0", 3, "send 0->1", "[6]"),
        ("0", 3, "recv 0<-1", "[6]"),
    ]
    # No batch's own entry passes for a collective, and a batch of collectives is one.
    world = [each for each in nccl.entries if each.group == "0" and not each.point_to_point]
    assert [(each.sequence, each.operation) for each in world[-3:]] == [
        (30, "all_reduce"),
        (31, "broadcast"),
        (32, "_broadcast_oop"),
    ]
    read = [replace(each, last_operation="", last_elements=None) for each in on.process_groups]
    assert [each for each in read if each.backend == "nccl"] == list(nccl.process_groups)
    assert [each.last_elements for each in on.process_groups if each.description == "pair"] == [7]

    assert not off.entries
    assert {name: each[:2] for name, each in described(off).items()} == {
        ("default_pg", "gloo"): (BOTH, 1),
        ("default_pg", "nccl"): (BOTH, 2),
        ("pair", "nccl"): (BOTH, 1),
        ("second", "nccl2"): (BOTH, None),
    }
