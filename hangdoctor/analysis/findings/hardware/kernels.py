"""The kernel in which a GPU's debugger found the job."""

from collections.abc import Iterator

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.findings.finding import GPU_SYMPTOMS, Finding
from hangdoctor.analysis.findings.logs.job_end import kernel_names
from hangdoctor.analysis.job import Job
from hangdoctor.knowledge.log_signs import COLLECTIVE_KERNEL
from hangdoctor.model import Cause


def find(job: Job) -> Iterator[Finding]:
    if not (names := kernel_names(job)):
        return
    others = fact("word.other_kernels", names=names[1:]) if names[1:] else None
    if not COLLECTIVE_KERNEL.search(names[0]):
        kernel = fact("finding.kernel", name=names[0], others=others)
        yield Finding(kernel, "gpu_kernel", "gpu", replaces=GPU_SYMPTOMS, settles=True)
        return
    kernel = fact("finding.collective_kernel", name=names[0], others=others)
    # The stacks or records of the other ranks may say for whom the collective waits.
    has_other_ranks = len(job.entries) > 1 or job.recorded_groups
    replaces: set[Cause] = {"gpu_kernel"} if has_other_ranks else {"gpu_kernel", "unknown"}
    yield Finding(kernel, "unknown", "collective", replaces=frozenset(replaces), settles=True)
