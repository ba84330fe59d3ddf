"""The chain of waits as rows, with like ranks folded together."""

from collections import defaultdict

from msgspec.structs import replace

from hangdoctor.analysis.job import Group, ProcessNode, ThreadNode
from hangdoctor.analysis.job.recorded import RecordedGroup, RecordedRank
from hangdoctor.analysis.needs import Edge
from hangdoctor.analysis.parties.holders import runners_of
from hangdoctor.analysis.parties.ranks import communicating
from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.analysis.progress import runs_user_code, step_of
from hangdoctor.analysis.topology import meeting_point
from hangdoctor.model import Link, RankGroup
from hangdoctor.phrases import counted, numbered
from hangdoctor.report.wording.calls import operation
from hangdoctor.report.wording.library_frames import within
from hangdoctor.report.wording.names import gpu_readings, label, step_name
from hangdoctor.report.wording.places import short_place
from hangdoctor.report.wording.sentences import say

_MOST_GROUPS = 4
_MOST_ROWS = 10


def doing(thread: ThreadNode) -> str:
    untimed = thread.mechanism == "socket" and thread.wait.sample.call is not None and not thread.wait.timed
    return thread.wait.label + (", no timeout" if untimed else "")


def _link(thread: ThreadNode, edge: Edge | None, many_hosts: bool) -> Link:
    proc, place, step = thread.proc, thread.wait.place, step_of(thread.wait)
    source = proc.host.source(place)
    return Link(
        label(thread),
        say(edge.relation) if edge else None,
        observed=not (edge and edge.inferred),
        doing=doing(thread),
        ranks=(proc.rank,) if proc.group and proc.rank is not None else (),
        host=proc.host.snapshot.host if many_hosts else None,
        pid=proc.record.pid,
        tid=thread.record.tid,
        step=f"{step_name(step)} {step.number}" if step else None,
        file=place.file if place else None,
        line=place.line if place else None,
        source=source.text if source else None,
        gpu=f"GPU {gpu_readings(proc.gpu)}" if proc.gpu and thread is proc.main else None,
        within=within(thread.wait),
    )


def _through_main(thread: ThreadNode, edge: Edge | None, many_hosts: bool) -> list[Link]:
    """A library's own thread in a collective has no line of the user's. The main thread that waits for it has."""
    main, row = thread.proc.main, _link(thread, edge, many_hosts)
    futures = {value.address for value in main.wait.values_in("result", "self") if value.address}
    if not thread.has("collective") or runs_user_code(thread) or thread not in runners_of(thread.proc, futures):
        return [row]
    return [_link(main, edge, many_hosts), replace(row, relation="waits for", observed=True)]


def _alike(analysis: Analysis, threads: list[ThreadNode]) -> list[list[ThreadNode]]:
    """The largest group first. Ranks that have yet to meet differ in where they try to, and not in how far they are."""
    end = analysis.chain.end
    odd_point = meeting_point(end.blame.proc) if isinstance(end.blame, ThreadNode) else None
    groups: dict[object, list[ThreadNode]] = defaultdict(list)
    for thread in threads:
        wait, place = thread.wait, thread.wait.place
        difference = meeting_point(thread.proc) == odd_point if end.cause == "rendezvous" else len(wait.stack)
        groups[wait.label, place and short_place(place), difference].append(thread)
    return sorted(groups.values(), key=len, reverse=True)


def _group_link(threads: list[ThreadNode], relation: str | None, many_hosts: bool) -> Link:
    first = _link(threads[0], None, many_hosts)
    if len(threads) == 1:
        return replace(first, relation=relation)
    ranks = tuple(thread.proc.rank for thread in threads if thread.proc.rank is not None)
    steps = {step.number if (step := step_of(thread.wait)) else None for thread in threads[:1024]}
    return Link(
        numbered("rank", ranks) if len(ranks) == len(threads) else counted(len(threads), "process"),
        relation,
        doing=first.doing,
        ranks=ranks,
        step=first.step if len(steps) == 1 else None,
        file=first.file,
        line=first.line,
        source=first.source,
        gpu=first.gpu and first.gpu.replace("GPU", "GPUs", 1),
        within=first.within,
    )


def _folded_links(analysis: Analysis, threads: list[ThreadNode], many_hosts: bool) -> list[Link]:
    groups = _alike(analysis, threads)
    # The odd ones are the point, so the middle is what gets left out.
    shown = groups if len(groups) <= _MOST_GROUPS else [*groups[: _MOST_GROUPS - 2], *groups[-2:]]
    relation = "while" if analysis.chain.end.cause == "rank_mismatch" else "and"
    return [_group_link(threads, relation if at else None, many_hosts) for at, threads in enumerate(shown)]


