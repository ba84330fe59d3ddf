"""--explain and --all: each stage's result, and every thread with identical stacks grouped."""

from collections import Counter
from collections.abc import Iterable, Iterator

from hangdoctor.analysis.certificate import PREMISES
from hangdoctor.analysis.job import Job, Node, ProcessNode, RecordedGroup, RecordedRank, TaskNode, ThreadNode
from hangdoctor.analysis.needs import Edge
from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.model import StackGroup
from hangdoctor.phrases import counted, grouped, joined, numbered
from hangdoctor.report.wording.names import label, label_by_role
from hangdoctor.report.wording.places import at_place
from hangdoctor.report.wording.sentences import say
from hangdoctor.report.wording.wait_labels import motion_name

_MOST_LISTED = 64
# The premises whose names in the code would not be understood.
_PREMISE_NAMES = {"still": "no progress", "owed": "needed"}


def _node_name(node: Node) -> str:
    if isinstance(node, RecordedRank):
        return f"rank {node.rank} (known only from its records)"
    return say(node) if isinstance(node, ThreadNode | RecordedGroup) else "the collective"


def _wait(thread: ThreadNode) -> str:
    wait, call = thread.wait, thread.wait.sample.call
    rules = f"rules {', '.join(dict.fromkeys(wait.rules))}" if wait.rules else None
    because = joined(" and ", f"system call {call.name}" if call else None, rules)
    return joined(
        ", recognized by ", f"{label(thread)}: {thread.mechanism} ({wait.label}){at_place(wait.place)}", because
    )


def _roles(job: Job, proc: ProcessNode) -> str:
    facts = [f"pid {proc.record.pid}"] if proc.record.pid and label_by_role(proc) else []
    facts += sorted(proc.roles)
    if any(entry.proc is proc for entry in job.entries):
        facts.append("a chain of waits may start here")
    if proc.gpu:
        facts.append(f"GPU {proc.gpu.index}")
    return joined(": ", label(proc), ", ".join(facts))


def _progress(thread: ThreadNode) -> str:
    shown = say(thread.progress.shown_by)
    return f"{label(thread)}: {motion_name(thread.motion)}" + (f" ({shown})" if shown else "")


def _path_line(node: Node, edge: Edge | None) -> str:
    if edge is None:
        return f"{_node_name(node)} is where the chain ends"
    how = f"{edge.strength}, {'inferred' if edge.inferred else 'observed'}"
    return f"{_node_name(node)} {say(edge.relation)} {_node_name(edge.target)} ({how})"


def _causes(analysis: Analysis) -> Iterator[str]:
    end = analysis.chain.end
    yield f"{end.cause or 'none'} ({end.ranking.name.lower()}): {say(end.reason)}"
    for finding in analysis.findings:
        how = "decided by" if finding is analysis.deciding else "also found"
        yield f"{how} {finding.rule or finding.cause}: {say(finding.fact)}"


def _premises(analysis: Analysis) -> Iterator[str]:
    """Yield the state, and then each premise of `hung` with what shows it or speaks against it."""
    judgement, certificate = analysis.judgement, analysis.judgement.certificate
    if certificate:
        proof = ", proven" if certificate.is_proven else ""
        yield f"hung, with {'a closed' if certificate.is_closed else 'an open'} certificate{proof}"
    else:
        yield f"{judgement.state}, with no certificate of a hang"
    shown = certificate.shown if certificate else judgement.shown
    for premise in PREMISES:
        name = _PREMISE_NAMES.get(premise, premise)
        against = [objection for objection in judgement.objections if objection.premise == premise]
        yield from (f"{name}: NOT SHOWN: {say(objection.reason)}" for objection in against)
        if premise in shown and not against:
            yield f"{name}: {say(shown[premise])}"
        elif judgement.objections and not against:
            yield f"{name}: not checked"


def explain(analysis: Analysis) -> Iterator[str]:
    job = analysis.job
    others = (thread for proc in job.procs for thread in (*(proc.python_threads or [proc.main]), *proc.typical_tasks))
    shown = list(dict.fromkeys([*analysis.chain.threads, *others]))[:_MOST_LISTED]
    stages: dict[str, Iterable[str]] = {
        "1. Topology": (_roles(job, proc) for proc in job.procs[:_MOST_LISTED]),
        "2. Progress": map(_progress, shown),
        "3. Waits, and the rules that fired": map(_wait, shown),
        "4. Who waits for whom": (_path_line(node, edge) for node, edge in analysis.chain.path[:_MOST_LISTED]),
        "5. Cause": _causes(analysis),
        "6. State": _premises(analysis),
    }
    for title, lines in stages.items():
        yield title
        yield from (
            f"   {line}" + (f" ({count} like this)" if count > 1 else "") for line, count in Counter(lines).items()
        )


def _kind(thread: ThreadNode) -> str:
    return "task" if isinstance(thread, TaskNode) else "thread"


def _names(threads: list[ThreadNode]) -> str:
    ranks = [thread.proc.rank for thread in threads if thread is thread.proc.main and thread.proc.group]
    if len(ranks) == len(threads) and None not in ranks:
        return numbered("rank", (rank or 0 for rank in ranks))
    names = ", ".join(dict.fromkeys(label(thread) for thread in threads[:3])) + (", ..." if len(threads) > 3 else "")
    return names if len(threads) == 1 else f"{counted(len(threads), _kind(threads[0]))}: {names}"


def _stack_group(threads: list[ThreadNode]) -> StackGroup:
    host, wait = threads[0].proc.host, threads[0].wait
    sources = tuple(source.text if source else None for source in map(host.source, wait.stack))
    native, kernel = host.stack(wait.sample.native), host.stack(wait.sample.kernel)
    kind, motion = _kind(threads[0]), threads[0].motion
    return StackGroup(_names(threads), len(threads), kind, wait.label, motion, wait.stack, sources, native, kernel)


def _likeness(thread: ThreadNode) -> object:
    host, wait = thread.proc.host, thread.wait
    return wait.stack, host.stack(wait.sample.native), wait.label, host.stack(wait.sample.kernel)[:1]


def stack_groups(job: Job) -> list[StackGroup]:
    """Return the threads and tasks grouped by stack: the job's entries first, then Python threads, idle ones last."""
    tasks = (task for proc in job.procs for task in proc.tasks if task.present)
    threads = [thread for proc in job.procs for thread in proc.threads]
    groups = grouped((_likeness(thread), thread) for thread in (*threads, *tasks))

    def importance(threads: list[ThreadNode]) -> tuple[bool, bool, bool]:
        return threads[0] not in job.entries, not threads[0].wait.stack, threads[0].is_idle

    return list(map(_stack_group, sorted(groups.values(), key=importance)))
