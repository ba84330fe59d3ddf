"""A collective of which there is no record: it is taken to need every rank, and leads to those that are not in it."""

from collections.abc import Collection

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import Group, Job, ProcessNode, ThreadNode, gpu_load
from hangdoctor.analysis.job.communicators import communicators_of, is_forming
from hangdoctor.analysis.job.places import on_line
from hangdoctor.analysis.needs import Edge, End, Need, Ranking
from hangdoctor.analysis.parties import family, ranks, serving
from hangdoctor.analysis.parties.idle_ranks import queued_ranks
from hangdoctor.analysis.parties.links import address_of
from hangdoctor.analysis.parties.ranks import communicating, unseen_ranks
from hangdoctor.analysis.resolve import idle_ranks
from hangdoctor.analysis.resolve.base import Moving, leads_on, resolves, stuck, unclear, unexplained
from hangdoctor.analysis.resolve.ranks import links, mismatches
from hangdoctor.analysis.resolve.ranks.gpu import device, recorded_wait
from hangdoctor.analysis.topology import claims
from hangdoctor.knowledge.ranks import standard
from hangdoctor.model import Culprit

# Each rank that has not finished is an entry of its own, so a few edges lose nothing and keep the graph linear.
_MOST_AWAITED = 8


@resolves("collective", "rendezvous", "mpi")
def resolve_collective(job: Job, thread: ThreadNode) -> Need:
    if gpu_load.load_under(thread) == "working":
        return device(job, thread)
    if need := recorded_wait(job, thread):
        return need
    if thread.proc.group:
        return leads_on([Edge(thread.proc.group)])
    if thread.mechanism == "rendezvous":
        return Need(stuck(thread, "rendezvous", "end.peers_not_come"))
    return Need(unexplained(thread, "why.peers_unseen"))


@resolves("finalize")
def finalize(job: Job, thread: ThreadNode) -> Need:
    """Return the wait for the ranks that have not finished. Their own waits tell whether they need this rank."""
    members = thread.proc.group.members if thread.proc.group else []
    edges = tuple(Edge(proc.main) for proc in members if not (proc.dead or proc.main.has("leaves")))
    return Need(unclear(fact("end.all_leaving", who=thread)), edges[:_MOST_AWAITED])


@resolves("transfer")
def transfer(job: Job, thread: ThreadNode) -> Need:
    return Need(unclear(fact("end.was_running", who=thread)))


def _gone(procs: list[ProcessNode]) -> list[ProcessNode]:
    """Return the ranks that have ended or are exiting, the failed ones first."""
    gone = [proc for proc in procs if proc.main.mechanism == "dead" or "exiting" in proc.main.roles]
    return sorted(gone, key=lambda proc: not (proc.record.exit and proc.record.exit.status))


def _left(proc: ProcessNode, is_certain: bool, inferred: Fact | None = None) -> End:
    status = family.known_status(proc)
    ranking = Ranking.UNCLEAR if proc.record.vanished else Ranking.STUCK
    if status is not None and is_certain:
        ranking = Ranking.PERMANENT
    reason = fact("end.rank_ended" if proc.dead else "end.rank_left", who=proc, status=status)
    seen = family.logged_failure(proc, r"Traceback \(most")
    return End(ranking, "rank_exited", reason, blame=proc.main, seen=seen, inferred=inferred)


def _idle(procs: list[ProcessNode], queued: Collection[ProcessNode] = ()) -> End | None:
    if raised := idle_ranks.raised(procs):
        return raised
    for proc in procs:
        if proc.main.is_idle and proc not in queued and not serving.listeners(proc):
            reason, why = fact("end.rank_idle", who=proc), fact("inferred.will_not_call")
            return End(Ranking.STUCK, "rank_mismatch", reason, blame=proc.main, inferred=why)
    return None


def left_or_idle(procs: list[ProcessNode], is_certain: bool) -> End | None:
    """Return the end of a collective that needs these ranks, if one of them has left or idles and will never come."""
    return _left(gone[0], is_certain) if (gone := _gone(procs)) else _idle(procs)


def _rank_left(group: Group) -> End | None:
    gone = _gone(group.members)
    if not gone or len(gone) == len(group.members):
        return None
    is_assumed = gone[0].coverage.family and not ranks.awaits_every_rank(group)
    has_failed = family.known_status(gone[0])
    elsewhere = [proc.main for proc in group.members if proc not in gone and not communicating(proc)]
    if is_assumed and any(thread.may_be_working or not has_failed for thread in elsewhere):
        return None
    return _left(gone[0], not is_assumed, fact("inferred.assumed_group") if is_assumed else None)


def _shares_its_address(proc: ProcessNode, group: Group, missing: list[int]) -> bool:
    """Return whether the communicator of the whole world has the missing ranks at this rank's own address."""
    for part in communicators_of(proc):
        if (part.rank, part.size) == (proc.rank, group.size) and (own := address_of(proc, part, part.rank)):
            return all(address_of(proc, part, rank) == own for rank in missing)
    return False


def _all_local(job: Job, group: Group, missing: list[int]) -> bool:
    """Return whether one launcher on this host started every rank, and each of its children is a known rank."""
    first = group.members[0]
    launcher = first.parent if first.parent and not first.parent.group else None
    if not first.coverage.family or launcher is None or any(gap.kind != "unsupported" and gap.pid for gap in job.gaps):
        return False
    local_size = claims.number(first, standard().local_size)
    accounted = all(child.rank is not None for child in family.live_children(launcher))
    if _shares_its_address(first, group, missing):
        return accounted
    address = claims.meeting_point(first)
    host = address[0] if address else first.variables.get(standard().address)
    return accounted and (local_size == group.size if local_size else host in ("127.0.0.1", "localhost"))


