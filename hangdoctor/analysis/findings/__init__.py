"""What logs, GPU readings and NCCL's own records say, the most telling first."""

from hangdoctor.analysis.findings import collective_records, gpu_faults, gpu_table, log_lines
from hangdoctor.analysis.findings.finding import Finding
from hangdoctor.analysis.scene import Scene

__all__ = ["Finding", "collect"]


def collect(scene: Scene) -> list[Finding]:
    logged = list(log_lines.find(scene))
    return [*gpu_faults.find(scene, logged), *collective_records.find(scene), *logged, *gpu_table.find(scene)]
