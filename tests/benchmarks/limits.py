"""analyze on small files that swell, and on floods of known lines. Each runs under a cap of 4 GiB."""

import gzip
import os
import resource
import subprocess

from hangdoctor.importers.reading import MOST_LINES
from tests.benchmarks.measuring import scratch_lab
from tests.support import pastes
from tests.support.harness import HANGDOCTOR

TIMEOUT = (
    "[rank{rank}]:[E ProcessGroupNCCL.cpp:616] [Rank {rank}] Watchdog caught collective operation timeout: WorkNCCL("
    "SeqNum={at}, OpType=ALLREDUCE, NumelIn=8, NumelOut=8, Timeout(ms)=600000) ran for 600012 milliseconds\n"
)


def swelling_bundle():
    capture = [b'{"format":1,"snapshots":[{"processes":[', *[b"{}," * 10**6] * 250, b"{}]}]}"]
    return pastes.zipped({"manifest.json": [b'{"format":1}'], "capture.json": capture})


def timeouts(count):
    return "".join(TIMEOUT.format(rank=at % 8, at=at // 8) for at in range(count)).encode()


INPUTS = {
    "a bundle of 750 MB of empty records": (swelling_bundle, []),
    "250 MB of short lines, in gzip": (lambda: gzip.compress(b"a\n" * 125 * 10**6, 1), []),
    "as many short lines as are allowed": (lambda: b"|\n" * MOST_LINES, []),
    "20,000 NCCL timeouts": (lambda: timeouts(20_000), []),
    "200,000 NCCL timeouts": (lambda: timeouts(200_000), []),
    "20,000 NCCL timeouts, into a bundle": (lambda: timeouts(20_000), ["-o", "."]),
}


def cap_memory():
    resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))


def main():
    with scratch_lab() as lab:
        for name, (make, flags) in INPUTS.items():
            (lab.folder / "given").write_bytes(make())
            command, quiet = [HANGDOCTOR, "analyze", "given", *flags], subprocess.DEVNULL
            running = subprocess.Popen(command, cwd=lab.folder, stdout=quiet, stderr=quiet, preexec_fn=cap_memory)
            _, status, usage = os.wait4(running.pid, 0)
            outcome = "refused" if os.waitstatus_to_exitcode(status) == 1 else "read"
            print(f"{name}: {outcome}, {usage.ru_utime + usage.ru_stime:.1f} s of CPU, {usage.ru_maxrss >> 10} MB")


if __name__ == "__main__":
    main()
