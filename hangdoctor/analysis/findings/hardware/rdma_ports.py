"""RDMA ports of the job's that have gone down, or count errors."""

from collections.abc import Iterator

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.findings.finding import GPU_SYMPTOMS, Finding
from hangdoctor.analysis.job import Host, Job
from hangdoctor.analysis.job.ports import is_down, name_of, rise
from hangdoctor.knowledge import infiniband
from hangdoctor.model import Culprit, Port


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


def find(job: Job) -> Iterator[Finding]:
    ports = [(host, port) for host in job.hosts for port in host.snapshot.ports]
    # A link explains nothing where nobody waits for it.
    communicates = bool(ports) and any(thread.has("communicates") for thread in job.entries)
    for host, port in sorted(ports, key=lambda pair: (not is_down(pair[1]), not _went_down(pair[1]))):
        if trouble := _trouble(host, port):
            yield Finding(
                trouble,
                "transport",
                "collective",
                Culprit(host.snapshot.host),
                replaces=GPU_SYMPTOMS if communicates else frozenset(),
                observed=bool(port.opened) and _went_down(port),
                now=fact("now.check_port", port=name_of(port), device=port.device, host=host.snapshot.host),
            )
