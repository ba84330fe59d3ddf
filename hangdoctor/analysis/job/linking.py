"""Builds a host's nodes from its snapshot."""

from hangdoctor.analysis.job.nodes import Coverage, Host, ProcessNode, ThreadNode
from hangdoctor.model import IN_MEMORY, LOCK_HOLDERS, UNTRACEABLE, Gap, Process, Snapshot, Thread, ThreadSample
from hangdoctor.phrases import grouped


def _lacks_calls(record: Process) -> bool:
    """Return whether the process was seen asleep more than once, and never with a system call."""
    asleep = 0
    for thread in record.threads:
        for sample in thread.samples:
            if sample.state == "S" and sample.call:
                return False
            asleep += sample.state == "S"
    return asleep > 1


def _coverage(record: Process, gaps: list[Gap], live: bool) -> Coverage:
    coverage = Coverage(clock=live, threads=live, family=live, gaps=False, lacks_calls=live and _lacks_calls(record))
    if not gaps:
        return coverage
    return coverage._replace(
        gaps=any(gap.kind != "unsupported" for gap in gaps),
        denied=any(gap.kind == "denied" and gap.what == UNTRACEABLE for gap in gaps),
        lacks_holders=any(gap.what == LOCK_HOLDERS for gap in gaps),
    )


def _sampled_threads(record: Process) -> list[Thread]:
    """Return the threads that have samples, the main one first; or else a stand-in that has the process's state."""
    if sampled := [thread for thread in record.threads if thread.samples]:
        return sorted(sampled, key=lambda thread: (not thread.main, thread.tid or 0))
    state = record.samples[-1].state if record.samples else None
    return [Thread((ThreadSample(state=state),), main=True)]


def _link_to_parent(proc: ProcessNode) -> None:
    parent = ancestor = proc.host.by_pid.get(proc.record.parent)
    # Reused PIDs, or a paste from several moments, can make a process its own ancestor.
    while ancestor and ancestor is not proc:
        ancestor = ancestor.parent
    if parent and not ancestor and parent.record.in_job == proc.record.in_job:
        proc.parent = parent
        parent.children.append(proc)


def link_host(snapshot: Snapshot) -> Host:
    host = Host(snapshot)
    gaps = grouped((gap.pid, gap) for gap in snapshot.gaps if gap.pid)
    # By PID, then by rank. Of two with one PID, a process that has vanished comes first, so `by_pid` has the other.
    records = sorted(snapshot.processes, key=lambda record: (record.pid or 0, record.rank or 0, not record.vanished))
    for record in records:
        proc = ProcessNode(record, host, _coverage(record, gaps.get(record.pid or 0, []), snapshot.live))
        proc.threads = [ThreadNode(thread, proc) for thread in _sampled_threads(record)]
        host.procs.append(proc)
        if record.pid is not None:
            host.by_pid[record.pid] = proc
    for flight_record in snapshot.flight_records:
        if flight_record.source == IN_MEMORY and flight_record.pid in host.by_pid:
            host.by_pid[flight_record.pid].flight_record = flight_record
    for proc in host.procs:
        _link_to_parent(proc)
    return host
