"""What logs, GPU readings and NCCL's RAS service say, the most telling first."""

from hangdoctor.analysis.findings.finding import Finding
from hangdoctor.analysis.findings.hardware import gpu_faults, gpu_table, kernels, ras_errors, rdma_ports
from hangdoctor.analysis.findings.logs import first_failure, log_lines, log_summary
from hangdoctor.analysis.job import Job

__all__ = ["Finding", "collect"]


def collect(job: Job) -> list[Finding]:
    logged = log_lines.find(job)
    # A kernel's name says more than a timeout does, and less than a line that names a cause or a rank.
    telling = max((at + 1 for at, each in enumerate(logged) if each.cause != "unknown" or each.blame), default=0)
    rest = [
        *ras_errors.find(job),
        *logged[:telling],
        *kernels.find(job),
        *logged[telling:],
        *rdma_ports.find(job),
        *gpu_table.find(job),
    ]
    found = [*gpu_faults.find(job, logged), *first_failure.find(job, rest), *rest]
    is_all = not (job.entries or job.recorded_groups or any(each.is_a_sign for each in found))
    return [*found, *log_summary.find(job, is_all)]
