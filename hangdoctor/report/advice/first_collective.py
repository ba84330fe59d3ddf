"""A job that stops at its first collective has never moved data between its GPUs, so the path itself is in doubt."""

from hangdoctor.analysis.job import RecordedGroup
from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.report.wording.hardware import is_on_amd, is_on_cpus

_CHECKS = (
    "test the path between the GPUs, since the job stops at its first collective: rerun with NCCL_DEBUG=INFO and "
    "NCCL_P2P_DISABLE=1. If it then runs, peer-to-peer transfers are broken: turn off PCIe ACS "
    "(sudo lspci -vvv | grep ACSCtl shows SrcValid+), or boot with iommu=pt. Between hosts, try NCCL_IB_DISABLE=1 and "
    "set NCCL_SOCKET_IFNAME"
)
_ON_NVSWITCH = "; with NVSwitch, check that nvidia-fabricmanager is running"


def _is_the_jobs_first(group: RecordedGroup) -> bool:
    """Return whether every rank that is known made this call, as the first of all its calls."""
    earlier = (call for rank in group.calls for call in rank.calls if call.finished and call.sequence)
    # torch numbers a group's calls from 1.
    return group.on_gpu and group.sequence == 1 and not (group.absent or any(earlier))


def _stops_there(analysis: Analysis) -> bool:
    job, chain = analysis.job, analysis.chain
    if isinstance(chain.root, RecordedGroup):
        return _is_the_jobs_first(chain.root)
    if chain.threads:
        last = chain.threads[-1]
        return last.has("communicates") and "first_collective" in last.roles
    rows = {row.name for row in job.rules.log if row.first_collective}
    return any(finding.rule in rows for finding in analysis.findings)


def path_checks(analysis: Analysis) -> str | None:
    """Return the checks that NCCL's troubleshooting guide begins with, if nothing else explains such a stop."""
    verdict = analysis.conclusion
    is_unexplained = verdict.cause in ("unknown", "transport") and verdict.state in ("hung", "unknown")
    has_own_advice = analysis.deciding is not None and analysis.deciding.now is not None
    if not is_unexplained or has_own_advice or is_on_cpus(analysis.job):
        return None
    if not _stops_there(analysis):
        return None
    return _CHECKS if is_on_amd(analysis.job) else _CHECKS + _ON_NVSWITCH
