"""The verdict's values from the job's variables: those that differ between ranks, the culprit's, and a polled path."""

from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.analysis.variables.differences import Differing, Tie
from hangdoctor.analysis.variables.inquiry import poller
from hangdoctor.model import Evidence, Link
from hangdoctor.model.variables import Difference, FrameLocals, RankValue
from hangdoctor.phrases import counted, numbered
from hangdoctor.report.wording.sentences import say

_MOST_VALUES = 4
_LEAST_DIGITS, _ALL_DIGITS = 6, 17


def _is_a_float(value: RankValue) -> bool:
    return value.measure == "value" and "." in value.value


def _rounded(values: tuple[RankValue, ...]) -> list[str]:
    """Return the values, each float with as few digits as keep all of them apart."""
    for digits in range(_LEAST_DIGITS, _ALL_DIGITS):
        texts = [repr(float(f"{float(one.value):.{digits}g}")) if _is_a_float(one) else one.value for one in values]
        # A large number, such as a clock's, would seem to be whole.
        is_whole = all(abs(float(one.value)) < 10 ** (digits - 2) for one in values if _is_a_float(one))
        if is_whole and len(set(texts)) == len({one.value for one in values}):
            return texts
    return [value.value for value in values]


def _predicate(value: RankValue, text: str) -> str:
    match value.measure:
        case "length":
            return "has 1 item" if text == "1" else f"has {text} items"
        case "batches":
            return "has 1 batch" if text == "1" else f"has {text} batches"
        case "shape":
            return f"has shape {text}"
        case "object":
            return "is not None"
    return f"is {text}"


def _sentence(name: str, values: tuple[RankValue, ...]) -> str:
    """Return a text such as "`files` has 11 items on rank 0, and 10 on ranks 1-2"."""
    shown = values if len(values) <= _MOST_VALUES else (*values[: _MOST_VALUES - 2], values[-1])
    clauses = []
    for index, (value, text) in enumerate(zip(shown, _rounded(shown), strict=True)):
        repeats_the_verb = index > 0 and value.measure == shown[index - 1].measure
        clauses.append(f"{text if repeats_the_verb else _predicate(value, text)} on {numbered('rank', value.ranks)}")
    if rest := values[_MOST_VALUES - 2 : -1] if len(shown) < len(values) else ():
        clauses.append(f"has {len(rest)} other values on {counted(sum(len(value.ranks) for value in rest), 'rank')}")
    return f"`{name}` {', '.join(clauses[:-1])}, and {clauses[-1]}"


def _difference(differing: Differing, culprit: int | None) -> Difference:
    variable = differing.variable
    values = tuple(sorted(differing.values, key=lambda value: (len(value.ranks), culprit not in value.ranks)))
    text = _sentence(variable.name, values)
    return Difference(*variable.key, differing.tie == Tie.NAMED, values, text)


def differences(analysis: Analysis) -> tuple[Difference, ...]:
    return tuple(_difference(one, analysis.conclusion.culprit.rank) for one in analysis.comparison.differences)


def of_batches(analysis: Analysis) -> list[Evidence]:
    inferred = analysis.comparison.inferred
    return [Evidence("inferred", say(inferred))] if inferred else []


def culprit_locals(analysis: Analysis) -> tuple[FrameLocals, ...]:
    inspections = filter(None, (host.snapshot.inspection for host in analysis.job.hosts))
    return tuple(frame for inspection in inspections for frame in inspection.frames)


def polled_path(analysis: Analysis) -> list[Link]:
    """Return the chain's last row, if its last thread polls for a path that was read."""
    thread = poller(analysis.chain, analysis.conclusion)
    inspection = thread.proc.host.snapshot.inspection if thread else None
    return [Link(inspection.polled_path, "polls for")] if inspection and inspection.polled_path else []
