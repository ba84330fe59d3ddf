"""The kernel in which a GPU's debugger found the job."""

from collections.abc import Iterator

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.findings.finding import GPU_SYMPTOMS, Finding
from hangdoctor.analysis.findings.logs.job_end import kernel_names
from hangdoctor.analysis.job import Job
from hangdoctor.knowledge.log_signs import COLLECTIVE_KERNEL


def find(job: Job) -> Iterator[Finding]:
    if not (names := kernel_names(job)):
        return
    others = fact("word.other_kernels", names=names[1:]) if names[1:] else None
    if COLLECTIVE_KERNEL.search(names[0]):
        found = fact("finding.collective_kernel", name=names[0], others=others)
        # The stacks or records of the other ranks may say for whom it waits.
        replaces = GPU_SYMPTOMS - {"transport"} if len(job.entries) < 2 and not job.recorded_groups else {"gpu_kernel"}
        yield Finding(found, "unknown", "collective", replaces=frozenset(GPU_SYMPTOMS & replaces), settles=True)
    else:
        found = fact("finding.kernel", name=names[0], others=others)
        yield Finding(found, "gpu_kernel", "gpu", replaces=GPU_SYMPTOMS, settles=True)
