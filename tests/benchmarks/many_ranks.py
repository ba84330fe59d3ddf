"""analyze on up to 16,384 ranks, one of them odd: as a synthetic capture, and as a folder of py-spy dumps."""

from msgspec.structs import replace

import hangdoctor
from tests.benchmarks.measuring import median_s, peak_mb, scratch_lab
from tests.support import pastes
from tests.support.harness import HANGDOCTOR, ROOT


def write_capture(folder, count, odd):
    """Copies of a recorded host with eight ranks, of which the first waits on a socket."""
    capture = hangdoctor.load(ROOT / "sample_dumps/standin-gpu-straggler.zip")
    (host,) = capture.snapshots
    ranks = {int(each.environment["RANK"]): each for each in host.processes if "RANK" in (each.environment or {})}
    launcher = next(each for each in host.processes if each.pid == ranks[0].parent)

    def process(rank):
        numbers = {"RANK": str(rank), "LOCAL_RANK": str(rank % 8), "WORLD_SIZE": str(count)}
        like = ranks[0 if rank == odd else 1]
        return replace(like, pid=ranks[rank % 8].pid, environment=like.environment | numbers)

    hosts = [
        replace(host, host=f"gpu{first // 8:04}", processes=(launcher, *map(process, range(first, first + 8))))
        for first in range(0, count, 8)
    ]
    return hangdoctor.save(replace(capture, snapshots=tuple(hosts)), folder / "capture.zip")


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
    for write in (write_capture, write_dumps):
        for count in (1640, 16384):
            with scratch_lab() as lab:
                odd = count * 5 // 7 // 8 * 8
                path = write(lab.folder, count, odd)
                assert lab.verdict("analyze", path)["culprit"]["rank"] == odd
                lines, command = len(lab.run("analyze", path).stdout.splitlines()), [HANGDOCTOR, "analyze", path]
                cost = f"{median_s(lab, command):5.2f} s {peak_mb(lab, command):5.0f} MB"
                print(f"{path.name:12} {count:6} ranks {cost}, a report of {lines} lines", flush=True)


if __name__ == "__main__":
    main()
