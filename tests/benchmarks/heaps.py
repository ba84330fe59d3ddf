"""A default attach on 25 processes whose loops reach their whole heaps, at two sizes ten times apart.

It fails if the answer comes more than a second after the window.
"""

import sys

from hangdoctor.api.patience import DEFAULT_WINDOW_S
from tests.benchmarks.measuring import median_s, peak_mb, scratch_lab
from tests.support.harness import HANGDOCTOR

TARGET_S = 1
# The heap is made before the forks, so that the machine need hold it only once.
JOB = """
import gc, multiprocessing, os, sys, time
heap_mb = int(sys.argv[1])
gc.disable()
samples = [{"id": at, "text": "x" * 3700 + str(at)} for at in range(heap_mb * 125)]
weights = [bytearray(b"x") * 500_000 for _ in range(heap_mb)]
def train(samples, weights):
    for step in range(10**9):
        weights[0][0] = len(samples[step % 10]) + step % 2
        time.sleep(0.1)
for _ in range(24):
    if not os.fork():
        break
else:
    ready()
train(samples, weights)
"""


def main():
    worst_s = 0
    for heap_mb in (200, 2000):
        with scratch_lab() as lab:
            job = lab.script(JOB, heap_mb, still=False)
            verdict = lab.verdict("attach", job.pid)
            assert verdict["state"] in ("progressing", "slow"), verdict
            command = [HANGDOCTOR, "attach", job.pid]
            over_s = median_s(lab, command) - DEFAULT_WINDOW_S
            print(f"25 heaps of {heap_mb:5,} MB  {over_s:.2f} s over the window  {peak_mb(lab, command):4.0f} MB")
            worst_s = max(worst_s, over_s)
    return int(worst_s > TARGET_S)


if __name__ == "__main__":
    sys.exit(main())
