"""Compares what is read of the job with what it did, with RAS's reply, and with the error that NCCL itself reports."""

import os
import signal
import traceback

from msgspec.structs import replace

from hangdoctor.formats.collectives.ras_reply import parse_ras
from hangdoctor.model import LaunchedCall, MemberAddress
from hangdoctor.observe.collectives.nccl.layout import release_numbers
from hangdoctor.observe.collectives.nccl.reading import read_communicator
from hangdoctor.observe.collectives.nccl.searching import search_layout
from hangdoctor.observe.memory.reader import Memory, maps_of
from tests.nccl_releases import learning, running
from tests.nccl_releases.running import RANKS, SHARED, UNMATCHED
from tests.support.harness import wait_for

_SHARED_TOTAL = sum(SHARED.values())
_SETTLES_S = 30


def _equal(what, read, expected):
    assert read == expected, f"{what}: read {read}, expected {expected}"


def _worlds(pids):
    """Return each rank's part in the communicator of all three."""
    found = (running.read(pid).sample.communicators or () for pid in pids)
    return [next((one for one in communicators if one.size == RANKS), None) for communicators in found]


def _check_identities(pids, release):
    readings = [running.read(pid) for pid in pids]
    places = [sorted((one.size, one.rank, one.device) for one in read.sample.communicators or ()) for read in readings]
    _equal("sizes, ranks and GPUs", places, [[(3, 0, 0)], [(2, 1, 1), (3, 1, 1)], [(2, 0, 2), (3, 2, 2)]])
    _equal("names", len({one.name for read in readings for one in read.sample.communicators}), 2)
    _equal("releases", {read.process.nccl for read in readings}, {release})
    _equal("gaps", [gap for read in readings for gap in read.nccl.gaps], [])
    world = readings[0].sample.communicators[0]
    _equal("addresses", readings[0].nccl.addresses, [MemberAddress(world.name, "127.0.0.1", ((0, 3, 1),))])


def _check_counts(worlds, numbers):
    for rank, world in enumerate(worlds):
        _equal("launches", world.launches, running.launches_of(rank) if numbers >= (2, 26) else None)
        _equal("total", world.total, sum(running.launches_of(rank).values()))
        _equal("forming, error and abort", (world.forming, world.error, world.aborted), (False, 0, False))


def _check_as_unknown(pid, world):
    """What a search gives, as it would for a release that is not in the table, is true and has nothing more."""
    maps, memory = maps_of(pid), Memory(pid)
    address, size = learning.address_of_world(memory, maps)
    read = read_communicator(memory, address, search_layout(memory, maps, address, size)).communicator
    expected = replace(world, launches=None, transfers=None, last_calls=None)
    _equal("as an unknown release", replace(read, unnamed_launches=None), expected)
    counts = [count for count in read.unnamed_launches or () if count]
    _equal("its unnamed counts", counts, list((world.launches or {}).values()))


def _check_last_calls(worlds, numbers):
    if numbers < (2, 27):
        _equal("last calls", worlds[0].last_calls, None)
        return
    assert worlds[0].last_calls, "no last call was read"
    newest = worlds[0].last_calls[-len(UNMATCHED) :]
    _equal("last calls", newest, tuple(LaunchedCall(*call) for call in UNMATCHED[-len(newest) :]))


def _check_first_transfers(worlds, numbers):
    """Where no kernel ends, every rank is at the first step of the first call, a broadcast from rank 0."""
    for rank, world in enumerate(worlds):
        first = [transfer for transfer in world.transfers if transfer.number == 0]
        assert first, f"rank {rank} has no transfer of the first call"
        states = {(one.operation, one.first_step, one.moved, one.done, one.relayed) for one in first}
        _equal("transfers", states, {("Broadcast", 0, 0, 0, False)})
        assert {(one.direction, one.waits_for) for one in first} <= {("send", "gpu"), ("recv", "network")}, first
    receives = (transfer for transfer in worlds[2].transfers if (transfer.direction, transfer.number) == ("recv", 0))
    _equal("whom rank 2 receives from", {transfer.peer for transfer in receives}, {1 if numbers >= (2, 23) else None})


