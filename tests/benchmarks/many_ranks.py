"""analyze on up to 16,384 ranks, one of them odd: as a synthetic capture, the same with records, and py-spy dumps."""

import random
import sys

from msgspec.structs import replace

import hangdoctor
from hangdoctor.formats.collectives.flight_entries import Entry, EntryFrame, collectives
from hangdoctor.model import IN_MEMORY, FlightRecord, ProcessGroup
from tests.benchmarks.measuring import cost, scratch_lab
from tests.support import pastes
from tests.support.harness import HANGDOCTOR, ROOT


def copied_hosts(count, stuck=None):
    """Copies of a recorded host with eight ranks, of which the first waits on a socket."""
    capture = hangdoctor.load(ROOT / "sample_dumps/standin-gpu-straggler.zip")
    (host,) = capture.snapshots
    ranks = {int(each.environment["RANK"]): each for each in host.processes if "RANK" in (each.environment or {})}
    launcher = next(each for each in host.processes if each.pid == ranks[0].parent)

    def process(rank):
        numbers = {"RANK": str(rank), "LOCAL_RANK": str(rank % 8), "WORLD_SIZE": str(count)}
        like = ranks[0 if rank == stuck else 1]
        return replace(like, pid=ranks[rank % 8].pid, environment=like.environment | numbers)

    hosts = [
        replace(host, host=f"gpu{first // 8:04}", processes=(launcher, *map(process, range(first, first + 8))))
        for first in range(0, count, 8)
    ]
    return replace(capture, snapshots=tuple(hosts))


def write_capture(folder, count, odd):
    return hangdoctor.save(copied_hosts(count, odd), folder / "capture.zip", full=True)


def flight_record(rank, pid, count, odd):
    """Every rank has queued calls in its host's group, in one across the hosts, and in the world."""
    members = {
        "0": (0, count, 1),
        f"tensor{rank // 8}": (rank // 8 * 8, rank // 8 * 8 + 8, 1),
        f"data{rank % 8}": (rank % 8, count, 8),
    }
    frames = [EntryFrame(f"layer{depth}", "/srv/job/model.py", 40 + depth) for depth in range(4)]
    calls = []
    for sequence in (*range(994, 1003), 1040):  # those that the reader keeps
        for name in members:
            sizes = [[4097 if (rank, sequence, name) == (odd, 1000, "0") else 4096]]
            entry = Entry(
                "nccl:all_reduce", len(calls), (name,), collective_seq_id=sequence,
                input_sizes=sizes, output_sizes=sizes,
                input_dtypes=["BFloat16"], time_created_ns=random.randrange(1, 10**9), timeout_ms=600_000,
                thread_id=140_000_000_000 + rank, frames=frames,
            )  # fmt: skip
            calls.append(([entry], sequence < 1000))
    groups = tuple(ProcessGroup(name, "nccl", name, (run,), 1040, 999) for name, run in members.items())
    return FlightRecord(IN_MEMORY, rank, entries=collectives(calls, 300 * 10**9), pid=pid, process_groups=groups)


def write_records(folder, count, odd):
    capture = copied_hosts(count)
    hosts = (
        replace(
            host,
            flight_records=tuple(
                flight_record(int(each.environment["RANK"]), each.pid, count, odd) for each in host.processes[1:]
            ),
        )
        for host in capture.snapshots
    )
    return hangdoctor.save(replace(capture, snapshots=tuple(hosts)), folder / "records.zip", full=True)


def write_dumps(folder, count, odd):
    (dumps := folder / "dumps").mkdir()
    layers = [f"forward (model/layer{depth}.py:{40 + depth})" for depth in range(25)]
    monitor = 'Thread {} (idle): "Thread-1"\n    wait (threading.py:324)\n    run (tqdm/_monitor.py:60)\n'
    for rank in range(count):
        *inner, outermost = pastes.IN_A_READ if rank == odd else pastes.IN_ALL_REDUCE
        pid = 10000 + 2 * rank
        (dumps / f"rank{rank}.txt").write_text(pastes.py_spy(pid, *inner, *layers, outermost) + monitor.format(pid + 1))
    return dumps


def main():
    for write in (globals()[f"write_{name}"] for name in sys.argv[1:] or ("capture", "records", "dumps")):
        for count in (1640, 16384):
            with scratch_lab() as lab:
                odd = count * 5 // 7 // 8 * 8
                path = write(lab.folder, count, odd)
                assert lab.verdict("analyze", path)["culprit"]["rank"] == odd
                lines, command = len(lab.run("analyze", path).stdout.splitlines()), [HANGDOCTOR, "analyze", path]
                print(f"{path.name:12} {count:6} ranks {cost(lab, command)}, a report of {lines} lines", flush=True)


if __name__ == "__main__":
    main()
