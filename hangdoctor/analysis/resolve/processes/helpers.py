"""A call that waits for a library's service process, which is otherwise no part of the job's work."""

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, ThreadNode
from hangdoctor.analysis.needs import Edge, Need
from hangdoctor.analysis.parties import family
from hangdoctor.analysis.resolve.candidates import unclear
from hangdoctor.analysis.resolve.registry import resolves


@resolves("helper")
def helper(job: Job, thread: ThreadNode) -> Need:
    services = family.services(job, thread.proc)
    links = (file.socket for service in services for file in service.record.files if file.socket)
    peer = next((link.peer for link in links if link.protocol == "tcp" and link.peer), None)
    # A service may upload for hours, or retry between pauses, so only a service that cannot run shows a hang.
    end = unclear(fact("end.awaits_helper", who=thread, peer=peer))
    return Need(end, tuple(Edge(service.main) for service in services if service.main.mechanism == "stopped"))
