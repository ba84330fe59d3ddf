"""Of the variables that were read after the samples, only those that the verdict shows stay, and no locals."""

from collections import Counter

from msgspec.structs import replace

from hangdoctor.model import Snapshot, Verdict
from hangdoctor.model.variables import Inspection


def with_shown_values(snapshot: Snapshot, verdict: Verdict, left_out: Counter[str]) -> Snapshot:
    if (inspection := snapshot.inspection) is None:
        return snapshot
    shown = {
        (difference.name, difference.function, difference.file, difference.line) for difference in verdict.differences
    }
    kept = tuple(one for one in inspection.variables if one.key in shown)
    left_out["numbers in variables"] += len(inspection.variables) - len(kept)
    left_out["locals"] += sum(len(frame.values) for frame in inspection.frames)
    is_named = any(link.who == inspection.polled_path for link in verdict.chain)
    polled_path = inspection.polled_path if is_named else None
    return replace(snapshot, inspection=Inspection(inspection.decisions, kept, polled_path=polled_path))
