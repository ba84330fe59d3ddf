"""The chain of waits as rows, with similar ranks folded together."""

from collections.abc import Iterator
from itertools import takewhile

from msgspec.structs import replace

from hangdoctor.analysis.job import Group, Node, ProcessNode, RecordedGroup, RecordedRank, ThreadNode
from hangdoctor.analysis.needs import Edge
from hangdoctor.analysis.parties.holders import runners_of
from hangdoctor.analysis.parties.ranks import communicating
from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.analysis.progress import runs_user_code, step_of
from hangdoctor.analysis.topology.claims import meeting_point
from hangdoctor.analysis.variables.polling import polling_test
from hangdoctor.model import Frame, Link, RankGroup
from hangdoctor.phrases import grouped, numbered
from hangdoctor.report.parts.variables import polled_path
from hangdoctor.report.wording.calls import operation
from hangdoctor.report.wording.names import gpu_readings, label, labels, step_of_thread
from hangdoctor.report.wording.places import short_place, within
from hangdoctor.report.wording.sentences import say

_MOST_GROUPS = 4
_MOST_ROWS = 10
_MOST_STEPS_COMPARED = 1024


def _link(thread: ThreadNode, edge: Edge | None, gpu_noun: str = "GPU") -> Link:
    proc, place = thread.proc, thread.wait.place
    source = proc.host.source(place)
    if test := polling_test(thread):
        place, source = Frame("", test.file, test.line), test
    untimed = thread.mechanism == "socket" and thread.wait.sample.call is not None and not thread.wait.timed
    doing = thread.wait.label + (", no timeout" if untimed else "")
    return Link(
        label(thread),
        say(edge.relation) if edge else None,
        observed=not (edge and edge.inferred),
        doing="running" if thread.wait.may_be_torn else doing,
        ranks=(proc.rank,) if proc.group and proc.rank is not None else (),
        host=proc.host.snapshot.host,
        pid=proc.record.pid,
        tid=thread.record.tid,
        step=step_of_thread(thread),
        file=place.file if place else None,
        line=place.line if place else None,
        source=source.text if source else None,
        gpu=f"{gpu_noun} {gpu_readings(proc.gpu)}" if proc.gpu and thread is proc.main else None,
        within=within(thread.wait.stack),
    )


def _through_main(thread: ThreadNode, edge: Edge | None) -> list[Link]:
    """Return a thread's row. A library's thread in a collective follows its main thread, which has the user's line."""
    main, row = thread.proc.main, _link(thread, edge)
    futures = {value.address for value in main.wait.values_in("result", "self") if value.address}
    if not thread.has("collective") or runs_user_code(thread) or thread not in runners_of(thread.proc, futures):
        return [row]
    return [_link(main, edge), replace(row, relation="waits for", observed=True)]


def _alike(analysis: Analysis, threads: list[ThreadNode]) -> list[list[ThreadNode]]:
    """Return the threads grouped by wait and place, the largest group first."""
    end = analysis.chain.end
    odd_point = meeting_point(end.blame.proc) if isinstance(end.blame, ThreadNode) else None

    def likeness(thread: ThreadNode) -> object:
        wait, place = thread.wait, thread.wait.place
        # Ranks that have yet to meet differ by the address that they try, and not by the depth of their stacks.
        difference = meeting_point(thread.proc) == odd_point if end.cause == "rendezvous" else len(wait.stack)
        return wait.label, place and short_place(place), difference

    return sorted(grouped((likeness(thread), thread) for thread in threads).values(), key=len, reverse=True)


def _group_link(threads: list[ThreadNode], relation: str | None) -> Link:
    if len(threads) == 1:
        return replace(_link(threads[0], None), relation=relation)
    first = _link(threads[0], None, gpu_noun="GPUs")
    ranks = tuple(thread.proc.rank for thread in threads if thread.proc.rank is not None)
    who = labels([thread.proc for thread in threads])
    steps = (step_of(thread.wait) for thread in threads[:_MOST_STEPS_COMPARED])
    numbers = {step.number if step else None for step in steps}
    common_step = first.step if len(numbers) == 1 else None
    return replace(first, who=who, relation=relation, ranks=ranks, step=common_step, host=None, pid=None, tid=None)


def _folded_links(analysis: Analysis, threads: list[ThreadNode]) -> list[Link]:
    groups = _alike(analysis, threads)
    # The smallest groups are the likely culprits, so the middle is what gets left out.
    shown = groups if len(groups) <= _MOST_GROUPS else [*groups[: _MOST_GROUPS - 2], *groups[-2:]]
    relation = "while" if analysis.chain.end.cause == "rank_mismatch" else "and"
    return [_group_link(group, relation if index else None) for index, group in enumerate(shown)]


def _meeting_links(analysis: Analysis, group: Group) -> list[Link]:
    """Return the rows of the ranks that wait in an unrecorded collective, less those that the chain goes on to."""
    threads = analysis.chain.threads
    further_on = {thread.proc for thread in threads[1:]} - {threads[0].proc}
    if analysis.chain.root is group:
        further_on.discard(threads[-1].proc)
    waiting = (communicating(proc) for proc in group.members if proc not in further_on)
    return _folded_links(analysis, list(filter(None, waiting)))