def _check_transfers(worlds):
    """Ranks 0 and 1 are in the all-gather. Nothing has come from rank 2, and all that rank 0 sent has arrived."""
    _equal("rank 2's transfers", worlds[2].transfers, ())
    steps = {}
    for rank, world in enumerate(worlds[:2]):
        for transfer in (transfer for transfer in world.transfers if transfer.number == _SHARED_TOTAL):
            _equal("a transfer", (transfer.operation, transfer.relayed), ("AllGather", False))
            steps[rank, transfer.direction, transfer.peer, transfer.channel] = transfer
    channel = min(key[3] for key in steps)
    starved, sent, received = (steps[(*key, channel)] for key in ((0, "recv", 2), (0, "send", 1), (1, "recv", 0)))
    _equal("the receive from rank 2", (starved.moved, starved.waits_for), (0, "network"))
    _equal("both ends of a link", (received.first_step, received.moved), (sent.first_step, sent.moved))
    _equal("the send", (sent.first_step > 0, 0 < sent.moved < sent.steps, sent.waits_for), (True, True, "gpu"))


def _check_ras(pids, worlds):
    replies = parse_ras(running.ras_reply(pids[0]))
    named = [reply for reply in replies if int(reply.name.split()[0], 16) == int(worlds[0].name, 16)]
    assert len(named) == 1, f"RAS has no communicator {worlds[0].name}: {replies}"
    read = {}
    for world in worlds:
        for operation, count in (world.launches or {"": world.total}).items():
            read.setdefault((operation, count), []).append(world.rank)
    told = {(count.operation, count.launched): count for count in named[0].counts}
    _equal("RAS's counts", {key: len(ranks) for key, ranks in read.items()}, {key: told[key].size for key in told})
    # The reply's text form lists only the ranks that stand out.
    for key in (key for key in told if told[key].ranks):
        _equal(f"the ranks with {key}", read[key], list(told[key].ranks))
    _equal("RAS's rank 2", [rank.pid for rank in named[0].ranks if rank.rank == 2], pids[2:])


def _once_settled(check):
    """Run a check until it passes, since the proxies go on for a moment after the ranks have stopped."""
    failures = []

    def passes():
        try:
            check()
        except (AssertionError, KeyError, ValueError, TypeError):
            failures.append(traceback.format_exc())
            return False
        return True

    wait_for(passes, lambda: failures[-1], _SETTLES_S)


def _check_forming(pid):
    forming = [(one.size, one.rank, one.total) for one in running.read(pid).sample.communicators if one.forming]
    _equal("what is forming", forming, [(4, 0, None)])


def _check_error(lab, pids):
    os.kill(pids[2], signal.SIGKILL)
    reporter = wait_for(lambda: next(lab.folder.glob("error.*"), None), "NCCL to report an error")
    (world,) = _worlds([pids[int(reporter.suffix[1:])]])
    _equal("the error", world.error, int(reporter.read_text()))


def compare(lab, pids, release):
    """Raise AssertionError at the first difference. The job is spoilt afterwards."""
    numbers, kernels_end = release_numbers(release), running.kernels_end(lab)
    _check_identities(pids, release)
    _once_settled(lambda: _check_counts(_worlds(pids), numbers))
    _check_as_unknown(pids[0], _worlds(pids[:1])[0])
    _check_last_calls(_worlds(pids), numbers)
    if kernels_end:
        _once_settled(lambda: _check_transfers(_worlds(pids)))
    else:
        _once_settled(lambda: _check_first_transfers(_worlds(pids), numbers))
    if numbers >= (2, 24):
        _check_ras(pids, _worlds(pids))
    (lab.folder / "form").touch()
    _once_settled(lambda: _check_forming(pids[0]))
    # These two drop a transfer that fails, and record no error (progressOps in proxy.cc).
    if numbers[:2] not in ((2, 26), (2, 27)):
        _check_error(lab, pids)
