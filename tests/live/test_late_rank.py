"""A late rank on torch's NCCL backend, where no stack shows a collective. The scenarios in jobs/late.py have gloo."""

import shutil

from tests.benchmarks import late_jobs, late_ranks
from tests.support import cuda_torch
from tests.support.harness import members


def test_two_late_ranks_are_named_with_their_line_in_every_form(nccl_lab):
    name = "two_ranks_share_a_slow_disk"
    job = nccl_lab.start(cuda_torch.PYTHON, shutil.copy(late_jobs.__file__, nccl_lab.folder), name)
    nccl_lab.wait_until_ready(late_jobs.WANTED[name].size, still=False)
    verdict = nccl_lab.attach(job, window=3)
    assert late_ranks.grade(late_jobs.WANTED[name], verdict) == "right", verdict
    inside = members(nccl_lab.folder / verdict["bundle"])
    assert all("ranks 1,3 (late)" in inside[report] for report in ("report.md", "report.html"))
