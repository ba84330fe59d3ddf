"""A collective that every rank has entered: the link on which its data is held up, or why none can be named."""

from collections import Counter

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import Job, ProcessNode
from hangdoctor.analysis.job.communicators import communicators_of, counts_of
from hangdoctor.analysis.needs import End, Ranking
from hangdoctor.analysis.parties.links import BrokenLink, address_of, broken_links, unseen_senders
from hangdoctor.model import Culprit
from hangdoctor.phrases import grouped


def _on_its_host(proc: ProcessNode) -> Fact:
    return fact("word.rank_on", who=proc, host=proc.host.snapshot.host)


def _far_end(link: BrokenLink) -> Fact:
    if link.receiver:
        return _on_its_host(link.receiver)
    address = (link.socket.peer or "") if link.socket else ""
    return fact("word.rank_at", address=address.rpartition(":")[0])


def _shown_by(link: BrokenLink, others: int) -> Fact:
    signs = []
    if socket := link.socket:
        counts = {"unsent": socket.unsent, "retries": socket.retries}
        signs.append(fact("word.unacknowledged", local=socket.local, peer=socket.peer, **counts))
    if link.steps:
        signs.append(fact("word.steps_under_way", sender=link.sender, receiver=link.receiver, steps=link.steps))
    if others:
        signs.append(fact("word.more_links", count=others))
    return fact("seen.broken_link", signs=signs)


def _at_fault(links: list[BrokenLink]) -> tuple[BrokenLink, ProcessNode]:
    """Return the link to name, and its end to blame: the one that most broken links share, or else the sender."""
    ends = Counter(end for link in links for end in (link.sender, link.receiver))
    hosts = Counter(end.host for link in links for end in (link.sender, link.receiver) if end)
    choices = [(link, end) for link in links for end in (link.sender, link.receiver) if end]
    return max(choices, key=lambda pair: (hosts[pair[1].host], ends[pair[1]], pair[0].socket is not None))


def broken_link(job: Job, procs: list[ProcessNode], has_unseen: bool) -> End | None:
    """Return the end of a collective among these ranks, if data is seen not to get from one of them to another."""
    if not (links := broken_links(job, procs, has_unseen)):
        return None
    link, blamed = _at_fault(links)
    ends = {"sender": _on_its_host(link.sender), "receiver": _far_end(link)}
    inferred = None
    if link.socket is None:
        inferred = fact("inferred.link_or_proxy", receiver=link.receiver)
    elif link.receiver is None:
        inferred = fact("inferred.peer_is_a_rank")
    reason, thing, seen = fact("end.broken_link", **ends), fact("thing.link", **ends), _shown_by(link, len(links) - 1)
    return End(Ranking.STUCK, "transport", reason, thing, blamed, seen, inferred, now=fact("now.check_link"))


def awaited_elsewhere(procs: list[ProcessNode]) -> Fact | None:
    """Return which rank that was not read is waited for, and where it is."""
    for receiver, communicator, rank in unseen_senders(procs)[:1]:
        address = address_of(receiver, communicator, rank)
        return fact("seen.awaits_unread_rank", who=receiver, rank=rank, name=communicator.name, address=address)
    return None


def without_a_link(procs: list[ProcessNode]) -> Fact | None:
    """Return why NCCL's communicators name no link, if they were read."""
    read = [part.transfers for proc in procs for part in communicators_of(proc) if part.transfers is not None]
    if not read:
        return None
    return fact("seen.nothing_under_way" if any(read) else "seen.no_proxy")


def have_launched_alike(procs: list[ProcessNode]) -> bool:
    """Return whether every rank of every communicator was read, and all agree in their counts and their last call."""
    parts = [communicators_of(proc) for proc in procs]
    by_name = grouped((part.name, part) for own in parts for part in own)
    for members in by_name.values():
        first = members[0]
        if len(members) < first.size or any(counts_of(part) != counts_of(first) for part in members):
            return False
        has_launched = any((counts_of(first) or {}).values()) or first.total
        last_calls = {(part.last_calls or ())[-1:] for part in members}
        if has_launched and (len(last_calls) > 1 or () in last_calls):
            return False
    return all(parts) and any(members[0].last_calls for members in by_name.values())


def all_launched(procs: list[ProcessNode]) -> End:
    """Return the end of a wait in which NCCL shows no difference between the ranks, and no link either."""
    reason, why = fact("end.all_launched"), fact("inferred.launches_agree")
    return End(Ranking.WAITING, "transport", reason, blame=Culprit(), seen=without_a_link(procs), inferred=why)
