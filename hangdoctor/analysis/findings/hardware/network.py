"""Trouble in the network: ranks that NCCL's RAS service reports, and RDMA ports that are down or count errors."""

from collections.abc import Iterator

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.findings.finding import GPU_SYMPTOMS, Finding
from hangdoctor.analysis.job import Host, Job
from hangdoctor.analysis.job.ports import is_down, name_of, rise
from hangdoctor.analysis.records.ras_counts import largest_communicator
from hangdoctor.knowledge import infiniband
from hangdoctor.model import Cause, Culprit, Port

_MOST_RANKS = 3


def of_ras(job: Job) -> Iterator[Finding]:
    """Yield the ranks that NCCL's RAS service cannot reach, and then the ranks that report an error."""
    troubled = [rank for reply in largest_communicator(job)[-1:] for rank in reply.ranks if rank.missing or rank.error]
    for rank in sorted(troubled, key=lambda rank: not rank.missing)[:_MOST_RANKS]:
        where = fact("word.process_on", pid=rank.pid, host=rank.host) if rank.host else None
        trouble = fact("finding.ras_silent" if rank.missing else "finding.ras_error", rank=rank.rank, where=where)
        cause: Cause = "rank_exited" if rank.missing else "transport"
        blame = Culprit(rank.host, rank.rank, rank.pid)
        yield Finding(trouble, cause, "collective", blame, replaces=GPU_SYMPTOMS, observed=not rank.missing)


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
            yield Finding(trouble, "transport", "collective", blame, replaces=replaces, observed=observed, now=now)
