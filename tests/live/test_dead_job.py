"""What real torchrun and gloo leave behind when a rank fails."""

import sys

import pytest

from tests.support import needs

JOB = """
import os, signal, sys
import torch, torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record

@record
def main():
    dist.init_process_group("gloo")
    for step in range(5):
        if step == 3 and dist.get_rank() == 1:
            if sys.argv[1] == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError("sample 7 has no label")
        dist.all_reduce(torch.ones(1))
        print("step", step)

main()
"""


@needs.root
@pytest.mark.parametrize(("how", "words"), [("raises", "sample 7 has no label"), ("killed", "SIGKILL")])
def test_the_first_failure(lab, how, words):
    lab.write(JOB)
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", "--log-dir=logs", "--tee=3"]
    launcher = [*lab.own_network(), sys.executable, "-m", "torch.distributed.run", *options]
    assert lab.start(*launcher, "train.py", how, env={"PYTHONUNBUFFERED": ""}).wait(180) == 1, lab.text()
    # A rank that is killed writes nothing, and torchrun may stop the other before that one can.
    for given in (["job.log"], ["job.log", "logs"], *[["logs"]] * (how == "raises")):
        verdict = lab.verdict("analyze", *given)
        assert (verdict["cause"], verdict["culprit"]["rank"]) == ("rank_exited", 1), lab.text()
        assert words in verdict["summary"] and verdict["ended"]