def _forms_its_group(thread: ThreadNode) -> bool:
    """Return whether a rank waits for its peers to meet. torch makes a communicator inside its first collective."""
    return thread.mechanism == "rendezvous" or is_forming(thread.proc)


def _rendezvous(group: Group, inside: dict[ProcessNode, ThreadNode], missing: list[int]) -> End:
    if end := mismatches.of_addresses(inside) or mismatches.of_unique_ids(inside):
        return end
    forming = [proc for proc, thread in inside.items() if _forms_its_group(thread)]
    if missing and forming[0].coverage.family:
        reason, thing = fact("end.never_formed", size=group.size, ranks=missing), fact("thing.ranks", ranks=missing)
        why = fact("inferred.no_such_process")
        return End(Ranking.STUCK, "rendezvous", reason, thing, Culprit(rank=missing[0]), inferred=why)
    reason = fact("end.still_forming", procs=forming)
    return End(Ranking.STUCK, "rendezvous", reason, blame=inside[forming[0]], inferred=fact("inferred.no_missing_peer"))


def _silent_host(job: Job, group: Group, missing: list[int]) -> str | None:
    return next((gap.host for gap in job.capture.gaps if gap.host and (missing or not group.size)), None)


def ranks_missing(job: Job, group: Group, missing: list[int]) -> End | None:
    """Return the end for ranks that were not seen, if the reason is known: they have exited, or a host is silent."""
    if missing and _all_local(job, group, missing):
        reason, thing = fact("end.ranks_gone", ranks=missing), fact("thing.ranks", ranks=missing)
        blame = Culprit(group.members[0].host.snapshot.host, missing[0])
        return End(Ranking.STUCK, "rank_exited", reason, thing, blame, inferred=fact("inferred.no_such_child"))
    if silent := _silent_host(job, group, missing):
        reason, thing = fact("end.host_silent", host=silent), fact("thing.unread_host", host=silent)
        blame = Culprit(silent, missing[0] if len(missing) == 1 else None)
        return End(Ranking.WAITING, "unknown", reason, thing, blame, guess=True)
    return None


def why_unrecorded(group: Group) -> Fact:
    records = [proc.flight_record for proc in group.members if proc.flight_record]
    if any(recorded.backend == "nccl2" for record in records for recorded in record.process_groups):
        return fact("why.nccl2")
    if all(map(communicators_of, group.members)) and not any(record.entries for record in records):
        return fact("why.only_launches")
    if not records and any(proc.record.rank_state or proc.main.has("spins") for proc in group.members):
        return fact("why.no_recorder")
    if len(records) < len(group.members):
        return fact("why.no_records")
    return fact("why.none_pending" if any(record.entries for record in records) else "why.recorder_off")


def _all_inside(job: Job, group: Group, inside: dict[ProcessNode, ThreadNode]) -> End:
    missing, first = unseen_ranks(group), next(iter(inside.values()))
    is_live = first.proc.coverage.family
    if any(map(_forms_its_group, inside.values())) and not _silent_host(job, group, missing):
        return _rendezvous(group, inside, missing)
    if end := links.broken_link(job, list(inside), has_unseen=bool(missing)) or ranks_missing(job, group, missing):
        return end
    if not (missing and is_live) and (mismatch := mismatches.of_calls(list(inside.values()))):
        return mismatch
    if missing or not is_live or len(inside) < 2:
        others = fact("thing.ranks", ranks=missing) if missing else fact("word.any_other_ranks")
        reason = fact("end.ranks_unseen", procs=list(inside), first=first, others=others)
        # Of several ranks that wait alike, none is to blame. Their line still says where the job stands.
        blame = first if len(inside) == 1 else on_line(Culprit(), first.wait.place)
        seen = links.awaited_elsewhere(list(inside))
        return End(Ranking.WAITING, "unknown", reason, blame=blame, seen=seen, guess=True)
    if not any(thread.has("collective") for thread in inside.values()) and links.have_launched_alike(list(inside)):
        return links.all_launched(list(inside))
    reason = fact("end.same_place", why=why_unrecorded(group))
    return End(Ranking.WAITING, "unknown", reason, blame=Culprit(), seen=links.without_a_link(list(inside)))


def _ranks_inside(group: Group, moving: Moving) -> dict[ProcessNode, ThreadNode]:
    """Return the ranks that wait for the others and do no work, each with its waiting thread."""
    inside = {}
    for proc in group.members:
        thread = communicating(proc)
        if thread and not moving(thread) and gpu_load.load_under(thread) != "working":
            inside[proc] = thread
    return inside


def resolve_group(job: Job, group: Group, moving: Moving) -> Need:
    if left := _rank_left(group):
        return Need(left)
    inside = _ranks_inside(group, moving)
    outside = [proc for proc in group.members if proc not in inside and not proc.dead]
    outside = [proc for proc in outside if "exiting" not in proc.main.roles] or outside
    queued = dict.fromkeys(queued_ranks(group) if inside else ())
    if inside and (idle := _idle(outside, queued)):
        return Need(idle)
    outside = [proc for proc in outside if proc not in queued]
    if queued and not outside:
        link = links.broken_link(job, [*inside, *queued], has_unseen=bool(unseen_ranks(group)))
        return Need(link or idle_ranks.all_queued(list(inside.values()), list(queued)))
    if outside or not inside:
        edges = tuple(Edge(communicating(proc) or proc.main) for proc in outside)
        return Need(unexplained(group.members[0].main), edges)
    return Need(_all_inside(job, group, inside))
