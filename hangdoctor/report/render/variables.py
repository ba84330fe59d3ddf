"""The rows `Differs` and `Locals`, which every form of the report shares."""

from hangdoctor.model import Frame, Verdict
from hangdoctor.report.wording.places import short_place


def variable_notes(verdict: Verdict) -> list[tuple[str, str]]:
    """Return the label and text of each row."""
    rows = [("Differs", difference.text) for difference in verdict.differences]
    for frame in verdict.locals:
        rows.append(("Locals", f"in {frame.function} ({short_place(Frame('', frame.file, frame.line))}):"))
        rows += (("Locals", f"  {local.name} = {local.value}") for local in frame.values)
    return rows
