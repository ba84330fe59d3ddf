"""The reader of a rank's records, on an imitation of torch. tests/live holds it to the real one."""

import itertools
import os
import random
import sys

import pytest

from hangdoctor.model import as_runs
from hangdoctor.observe.arch import aarch64
from hangdoctor.observe.collectives import recorder_layout, recorder_search
from hangdoctor.observe.collectives.recorder_layout import entry_layout
from hangdoctor.observe.cpython import modules
from hangdoctor.observe.memory.reader import PAGE, Memory, Unreadable
from tests.unit.observe.fake_torch import Heap, Rank, objects

LAYOUTS = list(itertools.product((32, 8), (True, False), (True, False)))


def calls(reading):
    return [(e.group, e.sequence, e.operation, e.sizes, e.dtypes, e.finished) for e in reading.record.entries]


def numbers(reading):
    return [(entry.group, entry.sequence, entry.finished) for entry in reading.record.entries]


def stuck_rank(*arguments):
    """Return a rank whose ring has wrapped, with a call pending in its second group."""
    rank = Rank(*arguments)
    world, pair = rank.new_group("0", [0, 1, 2, 3]), rank.new_group("1", [1, 3])
    for _ in range(20):
        rank.call(world)
    rank.call(pair, "_reduce_scatter_base")
    rank.call(pair, "broadcast", finished=False)
    return rank


def test_the_sizes_of_entries_tell_the_layouts_apart():
    sizes = {layout: entry_layout(*layout)["size"] for layout in LAYOUTS}
    assert len(set(sizes.values())) == 8 and (sizes[32, True, True], sizes[8, False, False]) == (512, 392)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("backend", "capacity"), [("gloo", 16), ("nccl", 22), ("nccl", 40), ("nccl2", 16)])
