"""What logs, GPU readings and NCCL's RAS service say, the most telling first."""

from hangdoctor.analysis.findings import (
    first_failure,
    gpu_faults,
    gpu_table,
    infiniband,
    kernels,
    log_lines,
    outline,
    ras,
)
from hangdoctor.analysis.findings.finding import Finding
from hangdoctor.analysis.job import Job

__all__ = ["Finding", "collect"]


def collect(job: Job) -> list[Finding]:
    logged = log_lines.find(job)
    # A kernel's name says more than a timeout does, and less than a line that names a cause or a rank.
    telling = max((at + 1 for at, each in enumerate(logged) if each.cause != "unknown" or each.blame), default=0)
    rest = [
        *ras.find(job),
        *logged[:telling],
        *kernels.find(job),
        *logged[telling:],
        *infiniband.find(job),
        *gpu_table.find(job),
    ]
    found = [*gpu_faults.find(job, logged), *first_failure.find(job, rest), *rest]
    is_all = not (job.entries or job.recorded_groups or any(each.is_a_sign for each in found))
    return [*found, *outline.find(job, is_all)]
