"""The kernel log's Xids: which of them stop work, and which of those are this job's."""

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.findings.finding import GPU_SYMPTOMS, Finding, note
from hangdoctor.analysis.findings.hardware import gpu_owners
from hangdoctor.analysis.findings.hardware.gpu_owners import Owner, cuda_users, is_list_whole, owner_of, stranded
from hangdoctor.analysis.findings.logs.last_word import HasStall, LastWords
from hangdoctor.analysis.job import Host
from hangdoctor.formats.logs.kernel import is_continuation, marked_fatal, parse_xids
from hangdoctor.knowledge.catalog import XidMeaning, xid_meanings
from hangdoctor.model import Cause, Culprit, Gpu, Xid

GPU_AFTERMATH: frozenset[Cause] = GPU_SYMPTOMS | {"child_died", "rank_exited", "queue_starved", "driver_stall"}
"""What the chain of waits comes to after a GPU has failed."""
_OFF_THE_BUS = 79


def _bus(address: str | None) -> str:
    """Return a PCI address in the kernel's form, with a 4-digit domain. NVML writes 8 digits, and a function."""
    return (address or "").lower().partition(".")[0][-10:]


def _meaning(xid: Xid) -> XidMeaning | None:
    return None if xid.switch else xid_meanings().get(xid.code or _OFF_THE_BUS)


def _is_fatal(xid: Xid) -> bool:
    known, marked = _meaning(xid), marked_fatal(xid)
    return bool(known and known.fatal) if marked is None else marked


def _is_contained(xid: Xid) -> bool:
    """Return whether an Xid ends one process, and spares the others on its GPU."""
    known = _meaning(xid)
    return known is not None and known.contained


def _gpus_by_bus(host: Host) -> dict[str, Gpu]:
    by_bus = {_bus(gpu.bus_id): gpu for gpu in host.gpus if gpu.bus_id}
    # A lost GPU no longer tells its address. One such GPU and one failed address that is left over are a pair.
    lost = [gpu for gpu in host.gpus if gpu.fault and not gpu.bus_id]
    failures = (xid for xid in host.snapshot.xids or () if not xid.switch and _is_fatal(xid) and not _is_contained(xid))
    left_over = {_bus(xid.bus_id) for xid in failures} - by_bus.keys()
    if len(lost) == len(left_over) == 1:
        by_bus[left_over.pop()] = lost[0]
    return by_bus


def _job_ids(host: Host) -> set[int]:
    """Return every id by which an Xid may name the job: a process's, a thread's, or that of a child that has ended."""
    ids: set[int | None] = set()
    for record in (proc.record for proc in host.procs if proc.record.in_job):
        ids |= {record.pid, *(thread.tid for thread in record.threads), *(end.pid for end in record.ended_children)}
    return set(filter(None, ids))


def _owner_of_switch(host: Host) -> Owner:
    """Return whose an NVSwitch's fault is. NVML lists no switch, and the line does not say whose link failed."""
    if not host.snapshot.live:
        return "job"
    used = [gpu for gpu in host.gpus if owner_of(host, gpu) != "other"]
    # A job on one GPU uses no switch.
    return "unsure" if len(used) > 1 or (cuda_users(host) and not used) else "other"


def _owner_of_unlisted(host: Host, xid: Xid) -> Owner:
    is_lost = (xid.code or _OFF_THE_BUS) == _OFF_THE_BUS
    if not host.snapshot.live:
        return "job" if is_lost or not is_list_whole(host) else "other"
    if not (users := cuda_users(host)):
        return "other"
    if stranded(host):
        return "job" if is_lost else "unsure"
    if not is_list_whole(host):
        return "other" if _is_contained(xid) and any(proc.held_gpu for proc in users) else "unsure"
    # A GPU that has fallen off the bus may have left the list, and its rank then holds nothing, unlike the others.
    return "unsure" if is_lost and len({proc.held_gpu is None for proc in users}) > 1 else "other"


