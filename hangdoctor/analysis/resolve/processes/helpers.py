"""A call that waits for a library's service process, which is otherwise no part of the job's work."""

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, ThreadNode
from hangdoctor.analysis.needs import Edge, End, Need, Ranking
from hangdoctor.analysis.parties import family
from hangdoctor.analysis.resolve.registry import resolves


@resolves("helper")
def helper(job: Job, thread: ThreadNode) -> Need:
    services = family.services(job, thread.proc)
    links = (file.socket for each in services for file in each.record.files if file.socket)
    peer = next((link.peer for link in links if link.protocol == "tcp" and link.peer), None)
    # It may upload for hours, or retry between pauses, so only a service that cannot run shows a hang.
    end = End(Ranking.UNCLEAR, "unknown", fact("end.awaits_helper", who=thread, peer=peer))
    return Need(end, tuple(Edge(each.main) for each in services if each.main.mechanism == "stopped"))
