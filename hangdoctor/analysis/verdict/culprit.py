"""The rank, process and line that a verdict names."""

from hangdoctor.analysis.chain import Chain
from hangdoctor.analysis.findings import Finding
from hangdoctor.analysis.job import Job, ProcessNode, ThreadNode
from hangdoctor.analysis.job.places import on_line
from hangdoctor.knowledge.paths import owner
from hangdoctor.model import Culprit


def _as_culprit(who: ThreadNode | ProcessNode) -> Culprit:
    thread = who if isinstance(who, ThreadNode) else who.main
    proc = thread.proc
    return on_line(Culprit(proc.host.snapshot.host, proc.rank, proc.record.pid, thread.record.tid), thread.wait.place)


def _process_of(job: Job, blame: Culprit) -> ProcessNode | None:
    if blame.rank is not None:
        return next((proc for group in job.groups for proc in group.members if proc.rank == blame.rank), None)
    on_host = (proc for proc in job.members if blame.pid and proc.host.snapshot.host == blame.host)
    return next((proc for proc in on_host if proc.record.pid == blame.pid), None)


def _blamed(job: Job, chain: Chain, deciding: Finding | None) -> Culprit:
    if deciding and deciding.blame:
        proc = None if deciding.blame.file else _process_of(job, deciding.blame)
        return _as_culprit(proc) if proc else deciding.blame
    if isinstance(chain.end.blame, Culprit):
        return chain.end.blame
    if chain.end.blame:
        return _as_culprit(chain.end.blame)
    return _as_culprit(chain.threads[-1]) if chain.threads else Culprit()


def find_culprit(job: Job, chain: Chain, deciding: Finding | None) -> Culprit:
    culprit = _blamed(job, chain, deciding)
    is_in_user_code = culprit.file and owner(culprit.file) == "user"
    if is_in_user_code or not culprit.pid or not job.watched:
        return culprit
    # A tool or a dead child has no line of the user's, so it gets the line on which its own rank waits for it.
    places = (thread.wait.place for thread in reversed(chain.threads) if thread.proc.rank == culprit.rank)
    return on_line(culprit, next((place for place in places if place and owner(place.file or "") == "user"), None))
