"""attach as a job grows: in processes, threads, heap and log."""

from tests.benchmarks.measuring import cost, scratch_lab
from tests.support.harness import HANGDOCTOR

JOB = """
import multiprocessing, os, queue, sys, threading, time
processes, threads, heap_mb, log_mb = map(int, sys.argv[1:])
heap = [b"x" * 999 + bytes([at % 256]) for at in range(heap_mb * 1000)]
for _ in range(log_mb):
    print("step 1 loss 0.5 of a long and wordy log\\n" * 25000, end="", flush=True)
for _ in range(processes - 1):
    if not os.fork():
        time.sleep(1e6)
for _ in range(threads - 1):
    threading.Thread(target=queue.Queue().get).start()
# No frame leads to this lock's object, so that the heap has to be searched for it.
acquire = [[[[multiprocessing.Lock().acquire]]]]
acquire[0][0][0][0]()
ready()
acquire[0][0][0][0]()
"""
SIZES = {
    "1 process": (1, 1, 0, 0),
    "25 processes": (25, 1, 0, 0),
    "250 processes": (250, 1, 0, 0),
    "100 threads": (1, 100, 0, 0),
    "1,000 threads": (1, 1000, 0, 0),
    "400 MB heap": (1, 1, 400, 0),
    "4 GB heap": (1, 1, 4000, 0),
    "100 MB log": (1, 1, 0, 100),
    "1 GB log": (1, 1, 0, 1000),
}


def main():
    for name, size in SIZES.items():
        with scratch_lab() as lab:
            job = lab.script(JOB, *size)
            assert not [gap for gap in lab.attach(job, window=0)["gaps"] if gap["kind"] != "unsupported"]
            command = [HANGDOCTOR, "attach", job.pid, "--window", 0]
            print(f"{name:14} {cost(lab, command)}", flush=True)


if __name__ == "__main__":
    main()
