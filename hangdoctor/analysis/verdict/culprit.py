"""The rank, process and line that a verdict names."""

from msgspec.structs import replace

from hangdoctor.analysis.chain import Chain
from hangdoctor.analysis.job import Job, ProcessNode, ThreadNode
from hangdoctor.knowledge.paths import owner
from hangdoctor.model import Culprit, Frame


def _on_line(culprit: Culprit, place: Frame | None) -> Culprit:
    return replace(culprit, file=place.file, line=place.line, function=place.function) if place else culprit


def _at(who: ThreadNode | ProcessNode) -> Culprit:
    thread = who if isinstance(who, ThreadNode) else who.main
    proc = thread.proc
    return _on_line(Culprit(proc.host.snapshot.host, proc.rank, proc.record.pid, thread.record.tid), thread.wait.place)


def _process_of(job: Job, blame: Culprit) -> ProcessNode | None:
    if blame.rank is not None:
        return next((proc for group in job.groups for proc in group.members if proc.rank == blame.rank), None)
    on_host = (proc for proc in job.members if blame.pid and proc.host.snapshot.host == blame.host)
    return next((proc for proc in on_host if proc.record.pid == blame.pid), None)


def _blamed(job: Job, chain: Chain, by_finding: Culprit | None) -> Culprit:
    if by_finding:
        proc = None if by_finding.file else _process_of(job, by_finding)
        return _at(proc) if proc else by_finding
    if isinstance(chain.end.blame, Culprit):
        return chain.end.blame
    if chain.end.blame:
        return _at(chain.end.blame)
    return _at(chain.threads[-1]) if chain.threads else Culprit()


def find_culprit(job: Job, chain: Chain, by_finding: Culprit | None) -> Culprit:
    culprit = _blamed(job, chain, by_finding)
    if (culprit.file and owner(culprit.file) == "user") or not culprit.pid or not job.watched:
        return culprit
    # A tool or a dead child has no line of the user's, so it gets the one on which its own rank waits for it.
    places = (thread.wait.place for thread in reversed(chain.threads) if thread.proc.rank == culprit.rank)
    return _on_line(culprit, next((each for each in places if each and owner(each.file or "") == "user"), None))
