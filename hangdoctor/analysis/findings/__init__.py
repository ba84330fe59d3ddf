"""What logs, GPU readings and NCCL's RAS service say, the most telling first."""

from hangdoctor.analysis.findings import gpu_faults, gpu_table, infiniband, log_lines, ras
from hangdoctor.analysis.findings.finding import Finding
from hangdoctor.analysis.job import Job

__all__ = ["Finding", "collect"]


def collect(job: Job) -> list[Finding]:
    logged = list(log_lines.find(job))
    return [*gpu_faults.find(job, logged), *ras.find(job), *logged, *infiniband.find(job), *gpu_table.find(job)]