def _waiting_thread(proc: ProcessNode) -> ThreadNode | None:
    return communicating(proc) or next((thread for thread in proc.python_threads if thread.has("communicates")), None)


def _recorded_links(analysis: Analysis, group: RecordedGroup) -> list[Link]:
    """Return the rows of the ranks that wait first in that group: their threads, or else their recorded call."""
    ranks = [rank for rank in group.calls if group in rank.awaited] or group.waiting
    # A rank that has finished the group's oldest call may wait in a later one.
    ranks = [*ranks, *(rank for rank in group.past if group in rank.awaited)]
    if threads := list(filter(None, (_waiting_thread(rank.proc) for rank in ranks if rank.proc))):
        return _folded_links(analysis, threads)
    if analysis.chain.path[-1] == (group, None):
        return []  # the table of that collective has each rank's call
    numbers = tuple(rank.rank for rank in ranks)
    operations = {operation(rank.pending[group]) for rank in ranks}
    common_operation = operations.pop() if len(operations) == 1 else ""
    return [Link(numbered("rank", numbers), doing=common_operation or "a collective", ranks=numbers)]


def _without_entry(rows: list[Link], path: list[tuple[Node, Edge | None]]) -> list[Link]:
    """Return the rows without the last ones, which are one rank's way into the collective that follows this path."""
    nodes = (node for node, _ in reversed(path))
    entry = list(takewhile(lambda node: isinstance(node, ThreadNode) and node.has("communicates"), nodes))
    return rows[: len(rows) - len(entry)]


def _path_links(analysis: Analysis) -> tuple[list[Link], Edge | None]:
    """Return the rows of the chain's nodes; and its last edge, which it has only if it is a cycle."""
    chain = analysis.chain
    rows: list[Link] = []
    entering: Edge | None = None
    for position, (node, leaving) in enumerate(chain.path):
        if isinstance(node, Group):
            # The thread that leads here is one of the ranks that wait in the group, and gets no row of its own.
            starts_here = position == 1 or chain.threads[0].mechanism == "backward" or chain.recorded_groups
            rows = [*([] if starts_here else rows[:-1]), *_meeting_links(analysis, node)]
            if leaving and entering:
                leaving = leaving._replace(inferred=leaving.inferred or entering.inferred)
        elif isinstance(node, RecordedGroup):
            rows, waiting = _without_entry(rows, chain.path[:position]), _recorded_links(analysis, node)
            if rows and waiting:
                waiting[0] = replace(waiting[0], relation="waits for")
            rows += waiting
        elif isinstance(node, ThreadNode):
            is_new_process = position > 0 and not any(row.pid == node.proc.record.pid for row in rows)
            rows += _through_main(node, entering) if is_new_process else [_link(node, entering)]
        entering = leaving
    return rows, entering


def _name(node: Node | None) -> str:
    if isinstance(node, ThreadNode):
        return label(node)
    return f"rank {node.rank}" if isinstance(node, RecordedRank) else "the other ranks"


def _is_shown(thread: ThreadNode, rows: list[Link]) -> bool:
    proc = thread.proc
    if any((row.pid, row.tid) == (proc.record.pid, thread.record.tid) for row in rows):
        return True
    return thread is proc.main and any(proc.rank in row.ranks for row in rows)


def links(analysis: Analysis) -> tuple[Link, ...]:
    chain, end = analysis.chain, analysis.chain.end
    rows, closing = _path_links(analysis)
    if len(rows) > _MOST_ROWS:
        rows[_MOST_ROWS - 3 : -2] = [Link(f"{len(rows) - _MOST_ROWS + 1} more threads, one after another", "waits for")]
    if closing and isinstance(closing.target, RecordedGroup):
        rows = [*_without_entry(rows, chain.path), Link(f"{_name(chain.root)}, above", "waits for")]
    elif closing:
        rows.append(Link(f"{_name(closing.target)}, above", say(closing.relation), not closing.inferred))
    else:
        if isinstance(end.blame, ThreadNode) and not _is_shown(end.blame, rows):
            rows.append(_link(end.blame, Edge(end.blame)))
        if end.thing and not analysis.deciding:
            rows.append(Link(say(end.thing), "waits for", not end.inferred))
        rows += polled_path(analysis)
    has_many_hosts = len({host.snapshot.host for host in analysis.job.hosts}) > 1
    return tuple(row if has_many_hosts else replace(row, host=None) for row in rows)


def rank_groups(analysis: Analysis) -> Iterator[RankGroup]:
    ranks = (proc for group in analysis.job.groups for proc in group.members if proc.rank is not None)
    for threads in _alike(analysis, [communicating(proc) or proc.main for proc in ranks]):
        numbers, wait = tuple(thread.proc.rank or 0 for thread in threads), threads[0].wait
        yield RankGroup(numbers, wait.label, short_place(wait.place) if wait.place else None)
