"""Whose Flight Recorder dumps lie at the shared path, and why a requested one did not come."""

import contextlib
import os

import pytest
from msgspec.structs import replace

from hangdoctor.model import (
    Collective,
    FlightRecord,
    Frame,
    OpenFile,
    Process,
    ProcessGroup,
    Snapshot,
    Thread,
    ThreadSample,
)
from hangdoctor.model.collectives import IN_MEMORY
from hangdoctor.observe.collectives import dump_pipe, flight_recorder
from hangdoctor.observe.collectives.dump_owners import members_of, reasons_to_skip
from hangdoctor.observe.memory.reader import Maps

NOW, AGE_S, MAIN, AUTOGRAD, STRANGER = 1e9, 600, 0x7000, 0x9000, 0x5000
STACK = ("step", "/job/train.py", 9), ("<module>", "/job/train.py", 20)


def rank(number, size=4, pid=None, **more):
    main = Thread((ThreadSample(stack=0),), ident=MAIN + number)
    variables = {"RANK": str(number), "WORLD_SIZE": str(size)}
    return Process(pid or 10 + number, age_s=AGE_S, environment=variables, threads=(main,), **more)


def dump(number, size=4, **entry):
    call = Collective(**{"group": "0", "sequence": 5, "operation": "all_reduce", "stack": STACK, "age_s": 30} | entry)
    world = ProcessGroup("0", description="default_pg", members=((0, size, 1),) if size else None)
    return FlightRecord(f"/home/trace_{number}", number, entries=(call,), process_groups=(world,))


def reasons(*dumps, job=(), memory=(), requested=()):
    """Ranks 0 and 1 of 4 are on this host."""
    job = list(job) or [rank(0), rank(1)]
    stacks = ((Frame("<module>", "/job/train.py", 20),),)
    snapshot = Snapshot(started_at=NOW, stacks=stacks, flight_records=memory)
    maps = {member.pid: Maps("7000-a000 rw-p 00000000 00:00 0\n") for member in job}
    found = reasons_to_skip(list(dumps), members_of(snapshot, job), maps, NOW, requested)
    return {int(source.rpartition("_")[2]): why for source, why in found.items()}


def in_memory(**entry):
    return (replace(dump(0, **entry), source=IN_MEMORY, pid=10),)


@pytest.mark.parametrize(
    "own",
    [
        dump(0),
        dump(0, size=None),
        dump(0, thread=MAIN),
        dump(0, thread=AUTOGRAD, stack=()),
        dump(0, stack=(("<module>", "./train.py", 3),)),
        dump(0, stack=(("hook", "/job/hooks.py", 3),)),
        dump(0, thread=MAIN, age_s=AGE_S + 100),  # the clock was set since
    ],
)
def test_the_jobs_own_dumps_are_kept(own):
    assert reasons(own, dump(2, thread=STRANGER), dump(3, age_s=AGE_S + 20)) == {}


@pytest.mark.parametrize(
    ("foreign", "memory", "why"),
    [
        (dump(0, size=16), (), "another size"),
        (dump(0, size=2), (), "another size"),
        (dump(0, age_s=AGE_S + 10), (), "before the job began"),
        (dump(0, thread=AUTOGRAD), (), "another process"),
        (dump(0, thread=STRANGER, stack=()), (), "another process"),
        (dump(0, stack=(("<module>", "/other/train.py", 3),)), (), "another program"),
        (dump(0), in_memory(operation="broadcast"), "memory"),
        (dump(0), in_memory(sizes="[8]"), "memory"),
        (dump(0), in_memory(sequence=2), "memory"),
        (dump(0, thread=MAIN), in_memory(sequence=900), "memory"),
        (dump(0, thread=MAIN), in_memory(finished=True), "memory"),
    ],
)
def test_a_foreign_dump_of_a_local_rank_rules_out_those_of_other_hosts(foreign, memory, why):
    found = reasons(foreign, dump(1, thread=MAIN + 1), dump(2), memory=memory)
    assert found.keys() == {0, 2} and why in found[0] and "among" in found[2]


def test_leftovers_of_a_larger_job_go_alone():
    assert reasons(dump(0), dump(2), dump(3, size=16), dump(9, size=None)).keys() == {3, 9}


def test_a_dump_that_agrees_with_memory_or_was_just_requested_is_kept():
    assert reasons(dump(0), memory=in_memory()) == {}
    assert reasons(dump(0), memory=in_memory(sequence=2), requested={"/home/trace_0"}) == {}


def test_variables_that_count_nodes_condemn_nothing():
    spawned = [rank(1, 2), rank(1, 2, pid=20, parent=11, command=("python", "--multiprocessing-fork"))]
    launched = [rank(1, 2), rank(2, parent=11), rank(3, parent=11)]
    for job in (spawned, launched):
        assert reasons(dump(0), dump(1, thread=STRANGER), dump(2), dump(3), job=job) == {}


@pytest.fixture
def piped(tmp_path):
    """This process, as a rank with its pipe open."""
    os.mkfifo(path := tmp_path / "poke3.pipe")
    variables = {
        "RANK": "3",
        "TORCH_NCCL_DEBUG_INFO_PIPE_FILE": "poke",
        "TORCH_FR_DUMP_TEMP_FILE": f"{tmp_path}/trace_",
    }
    with contextlib.closing(open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", 0)) as pipe:
        yield Process(os.getpid(), environment=variables, files=(OpenFile("fifo", str(path), readable=True),)), pipe


def test_an_unread_request_is_told_from_a_dump_that_does_not_end(piped):
    process, pipe = piped
    request = dump_pipe.request_dump(process)
    why = dump_pipe.unanswered(request, gil_kept=True).why
    assert request.rank == 3 and "has not read the request" in why and "GIL" not in why
    assert pipe.read(8) == b"1"
    for gil_kept in (False, True):
        why = dump_pipe.unanswered(request, gil_kept).why
        assert "torch read the request" in why and ("GIL" in why) == gil_kept


@pytest.mark.parametrize("off", ["0", "False", "n"])
def test_no_dump_is_awaited_with_dump_on_timeout_off(piped, monkeypatch, off):
    process, pipe = piped
    process = replace(process, environment=process.environment | {"TORCH_NCCL_DUMP_ON_TIMEOUT": off})
    monkeypatch.setattr(flight_recorder.time, "sleep", lambda _: pytest.fail("it waited"))
    _, gap = flight_recorder.read_dumps([process], [], set(), request=True)
    assert "only once in 480 s" in gap.why and pipe.read(8) == b"1"


@pytest.mark.parametrize(
    ("samples", "kept"),
    [([(True, 0)] * 3, True), ([(True, 0)], False), ([(True, 0), (False, 0)], False), ([(True, 0), (True, 1)], False)],
)
def test_the_gil_is_blamed_only_on_evidence(samples, kept):
    thread = Thread(tuple(ThreadSample(has_gil=has_gil, stack=stack) for has_gil, stack in samples))
    assert dump_pipe.keeps_the_gil(Process(threads=(thread,))) == kept
