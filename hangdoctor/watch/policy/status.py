"""A watched job's status, for its metrics and for the line that says what was learned."""

from typing import NamedTuple

from hangdoctor.model import Cause, State, StepSource
from hangdoctor.phrases import duration
from hangdoctor.watch.policy.rhythm import Rhythm


class Status(NamedTuple):
    state: State
    cause: Cause | None
    step: int | None
    progress_at: float
    timeout_s: float
    bundles: int


def _pace(pace_s: float) -> str:
    decimals = 0 if pace_s < 0.1 else 1
    return f"{1 / pace_s:,.{decimals}f} times a second" if pace_s < 1 else f"every {duration(pace_s)}"


def learned(source: StepSource | None, rhythm: Rhythm) -> str:
    """Return what was learned of the job, in words. `source` is None where progress is declared."""
    pace, longest = _pace(rhythm.pace_s or 1), duration(rhythm.longest_pause_s)
    if source is None:
        does = f"declares progress at least {pace}, and pauses for up to {longest}"
    elif source.kind == "requests":
        does = f"keeps a request waiting for up to {longest}"
    elif source.kind == "collectives":
        does = f"finishes a collective {pace}, and pauses for up to {longest}"
    else:
        does = f"steps {pace} ({source.name} in {source.function}), and pauses for up to {longest}"
    return f"{does}; a stall of {duration(rhythm.limit_s or 0)} now gets a bundle"