def _meeting_links(analysis: Analysis, group: Group, many_hosts: bool) -> list[Link]:
    beyond = {thread.proc for thread in analysis.chain.threads[1:]} - {analysis.chain.threads[0].proc}
    beyond -= {analysis.chain.threads[-1].proc} if analysis.chain.root is group else set()
    threads = [thread for proc in group.members if proc not in beyond and (thread := communicating(proc))]
    return _folded_links(analysis, threads, many_hosts)


def _waiting_thread(proc: ProcessNode) -> ThreadNode | None:
    return communicating(proc) or next((each for each in proc.python_threads if each.has("communicates")), None)


def _recorded_links(analysis: Analysis, group: RecordedGroup, many_hosts: bool) -> list[Link]:
    """The ranks that wait first in that group: where their threads stand, or else where they made the call."""
    ranks = [each for each in group.calls if group in each.awaited] or group.waiting
    # A rank that has finished the group's oldest call may wait in a later one.
    ranks = [*ranks, *(each for each in group.past if group in each.awaited)]
    if threads := [thread for each in ranks if each.proc and (thread := _waiting_thread(each.proc))]:
        return _folded_links(analysis, threads, many_hosts)
    # The table of that collective has each rank's call.
    if analysis.chain.path[-1] == (group, None):
        return []
    numbers, calls = tuple(each.rank for each in ranks), {operation(each.pending[group]) for each in ranks}
    doing = (calls.pop() if len(calls) == 1 else "") or "a collective"
    return [Link(numbered("rank", numbers), doing=doing, ranks=numbers)]


def _name(node: object) -> str:
    if isinstance(node, ThreadNode):
        return label(node)
    return f"rank {node.rank}" if isinstance(node, RecordedRank) else "the other ranks"


def links(analysis: Analysis) -> tuple[Link, ...]:
    many_hosts = len({host.snapshot.host for host in analysis.job.hosts}) > 1
    rows: list[Link] = []
    entering: Edge | None = None
    own_rows = 0  # the last rows, which are one rank's way into a collective
    for at, (node, edge) in enumerate(analysis.chain.path):
        if isinstance(node, Group):
            # The entry is one of the ranks that wait there.
            is_first = at == 1 or analysis.chain.threads[0].mechanism == "backward" or analysis.chain.recorded_groups
            rows = [*(() if is_first else rows[:-1]), *_meeting_links(analysis, node, many_hosts)]
            edge = edge and edge._replace(inferred=edge.inferred or (entering.inferred if entering else None))
        elif isinstance(node, RecordedGroup):
            kept = rows[: len(rows) - own_rows]
            waiting = _recorded_links(analysis, node, many_hosts)
            if kept and waiting:
                waiting[0] = replace(waiting[0], relation="waits for")
            rows = kept + waiting
        elif isinstance(node, ThreadNode):
            is_new = at > 0 and not any(row.pid == node.proc.record.pid for row in rows)
            rows += _through_main(node, entering, many_hosts) if is_new else [_link(node, entering, many_hosts)]
        own_rows = own_rows + 1 if isinstance(node, ThreadNode) and node.has("communicates") else 0
        entering = edge
    if len(rows) > _MOST_ROWS:
        rows[_MOST_ROWS - 3 : -2] = [Link(f"{len(rows) - _MOST_ROWS + 1} more threads, one after another", "waits for")]
    blame = analysis.chain.end.blame
    if entering and isinstance(entering.target, RecordedGroup):
        del rows[len(rows) - own_rows :]
        rows.append(Link(f"{_name(analysis.chain.root)}, above", "waits for"))
    elif entering:
        rows.append(Link(f"{_name(entering.target)}, above", say(entering.relation), not entering.inferred))
    elif (
        isinstance(blame, ThreadNode)
        and not any(row.pid == blame.proc.record.pid and row.tid == blame.record.tid for row in rows)
        and blame.proc.rank not in {r for row in rows for r in row.ranks if blame is blame.proc.main}
    ):
        rows.append(_link(blame, Edge(blame), many_hosts))
    if analysis.chain.end.thing and not entering and not analysis.deciding:
        rows.append(Link(say(analysis.chain.end.thing), "waits for", not analysis.chain.end.inferred))
    return tuple(rows)


def rank_groups(analysis: Analysis) -> tuple[RankGroup, ...]:
    job = analysis.job
    ranks = [
        communicating(proc) or proc.main for group in job.groups for proc in group.members if proc.rank is not None
    ]
    return tuple(
        RankGroup(
            tuple(thread.proc.rank or 0 for thread in threads),
            threads[0].wait.label,
            short_place(place) if place else None,
        )
        for threads in _alike(analysis, ranks)
        for place in (threads[0].wait.place,)
    )
