"""Trouble in the network: what NCCL's communicators and its RAS service report, and RDMA ports that fail."""

from collections.abc import Iterator
from itertools import islice

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.findings.finding import GPU_SYMPTOMS, Finding, note
from hangdoctor.analysis.job import Host, Job, ProcessNode
from hangdoctor.analysis.job.communicators import communicators_of, has_failed
from hangdoctor.analysis.job.ports import is_down, name_of, rise
from hangdoctor.analysis.parties.ranks import communicating
from hangdoctor.analysis.records.ras_counts import Numbering
from hangdoctor.knowledge import infiniband
from hangdoctor.model import Cause, Culprit, Port, RasRank
from hangdoctor.model.communicators import Communicator

_MOST_RANKS = 3
# ncclResult_t. The socket transport gives ncclInvalidUsage for a message larger than its receiver expects (2.30.7).
_INVALID_USAGE, _REMOTE_ERROR = 5, 6
_ERROR_NAMES = {
    1: "ncclUnhandledCudaError",
    2: "ncclSystemError",
    3: "ncclInternalError",
    4: "ncclInvalidArgument",
    _INVALID_USAGE: "ncclInvalidUsage",
    _REMOTE_ERROR: "ncclRemoteError",
}
_ERROR_CAUSES: dict[int | None, Cause] = {2: "transport", _INVALID_USAGE: "rank_mismatch", _REMOTE_ERROR: "transport"}


def _of_ras_rank(rank: RasRank, number: int | None) -> Finding:
    where = fact("word.process_on", pid=rank.pid, host=rank.host) if rank.host else None
    shown, blame = rank.rank if number is None else number, Culprit(rank.host, number, rank.pid)
    if not rank.missing:
        trouble = fact("finding.ras_error", rank=shown, where=where)
        return Finding(trouble, "transport", "collective", blame, replaces=GPU_SYMPTOMS)
    # RAS calls a stopped rank dead after a minute, and the job still goes on after SIGCONT (2.24 to 2.32).
    trouble, now = fact("finding.ras_silent", rank=shown, where=where), fact("now.stopped_or_gone")
    finding = Finding(trouble, "rank_exited", "collective", blame, replaces=GPU_SYMPTOMS, now=now)
    return finding._replace(observed=False, was_read=True)


def of_ras(job: Job) -> Iterator[Finding]:
    """Yield the ranks that NCCL's RAS service cannot reach, and then the ranks that report an error."""
    numbering = Numbering(job)
    troubled: dict[object, tuple[RasRank, int | None]] = {}
    for reply in numbering.communicators:
        for rank in (rank for rank in reply.ranks if rank.missing or rank.error):
            number = numbering.in_job(reply, rank)
            troubled.setdefault((rank.host, rank.pid) if number is None else number, (rank, number))
    for rank, number in sorted(troubled.values(), key=lambda pair: not pair[0].missing)[:_MOST_RANKS]:
        yield _of_ras_rank(rank, number)


def _of_failure(proc: ProcessNode, communicator: Communicator) -> Finding:
    blame, name = Culprit(proc.host.snapshot.host, proc.rank, proc.record.pid), communicator.name
    if not communicator.error:
        trouble, now = fact("finding.nccl_aborted", who=proc, name=name), fact("now.see_abort")
        return Finding(trouble, "rank_exited", "collective", blame, replaces=GPU_SYMPTOMS, now=now)
    error = _ERROR_NAMES.get(communicator.error, communicator.error)
    key = "finding.nccl_lost_peer" if communicator.error == _REMOTE_ERROR else "finding.nccl_error"
    trouble, cause = fact(key, who=proc, name=name, error=error), _ERROR_CAUSES.get(communicator.error, "unknown")
    # The rank that notices an error need not be the one that caused it.
    finding = Finding(trouble, cause, "collective", blame, replaces=GPU_SYMPTOMS, settles=True)
    return finding._replace(observed=False, was_read=True)


def _without_the_communicator(job: Job) -> Iterator[Finding]:
    """Yield a note on each rank that was read in full, and has no communicator although its world has formed one."""
    for group in job.groups:
        parts = (part for proc in group.members for part in communicators_of(proc))
        world = next((part for part in parts if part.size == group.size and not part.forming), None)
        read = (proc for proc in group.members if proc.record.nccl and not (proc.dead or proc.coverage.gaps))
        for proc in read:
            if world and not communicators_of(proc):
                yield note(fact("finding.nccl_left", who=proc, name=world.name))._replace(observed=False)


def of_communicators(job: Job) -> Iterator[Finding]:
    """Yield the ranks whose communicator has an error or was aborted. Those that only lost a peer come last."""
    failed = {proc: part for proc in job.members for part in communicators_of(proc) if has_failed(part)}
    # A failure explains nothing where nobody waits for the other ranks.
    is_waiting = bool(failed) and any(map(communicating, job.members))
    ordered = sorted(failed, key=lambda proc: (failed[proc].error == _REMOTE_ERROR, not failed[proc].error))
    for proc in ordered[:_MOST_RANKS]:
        finding = _of_failure(proc, failed[proc])
        if len(failed) > 1 and failed[proc].error == _REMOTE_ERROR:
            # Every rank that needed the lost peer gets this error, so it singles none of them out.
            finding = finding._replace(blame=Culprit())
        yield finding if is_waiting else note(finding.fact)
    yield from islice(_without_the_communicator(job), _MOST_RANKS)


def _went_down(port: Port) -> bool:
    was_up = any(sample.state == infiniband.ACTIVE for sample in port.samples)
    return (was_up and is_down(port)) or rise(port, infiniband.LINK_DOWNED) > 0


def _went_down_earlier(host: Host, port: Port) -> bool:
    """Return whether an open device has lost every port. NCCL closes one that has none at the start (ncclIbInit)."""
    if not port.opened or not all(is_down(sibling) for sibling in host.snapshot.ports if sibling.device == port.device):
        return False
    counters = port.samples[-1].counters if port.samples else {}
    return bool(counters.get(infiniband.LINK_DOWNED)) and any(map(counters.get, infiniband.BYTES_PER_COUNT))


def _trouble(host: Host, port: Port) -> Fact | None:
    where = {"port": name_of(port), "host": host.snapshot.host}
    if _went_down(port):
        return fact("finding.port_went_down", **where)
    if _went_down_earlier(host, port):
        return fact("finding.port_is_down", **where)
    rises = {name.rpartition("/")[2]: rise(port, name) for name in infiniband.ERRORS}
    errors = [fact("word.rose_by", name=name, count=count) for name, count in rises.items() if count]
    return fact("finding.port_errors", errors=errors, **where) if errors else None


def of_ports(job: Job) -> Iterator[Finding]:
    ports = [(host, port) for host in job.hosts for port in host.snapshot.ports]
    # A link explains nothing where nobody waits for it.
    replaces = GPU_SYMPTOMS if ports and any(thread.has("communicates") for thread in job.entries) else frozenset()
    for host, port in sorted(ports, key=lambda pair: (not is_down(pair[1]), not _went_down(pair[1]))):
        if trouble := _trouble(host, port):
            blame, observed = Culprit(host.snapshot.host), bool(port.opened) and _went_down(port)
            now = fact("now.check_port", port=name_of(port), device=port.device, host=host.snapshot.host)
            finding = Finding(trouble, "transport", "collective", blame, replaces=replaces, now=now)
            yield finding._replace(observed=observed, was_read=True)
