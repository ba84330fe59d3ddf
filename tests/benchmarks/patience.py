"""How long a plain attach takes to answer on a torchrun job whose loader waits on a socket, and what watching costs."""

import time

from tests.benchmarks.measuring import cost, scratch_lab
from tests.support import scenarios
from tests.support.harness import HANGDOCTOR

OLD_STALL_S = 120


def measure(lab, job, what, states, runs):
    print(f"{what:28} {cost(lab, [HANGDOCTOR, 'attach', job.pid], runs)}", flush=True)
    verdict = lab.verdict("attach", job.pid)
    assert verdict["state"] in states, verdict["summary"]


def main():
    with scratch_lab() as lab:
        job = scenarios.start(lab, "training.torchrun_worker_on_a_socket")
        began = time.monotonic()
        measure(lab, job, "a stall that has just begun", ["hung"], runs=1)
        time.sleep(max(began + OLD_STALL_S - time.monotonic(), 0))
        measure(lab, job, "a stall of two minutes", ["hung"], runs=5)
    with scratch_lab() as lab:
        job = lab.scenario("training.loader_on_a_slow_server", still=False)
        measure(lab, job, "a server that takes 15 s", ["slow", "progressing"], runs=1)


if __name__ == "__main__":
    main()
