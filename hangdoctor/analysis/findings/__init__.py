"""What logs, GPU readings and NCCL's own records say, the most telling first."""

from hangdoctor.analysis.findings import collective_records, gpu_faults, gpu_table, infiniband, log_lines
from hangdoctor.analysis.findings.finding import Finding
from hangdoctor.analysis.job import Job

__all__ = ["Finding", "collect"]


def collect(job: Job) -> list[Finding]:
    logged = list(log_lines.find(job))
    return [
        *gpu_faults.find(job, logged),
        *collective_records.find(job),
        *logged,
        *infiniband.find(job),
        *gpu_table.find(job),
    ]
