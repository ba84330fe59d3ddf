"""Which of a capture's hosts have nothing to do with each other, as the pods of a selector may not."""

from collections.abc import Hashable, Iterator

from hangdoctor.analysis.job import Group, Host, Job, ProcessNode
from hangdoctor.analysis.job.channels import socket_peer
from hangdoctor.knowledge.ranks import job_variables, standard
from hangdoctor.phrases import grouped


def _launch_of(proc: ProcessNode) -> Hashable:
    address = proc.variables.get(standard().address, "")
    is_local = address == "localhost" or address.startswith("127.")
    return proc.host if is_local else address, *map(proc.variables.get, job_variables())


def _is_several_jobs(group: Group) -> bool:
    """Return whether living ranks share their numbers. One job's variables may well differ from host to host."""
    numbers = [proc.rank for proc in group.members if proc.rank is not None and not proc.dead]
    return len(set(numbers)) < len(numbers)


def _is_one_job(job: Job) -> bool:
    """Return whether the ranks of one job are on every host, as is usual. No other tie then matters."""
    everywhere = (group for group in job.groups if len({proc.host for proc in group.members}) == len(job.hosts))
    return not all(map(_is_several_jobs, everywhere))


def _ties(job: Job) -> Iterator[tuple[Host, Hashable]]:
    """Yield each host with each thing that it is tied to. Hosts that share a tie belong together."""
    for group in job.groups:
        is_several = _is_several_jobs(group)
        yield from ((proc.host, (group, _launch_of(proc) if is_several else None)) for proc in group.members)
    for proc in job.members:
        # This ties two captures of one process.
        yield proc.host, (proc.host.snapshot.host, proc.record.pid, proc.record.command)
        if proc.record.pool:
            yield proc.host, "a cluster"
        for file in proc.record.files:
            if file.socket and file.socket.protocol == "tcp" and (peer := socket_peer(job, proc, file)):
                yield from ((proc.host, peer.host), (peer.host, peer.host))


def separate_parts(job: Job) -> list[list[Host]]:
    """Return the watched hosts, in sets that have no tie to each other. A paste shows too little to tell."""
    hosts = [host for host in job.hosts if host.snapshot.live]
    if len(hosts) < 2 or _is_one_job(job):
        return [hosts]
    ties = set(_ties(job))
    ties_of, hosts_with = grouped(ties), grouped((tie, host) for host, tie in ties)
    parts, unplaced = [], set(hosts)
    for first in hosts:
        if first not in unplaced:
            continue
        unplaced.remove(first)
        part = [first]
        for host in part:
            for tie in ties_of.get(host, ()):
                tied = unplaced.intersection(hosts_with.pop(tie, ()))
                part += tied
                unplaced -= tied
        parts.append(part)
    return parts
