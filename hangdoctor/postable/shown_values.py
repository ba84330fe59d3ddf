"""Of the variables that were read after the samples, only those that the verdict shows stay, and no locals."""

import re
from collections import Counter

from msgspec.structs import replace

from hangdoctor.formats.code_lines import is_round
from hangdoctor.model import Snapshot, Verdict
from hangdoctor.model.variables import Inspection, Variable

_LONG_INTEGER = re.compile(r"-?\d{7,}")


def _may_identify(variable: Variable) -> bool:
    """Return whether a value is long enough to be a person's or an account's number, and is no round setting."""
    values = (holding.value for holding in variable.holdings if holding.measure == "value")
    return any(_LONG_INTEGER.fullmatch(value) and not is_round(value) for value in values)


def with_shown_values(snapshot: Snapshot, verdict: Verdict, left_out: Counter[str]) -> Snapshot:
    if (inspection := snapshot.inspection) is None:
        return snapshot
    shown = {
        (difference.name, difference.function, difference.file, difference.line) for difference in verdict.differences
    }
    in_rows = (variable for variable in inspection.variables if variable.key in shown)
    kept = tuple(variable for variable in in_rows if not _may_identify(variable))
    left_out["numbers in variables"] += len(inspection.variables) - len(kept)
    left_out["locals"] += sum(len(frame.values) for frame in inspection.frames)
    is_named = any(link.who == inspection.polled_path for link in verdict.chain)
    polled_path = inspection.polled_path if is_named else None
    return replace(snapshot, inspection=Inspection(inspection.decisions, kept, polled_path=polled_path))
