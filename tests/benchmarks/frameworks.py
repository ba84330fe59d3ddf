"""An attach with a window of 3 s, on real Ray Train and vLLM. Needs TEST_FRAMEWORKS_PYTHON."""

import sys

from tests.benchmarks.measuring import cost, scratch_lab
from tests.support import scenarios
from tests.support.harness import HANGDOCTOR

JOBS = ("on_ray.train_reports_on_one_rank", "on_ray.train_reports_on_every_rank", "on_vllm.generates")


def main():
    if not scenarios.FRAMEWORKS_PYTHON:
        sys.exit("Run tests/jobs/install.sh FOLDER, and set TEST_FRAMEWORKS_PYTHON to FOLDER/bin/python.")
    for name in JOBS:
        with scratch_lab() as lab:
            job = scenarios.start(lab, name)
            state = lab.attach(job, window=3)["state"]
            assert state == scenarios.EXPECTED[name]["state"], state
            print(f"{name:35} {state:12} {cost(lab, [HANGDOCTOR, 'attach', job.pid, '--window', 3])}", flush=True)


if __name__ == "__main__":
    main()
