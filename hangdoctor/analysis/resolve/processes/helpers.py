"""Waits for processes that the chain otherwise ignores: a library's service, compile workers, or another run."""

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, ProcessNode, ThreadNode
from hangdoctor.analysis.needs import Edge, End, Need, Ranking
from hangdoctor.analysis.parties import family
from hangdoctor.analysis.resolve.base import guesses, resolves, unclear
from hangdoctor.knowledge.names import COMPILE_BACKLOG


@resolves("helper")
def helper(job: Job, thread: ThreadNode) -> Need:
    services = family.services(job, thread.proc)
    links = (file.socket for service in services for file in service.record.files if file.socket)
    peer = next((link.peer for link in links if link.protocol == "tcp" and link.peer), None)
    # A service may upload for hours, or retry between pauses, so only a service that cannot run shows a hang.
    end = unclear(fact("end.awaits_helper", who=thread, peer=peer))
    return Need(end, tuple(Edge(service.main) for service in services if service.main.mechanism == "stopped"))


def owing_compilers(proc: ProcessNode) -> tuple[Edge, ...]:
    """Return edges to the workers that compile. If none does, a stopped or dead worker keeps the task or its result."""
    values = (value for thread in proc.python_threads for value in thread.wait.sample.values)
    if not any(value.number and COMPILE_BACKLOG.fullmatch(value.name) for value in values):
        return ()
    workers = [worker.main for worker in proc.descendants() if "compile_pool" in worker.roles and not worker.dead]
    if workers:
        busy = [worker for worker in workers if "compiling" in worker.roles]
        owing = busy or [worker for worker in workers if worker.mechanism == "stopped"]
    else:
        # A dead process has no command line. Nor does its pipe close, since the parent keeps both ends (torch 2.13).
        owing = [child.main for child in proc.children if child.record.exit and child.record.exit.status]
    return guesses(owing, "firm", "inferred.owes_compile")


def build_elsewhere(thread: ThreadNode, holders: list[ProcessNode]) -> End | None:
    """Return an end if another run may hold the lock while it builds. Its compilers are children, and are not read."""
    for outsider in thread.proc.host.procs:
        if outsider.record.in_job or outsider.main.has("halted"):
            continue
        if outsider in holders and "compiling" in outsider.main.roles:
            return End(Ranking.UNCLEAR, "file_lock", fact("end.holder_compiles", who=thread, holder=outsider))
        if "compiling" in thread.roles and outsider.coverage.gaps and not outsider.python_threads:
            return End(Ranking.UNCLEAR, "file_lock", fact("end.sharer_unread", who=thread, other=outsider))
    return None
