"""The evidence that `progressing` and `idle` need. Neither follows from a failure to show a hang."""

from hangdoctor.analysis.certificate import stillness
from hangdoctor.analysis.certificate.terms import Claim
from hangdoctor.analysis.job import Job, ThreadNode, scheduler_roles
from hangdoctor.analysis.parties import quiet_servers, serving


def advances(job: Job, claim: Claim) -> bool:
    """Return whether the party at the end of the chain is seen to change. A declared silence outranks that."""
    root = claim.path[-1] if claim.path else None
    if not isinstance(root, ThreadNode) or job.capture.silence or claim.names_a_fault:
        return False
    if root.motion == "advancing" or scheduler_roles.results_arrive(root):
        return True
    if root.proc.record.vanished:
        return root not in job.entries and not root.proc.group
    if root not in job.entries:
        return False
    return bool(serving.answers(root.proc) or quiet_servers.quick_answers(job, root))


def idles(job: Job, claim: Claim) -> bool:
    """Return whether the chain is seen to end in a wait for work, with no request open and no member stopped."""
    if claim.names_a_fault or not claim.threads or claim.threads[-1].has("halted"):
        return False
    if job.watched and stillness.lacks_its_stack(claim.threads[-1]):
        return False
    members = [proc for proc in job.members if not proc.dead and "helper" not in proc.roles]
    if job.watched and any(proc.record.python and stillness.unread_process(proc) for proc in members):
        return False
    return not any(proc.main.mechanism == "stopped" for proc in members)


def has_ended(job: Job) -> bool:
    """Return whether the job was alive when it was first read, and nothing but its helpers is left now."""
    if job.capture.ended:
        return True
    procs = [proc for proc in job.members if "helper" not in proc.roles]
    if not job.watched or not procs or not all(proc.dead for proc in procs):
        return False
    return any(sample.state not in ("Z", "X") for proc in procs for sample in proc.record.samples[:1])
