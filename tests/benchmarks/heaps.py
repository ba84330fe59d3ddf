"""The memory of a default attach on 25 processes whose loops reach their whole heaps, at two sizes ten times apart."""

from tests.benchmarks.measuring import cost, scratch_lab
from tests.support.harness import HANGDOCTOR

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
    for heap_mb in (200, 2000):
        with scratch_lab() as lab:
            job = lab.script(JOB, heap_mb, still=False)
            verdict = lab.attach(job, window=3)
            assert verdict["state"] in ("progressing", "slow"), verdict
            print(f"25 heaps of {heap_mb:5,} MB  {cost(lab, [HANGDOCTOR, 'attach', job.pid], 1)}", flush=True)


if __name__ == "__main__":
    main()