def _owner(host: Host, gpu: Gpu | None, same: list[Xid]) -> Owner:
    xid, pids = same[0], {repeat.pid for repeat in same}
    if xid.switch:
        return _owner_of_switch(host)
    owner = owner_of(host, gpu) if gpu else _owner_of_unlisted(host, xid)
    # The kernel logs the host's PIDs, which are not a container's.
    has_hosts_pids = host.snapshot.live and not host.snapshot.machine.in_container
    if not _is_contained(xid) or not has_hosts_pids or None in pids:
        return owner
    if pids & _job_ids(host):
        return "job"
    return "other" if owner == "other" or pids <= host.by_pid.keys() else "unsure"


def _fact(gpu: Gpu | None, same: list[Xid]) -> Fact:
    xid, count = same[0], sum(not is_continuation(repeat) for repeat in same)
    known, marked = _meaning(xid), marked_fatal(xid)
    meaning: Fact | str | None = known.meaning if known else None
    if marked is not None:
        meaning = meaning or fact("fault.switch_error" if xid.switch else "fault.an_error")
        meaning = fact("fault.fatal" if marked else "fault.not_fatal", meaning=meaning)
    key = "finding.switch_xid" if xid.switch else "finding.xid"
    return fact(
        key if xid.code else "finding.kernel_log",
        code=xid.code,
        where=fact("word.gpu", index=gpu.index) if gpu else xid.bus_id,
        repeats=fact("word.times", count=count) if count > 1 else None,
        meaning=meaning,
        action=known.action if known and marked is None and not known.fatal else None,
    )


def _of_another_job(host: Host, gpu: Gpu | None, xid: Xid, fault: Fact) -> Fact:
    if gpu and owner_of(host, gpu) != "other":
        return fact("finding.others_xid", fault=fault, pid=xid.pid)
    may_be_listed = gpu or xid.switch or not is_list_whole(host)
    return fact("finding.unused_gpu" if may_be_listed else "finding.unlisted_gpu", fault=fault)


def _blame(host: Host, gpu: Gpu | None, xid: Xid) -> Culprit:
    """Return the user of an Xid's GPU. The process that the Xid names is often a victim, such as nvidia-smi."""
    if gpu is None and not xid.switch and (procs := stranded(host)):
        return Culprit(host.snapshot.host, procs[0].rank, procs[0].record.pid)
    return gpu_owners.blame_user(host, gpu)


def _finding(host: Host, gpu: Gpu | None, same: list[Xid]) -> Finding:
    xid, fault = same[0], _fact(gpu, same)
    if not _is_fatal(xid):
        return note(fault)
    if (owner := _owner(host, gpu, same)) == "other":
        return note(_of_another_job(host, gpu, xid, fault))
    known = _meaning(xid)
    action = known.action if known else None
    finding = Finding(fault, "gpu_fault", "gpu", _blame(host, gpu, xid), replaces=GPU_AFTERMATH, now=action)
    if owner == "job":
        return finding._replace(stalled=True)
    # An Xid that may be a neighbour's can explain a stall, but never shows that there is one.
    return finding._replace(fact=fact("finding.unsure_gpu", fault=fault), observed=False)


def _by_kind(host: Host) -> list[tuple[Gpu | None, list[Xid]]]:
    """Return the lines of each code on each GPU. If some of those lines are fatal, return only the fatal ones."""
    xids: dict[object, list[Xid]] = {}
    for xid in host.snapshot.xids or ():
        xids.setdefault((xid.code, xid.bus_id, xid.switch), []).append(xid)
    gpus = _gpus_by_bus(host)
    return [(gpus.get(_bus(same[0].bus_id)), list(filter(_is_fatal, same)) or same) for same in xids.values()]


def of_xids(host: Host) -> list[Finding]:
    """Return a note for each of a host's Xids, whichever job they belong to."""
    return [note(_fact(gpu, same)) for gpu, same in _by_kind(host)]


def _stall_test(xid: Xid) -> HasStall:
    kind = xid.code, xid.bus_id
    return lambda lines: any((logged.code, logged.bus_id) == kind and _is_fatal(logged) for logged in parse_xids(lines))


def weigh_xids(host: Host, last_words: LastWords) -> list[Finding]:
    return [last_words.weighed(_finding(host, gpu, same), _stall_test(same[0])) for gpu, same in _by_kind(host)]
