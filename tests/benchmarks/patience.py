"""How long a plain attach takes to answer on a torchrun job whose loader waits on a socket, and what watching costs.

It fails if the minute of watching takes 10% of one core, with its start-up and all of its processes.
"""

import os
import sys
import time

from tests.benchmarks.measuring import cost, scratch_lab
from tests.support import scenarios
from tests.support.harness import HANGDOCTOR

OLD_STALL_S = 120
TARGET_SHARE = 0.1


def children_cpu_s():
    """Of the commands that have ended, each with the workers and the py-spy that it has waited for."""
    times = os.times()
    return times.children_user + times.children_system


def watch_once(lab, job, what, states):
    """Returns the share of one core."""
    began, before_s = time.monotonic(), children_cpu_s()
    verdict = lab.verdict("attach", job.pid)
    wall_s, cpu_s = time.monotonic() - began, children_cpu_s() - before_s
    assert verdict["state"] in states, verdict["summary"]
    print(f"{what:28} {wall_s:5.2f} s  {cpu_s:5.2f} s of CPU  {cpu_s / wall_s:.1%} of one core", flush=True)
    return cpu_s / wall_s


def main():
    with scratch_lab() as lab:
        job = scenarios.start(lab, "training.torchrun_worker_on_a_socket")
        began = time.monotonic()
        share = watch_once(lab, job, "a stall that has just begun", ["hung"])
        time.sleep(max(began + OLD_STALL_S - time.monotonic(), 0))
        assert lab.verdict("attach", job.pid)["state"] == "hung"
        print(f"{'a stall of two minutes':28} {cost(lab, [HANGDOCTOR, 'attach', job.pid], runs=5)}", flush=True)
    with scratch_lab() as lab:
        job = lab.scenario("training.loader_on_a_slow_server", still=False)
        watch_once(lab, job, "a server that takes 15 s", ["slow", "progressing"])
    return int(share >= TARGET_SHARE)


if __name__ == "__main__":
    sys.exit(main())
