"""A default attach on 25 processes whose loops reach their whole heaps, at two sizes ten times apart.
Then the same on a healthy job with 1,000 and 10,000 asyncio tasks.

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
TASKS = """
import asyncio, sys
async def handle(event):
    await event.wait()
async def main():
    event = asyncio.Event()
    tasks = [asyncio.create_task(handle(event)) for _ in range(int(sys.argv[1]))]
    for step in range(10**9):
        await asyncio.sleep(0.05)
        ready()
asyncio.run(main())
"""


def over_the_window_s(what, code, size):
    with scratch_lab() as lab:
        job = lab.script(code, size, still=False)
        verdict = lab.verdict("attach", job.pid)
        assert verdict["state"] in ("progressing", "slow"), verdict
        command = [HANGDOCTOR, "attach", job.pid]
        over_s = median_s(lab, command) - DEFAULT_WINDOW_S
        print(f"{what:22} {over_s:.2f} s over the window  {peak_mb(lab, command):4.0f} MB", flush=True)
        return over_s


def main():
    times_s = [over_the_window_s(f"25 heaps of {heap_mb:,} MB", JOB, heap_mb) for heap_mb in (200, 2000)]
    times_s += [over_the_window_s(f"{count:,} tasks", TASKS, count) for count in (1000, 10_000)]
    return int(max(times_s) > TARGET_S)


if __name__ == "__main__":
    sys.exit(main())
