"""Says what changed: the step and its rate where there is one."""

from hangdoctor.analysis.progress.changes import Change, value_histories
from hangdoctor.analysis.scene import Task, watched_s
from hangdoctor.knowledge.names import STEP
from hangdoctor.model.phrases import duration


def _rate(count: int, seconds: float) -> str:
    return (
        f"{count / seconds:,.{0 if count >= 10 * seconds else 1}f}/s"
        if count >= seconds
        else f"one in {duration(seconds / count)}"
    )


def _span_s(task: Task, depth: int, name: str) -> float | None:
    """From the first to the last sample that has the value."""
    times = {sample.index: sample.at_s for sample in task.proc.record.samples}
    having = (each for each in task.record.samples if any((v.depth, v.name) == (depth, name) for v in each.values))
    known = [at for each in having if (at := times.get(each.index)) is not None]
    return known[-1] - known[0] if known and watched_s(task.proc) else None


def describe_change(task: Task, changes: list[Change]) -> str:
    wanted, moves = {(each.depth, name) for each in changes for name in (each.name, f"len({each.name})")}, []
    for (depth, _, name), values in value_histories(task).items():
        numbers = [each.number for each in values if each.number is not None]
        if (depth, name) in wanted and numbers and numbers[0] != numbers[-1]:
            counts = isinstance(numbers[0], int) and numbers == sorted(numbers)
            moves.append(((not STEP.search(name), not counts, "epoch" in name), depth, name, numbers[0], numbers[-1]))
    if not moves:
        return f"{min(changes, key=lambda each: (each.opaque, ' ' in each.name)).name} changed"
    (_, other, _), depth, name, first, last = min(moves, key=lambda each: each[0])
    text = (
        f"{name} went from {first} to {last}" if isinstance(first, int) else f"{name} went from {first:g} to {last:g}"
    )
    span_s = _span_s(task, depth, name)
    return f"{text} ({_rate(int(last - first), span_s)})" if span_s and not other and last - first >= 1 else text
