"""The reader of NCCL's communicators, on structures that the tests lay out. tests/live has the real library."""

import random
import struct

import pytest
from msgspec.structs import asdict, replace

from hangdoctor.model import Communicator, MemberAddress
from hangdoctor.observe.collectives.nccl import finding
from hangdoctor.observe.collectives.nccl.layout import known_layout, known_layouts
from hangdoctor.observe.collectives.nccl.library import loaded_libraries
from hangdoctor.observe.memory.reader import Maps
from tests.unit.observe.fake_nccl import CALLS, RECEIVE, SEND, Process

LAYOUT = known_layout("2.30.7", 1199744)


@pytest.mark.parametrize("layout", known_layouts(), ids=lambda layout: layout.releases[0])
def test_each_release_is_read_with_a_communicator_that_is_still_forming(layout):
    process = Process(layout)
    expected = [process.add(0xAB), process.add(0xCD), process.add_forming()]
    assert sorted(process.communicators(), key=lambda one: one.name) == expected


def test_no_two_rows_can_be_taken_for_each_other():
    for layout in known_layouts():
        assert all(known_layout(release, layout.size) is layout for release in layout.releases)


@pytest.mark.parametrize(("release", "grown"), [("2.99.1", 0), ("2.30.7", 64)])
def test_a_build_that_is_not_known_gets_only_what_was_confirmed(release, grown):
    process = Process(replace(LAYOUT, size=LAYOUT.size + grown), release)
    whole = process.add()
    unnamed = (0, 0, 0, 11, 0, 30)
    expected = replace(whole, launches=None, unnamed_launches=unnamed, transfers=None, last_calls=None)
    assert process.communicators() == [expected]


@pytest.mark.parametrize("release", ["2.20.5", "unknown"])
def test_nothing_is_read_of_a_library_that_is_too_old_or_names_no_release(release):
    process = Process(LAYOUT, release)
    process.add()
    assert process.communicators() == []


def test_the_heap_is_searched_only_where_ras_keeps_no_list():
    process = Process(LAYOUT)
    unlisted = process.add(is_listed=False)
    assert process.communicators() == []
    assert process.communicators(has_ras=False, uses_cuda=False) == []
    assert process.communicators(has_ras=False) == [unlisted]


def test_a_further_rank_searches_neither_the_library_nor_the_structure(monkeypatch):
    first, further = Process(LAYOUT), Process(LAYOUT, "unknown")
    first.add()
    first.read(reader := first.reader())
    expected = further.add()
    monkeypatch.delattr(finding, "find_list")
    monkeypatch.delattr("hangdoctor.observe.collectives.nccl.searching.size_of")
    assert further.communicators(further.reader(reader.library)) == [expected]


def test_a_destroyed_communicator_is_gone_from_the_next_sample():
    process = Process(LAYOUT)
    kept, reader = process.add(0xAB), process.reader()
    process.add(0xCD)
    assert len(process.read(reader)) == 2
    process.write(process.communicator, 0)
    assert process.communicators(reader) == [kept]


@pytest.mark.parametrize(
    ("word", "error"), [(6 << 32, 6), (2 << 32 | 1, 2), (3, 3), (512, 0), (7 << 32, 0), (1, 0), (1 << 50, None)]
)
@pytest.mark.parametrize("of_proxy", [False, True])
def test_an_error_is_read_from_the_communicator_or_from_its_proxy(of_proxy, word, error):
    process = Process(LAYOUT)
    whole = process.add()
    pointer = process.state + LAYOUT.proxy.addresses if of_proxy else process.communicator + LAYOUT.proxy.abort_flag
    process.write(pointer - 8, word)
    assert process.communicators() == [replace(whole, error=error)]


def test_an_abort_is_read():
    process = Process(LAYOUT)
    whole = process.add()
    process.write(process.flag, b"\1")
    assert process.communicators() == [replace(whole, aborted=True)]


def test_what_several_communicators_share_is_credited_to_none():
    process = Process(LAYOUT)
    whole = process.add()
    process.write(process.shared, 2)
    assert process.communicators() == [replace(whole, total=None, transfers=None)]


@pytest.mark.parametrize(
    ("connection", "transfers"),
    [
        ((1, 2, 0), (RECEIVE, replace(SEND, relayed=True))),
        ((1, 4, 1), (RECEIVE,)),  # a profiler's
        ((1, 3, 1), None),  # CollNet's
    ],
)
def test_a_transfer_is_told_by_its_connection(connection, transfers):
    process = Process(LAYOUT)
    process.add()
    process.write(process.word(process.operations[1]), struct.pack("<II8xI", *connection))
    assert process.communicators()[0].transfers == transfers


def test_the_plan_of_a_destroyed_graph_is_no_last_call():
    process = Process(LAYOUT)
    process.add()
    process.write(process.plans[1] + 32, b"\1")
    assert process.communicators()[0].last_calls == CALLS[:1]


def test_lists_that_run_in_a_circle_are_not_observed():
    process = Process(LAYOUT)
    whole = process.add()
    process.write(process.operations[1] + LAYOUT.transfers.next, process.operations[0])
    process.write(process.plans[1], process.plans[0])
    assert process.communicators() == [replace(whole, transfers=None, last_calls=None)]


@pytest.mark.parametrize(
    ("size", "hosts"),
    [
        (4, [("10.0.0.0", (0, 2, 1)), ("10.0.0.1", (2, 4, 1))]),
        (300, [("10.0.0.0", (0, 2, 1)), ("10.0.0.1", (2, 3, 1))]),
    ],
)
def test_a_large_communicator_lists_only_the_addresses_of_its_peers(size, hosts):
    process = Process(LAYOUT)
    name = process.add(size=size).name
    assert process.read()[0].addresses == [MemberAddress(name, address, (ranks,)) for address, ranks in hosts]


def test_plugins_are_not_taken_for_the_library():
    names = ["libnccl-net.so", "libnccl.so.2", "libnccl-tuner.so.1", "libnccl-0a1b2c3d.so.2.27.5", "libnccl_x.so"]
    maps = Maps("".join(f"{n}000-{n}fff r--p 00000000 00:01 {n} /lib/{name}\n" for n, name in enumerate(names)))
    assert [mapping.inode for mapping in loaded_libraries(maps)] == [1, 3]


def _is_true_or_not_observed(read: Communicator, whole: Communicator):
    # Any hash is a valid one.
    read = replace(read, name=whole.name, unnamed_launches=None)
    return all(value in (None, getattr(whole, field)) for field, value in asdict(read).items())


@pytest.mark.parametrize("release", ["2.30.7", "2.99.1"])
def test_garbage_is_not_observed(release):
    """Each word that is read is spoilt in turn. Garbage that is a valid value cannot be noticed."""
    chance, process = random.Random(28), Process(LAYOUT, release)
    whole = process.add()
    intact = process.communicators(reader := process.reader())
    words = sorted({word for start, size in process.fields for word in range(start & ~7, start + size, 8)})
    lost = 0
    for address in words:
        before = process.peek(address, 8)
        process.write(address, bytes(chance.randrange(128, 256) for _ in range(8)))
        # Its layout is searched for again now and then, which takes far longer.
        read = process.communicators(process.reader(None if chance.random() < 0.03 else reader.library))
        assert all(_is_true_or_not_observed(one, whole) for one in read), (hex(address - process.start), read)
        lost += read != intact
        process.write(address, before)
    assert lost > 10
