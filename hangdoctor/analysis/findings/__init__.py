"""What logs, GPU readings and NCCL's RAS service say, the most telling first."""

from hangdoctor.analysis.findings.finding import Finding
from hangdoctor.analysis.findings.hardware import gpu_faults, gpu_tools, network
from hangdoctor.analysis.findings.logs import first_failure, log_lines, log_summary, scope
from hangdoctor.analysis.job import Job

__all__ = ["Finding", "collect"]


def collect(job: Job) -> list[Finding]:
    logged = log_lines.find(job)
    # A kernel's name says more than a timeout does, and less than a line that names a cause or a rank.
    telling = (count for count, finding in enumerate(logged, 1) if finding.cause != "unknown" or finding.blame)
    cut = max(telling, default=0)
    signs = [*network.of_ras(job), *logged[:cut], *network.of_communicators(job)]
    signs += [*gpu_tools.of_kernels(job), *logged[cut:]]
    signs += [*network.of_ports(job), *gpu_tools.of_tables(job)]
    findings = [*gpu_faults.find(job, logged), *first_failure.find(job, signs), *signs]
    has_other_evidence = job.entries or job.recorded_groups or any(finding.is_a_sign for finding in findings)
    return [*scope.find(job), *findings, *log_summary.find(job, is_only_evidence=not has_other_evidence)]
