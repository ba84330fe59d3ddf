"""A default attach on a deadlock among many threads, at two sizes ten times apart."""

from tests.benchmarks.measuring import cost, scratch_lab
from tests.support.harness import HANGDOCTOR

JOB = """
import sys, threading
count, cycle = map(int, sys.argv[1:])
locks, all_hold = [threading.Lock() for _ in range(count)], threading.Barrier(count, ready)
def work(number):
    with locks[number]:
        all_hold.wait()
        with locks[(number + 1) % cycle]:
            pass
threads = [threading.Thread(target=work, args=(number,)) for number in range(count)]
for thread in threads:
    thread.start()
threads[-1].join()
"""


def main():
    for count in (200, 2000):
        for shape, cycle in (("two in the cycle", 2), ("all in the cycle", count)):
            with scratch_lab() as lab:
                job = lab.script(JOB, count, cycle)
                verdict = lab.attach(job, window=3)
                found = verdict["cause"], verdict["proven"], verdict["culprit"]["line"]
                assert found == ("lock_cycle", True, 9), verdict
                print(f"{count:5,} threads, {shape}  {cost(lab, [HANGDOCTOR, 'attach', job.pid])}", flush=True)


if __name__ == "__main__":
    main()