def test_each_layout_with_a_ring_that_has_wrapped_is_full_or_has_room(backend, capacity, layout):
    reading = stuck_rank(backend, capacity, *layout).read()
    assert not reading.doubts and reading.record.rank == 1
    assert numbers(reading) == [*(("0", at, True) for at in range(15, 21)), ("1", 1, True), ("1", 2, False)]
    last = reading.record.entries[-1]
    assert (last.backend, last.sizes, last.dtypes, last.elements) == (backend, "[2, 2]", "BFloat16", (4, 3))
    assert last.stack[0][:2] == ("call", Rank.call.__code__.co_filename)
    assert [(group.description, group.members, group.enqueued) for group in reading.record.process_groups] == [
        ("about 0", ((0, 4, 1),), None if backend == "nccl2" else 20),
        ("about 1", ((1, 4, 2),), None if backend == "nccl2" else 2),
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_aarch64_has_a_larger_mutex_and_libraries_that_begin_above_0(monkeypatch, layout):
    expected = calls(stuck_rank("nccl", 16, *layout).read())
    monkeypatch.setattr(recorder_layout, "PROCESSOR", aarch64.PROCESSOR)
    rank = stuck_rank("nccl", 16, *layout, 0x400000)
    reading = rank.read()
    assert (rank.ring_at - rank.recorder, reading.doubts, calls(reading)) == (56, [], expected)


def test_with_the_recorder_off_the_counters_remain():
    reading = stuck_rank("nccl", 0).read()
    pair = reading.record.process_groups[1]
    assert (reading.doubts, reading.record.entries, reading.completed) == ([], (), 21)
    assert (pair.enqueued, pair.completed, pair.last_operation) == (2, 1, "BROADCAST")


def test_the_total_changes_only_when_a_call_completes():
    rank = stuck_rank()
    before = rank.read()
    entry = rank.call(0, finished=False)
    queued = rank.read()
    rank.heap.write(entry + rank.at["completed"], 1)
    completed = rank.read()
    assert [reading.completed for reading in (before, queued, completed)] == [21, 21, 22]
    assert [numbers(reading)[-1] for reading in (queued, completed)] == [("0", 21, False), ("0", 21, True)]


def test_a_ring_that_has_lost_the_oldest_pending_call():
    rank = stuck_rank()
    for _ in range(30):
        rank.call(1, finished=False)
    assert numbers(rank.read()) == [("1", at, False) for at in (*range(17, 20), 32)]


def test_a_new_group_does_not_inherit_the_entries_of_its_name():
    rank = stuck_rank()
    rank.destroy_groups()
    world = rank.new_group("0", [0, 1])
    assert numbers(rank.read()) == []
    rank.call(world)
    assert numbers(rank.read()) == [("0", 1, True)]


def test_a_recorder_that_was_reset():
    rank = stuck_rank()
    rank.heap.write(rank.ring_at + 40, 0, 1)
    assert rank.read()[0].entries == () and not rank.read().doubts


def test_an_entry_with_no_name_is_of_the_group_whose_status_it_has():
    rank = Rank("gloo")
    rank.new_group("0", [0, 1])
    rank.call(rank.new_group("7", [0, 1]), name="")
    assert numbers(rank.read()) == [("7", 1, True)]


def test_calls_that_no_watchdog_follows_are_not_taken_for_pending():
    rank = Rank()
    rank.call(world := rank.new_group("0", [0, 1]), finished=False, watched=False)
    assert numbers(rank.read()) == [("0", 1, False)], "it may be stuck in its first launch"
    told = rank.read(blocking_wait=True)
    rank.call(world, finished=False, watched=False)
    for reading in (told, rank.read()):
        assert "BLOCKING_WAIT" in reading.doubts[0] and not reading.record.entries
        assert reading.record.process_groups[0].enqueued is None


@pytest.mark.parametrize(
    "members",
    [range(1, 3000), range(1, 9000, 8), [1, 0], [*range(1, 500), *range(501, 900)], [70_000, *range(300)], [1]],
    ids=["block", "strided", "backwards", "hole", "unsorted", "alone"],
)
def test_members(members):
    rank = Rank()
    rank.new_group("0", [0, 1, 2])
    rank.new_group("1", list(members))
    assert rank.read().record.process_groups[1].members == as_runs(members)


def test_the_rank_is_in_doubt_if_the_default_group_disagrees_with_its_size():
    rank = stuck_rank()
    del rank.ranks[rank.world._default_pg][3]
    assert rank.read().record.rank is None


@pytest.mark.parametrize("backend", ["nccl", "nccl2"])
def test_a_second_rank_needs_no_search_and_a_wrong_hint_does_no_harm(backend, monkeypatch):
    first, second = stuck_rank(backend), stuck_rank(backend)
    first.records.slots = {("00:01", 7): frozenset({recorder_search.Slot(512, False)})}
    expected = numbers(first.read())
    second.records.slots = first.records.slots
    monkeypatch.delattr(recorder_search, "search")
    assert expected and numbers(second.read()) == expected


@pytest.mark.parametrize("seed", range(4))
def test_garbage_is_not_observed_and_never_a_partial_list(seed):
    """No byte is below 64, since nothing could tell one dtype from another that had taken its place."""
    chance = random.Random(seed)
    rank = stuck_rank(("gloo", "nccl")[seed % 2], 16, *LAYOUTS[seed * 2])
    heap, whole, refused = rank.heap, calls(rank.read()), 0
    used = [
        at for at in range(rank.library + 128 - heap.start, heap.end - heap.start, 8) if any(heap.bytes[at : at + 8])
    ]
    for at in chance.sample(used, 300 if os.environ.get("CI") else 50):
        size = chance.choice((8, 8, 64))
        saved, heap.bytes[at : at + size] = heap.bytes[at : at + size], bytes(chance.choices(range(64, 256), k=size))
        rank.forget()
        try:
            reading = rank.read()
        except Unreadable:  # of the groups, which the probe reports
            refused += 1
        else:
            refused += bool(reading.doubts)
            assert calls(reading) == ([] if reading.doubts else whole), at
            assert reading.record.rank == 1 and (reading.completed is None) == bool(reading.doubts)
        heap.bytes[at : at + size] = saved
    assert refused > 10


def test_a_cycle_in_the_map_of_statuses_ends():
    rank = stuck_rank()
    root = Memory(os.getpid()).word(rank.statuses_at + 16)
    rank.heap.write(root + 16, root)
    assert rank.read().doubts


def test_gather_gives_zeros_for_what_is_not_mapped():
    heap = Heap(32)
    addresses = [heap.new(bytes([at % 255 + 1]) * 2) if at % 700 else PAGE for at in range(2500)]
    expected = b"".join(bytes([at % 255 + 1 if at % 700 else 0]) * 2 for at in range(2500))
    assert Memory(os.getpid()).gather(addresses, 2) == expected


def test_a_key_is_found_in_a_dict_of_any_size():
    table = {f"module{at}": object() for at in range(5000)} | {1: None, "sys": sys}
    del table["module7"]
    assert modules.look_up(objects(), id(table), "sys", "module49") == [id(sys), id(table["module49"])]
    with pytest.raises(KeyError):
        modules.look_up(objects(), id(table), "module7")
