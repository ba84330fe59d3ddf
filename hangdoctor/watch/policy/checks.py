"""What a watchdog's check shows, beside the checks before it."""

from msgspec.structs import replace

from hangdoctor.api import diagnosis
from hangdoctor.api.diagnosis import Diagnosis
from hangdoctor.api.merging import merge_captures
from hangdoctor.model import Capture
from hangdoctor.watch.policy import decisions


def joined(stall: Capture | None, fresh: Capture) -> Capture:
    """Return all that was seen of the stall. A proof needs no more than the last check."""
    return fresh if diagnosis.is_proven(fresh) else merge_captures(stall, fresh)


def has_new_ranks(earlier: Capture, later: Capture) -> bool:
    known = {process.pid for snapshot in earlier.snapshots for process in snapshot.processes}
    return not set(diagnosis.main_pids(later)) <= known


def culprit_reads_a_terminal(check: Diagnosis) -> bool:
    processes = (process for snapshot in check.capture.snapshots for process in snapshot.processes)
    files = (file for process in processes if process.pid == check.verdict.culprit.pid for file in process.files)
    return any(file.kind == "terminal" and file.readable and file.fd not in (1, 2) for file in files)


def if_still_hung(before: Capture, fresh: Capture) -> Diagnosis | None:
    """Return the last check before a kill, or None unless it shows that the job is as hung as it was before."""
    if set(diagnosis.main_pids(fresh)) != set(diagnosis.main_pids(before)):
        return None
    capture = replace(joined(before, fresh), history=before.history, timeout_s=before.timeout_s)
    last = Diagnosis(capture)
    if before.silence:
        # A job that has left the wait in which it was stuck may not have come to its next sign yet.
        was_stuck = diagnosis.diagnose(replace(before, silence=None)).state == "hung"
        if was_stuck and last.verdict.state != "hung":
            return None
        last = Diagnosis(replace(capture, silence=before.silence))
    return last if decisions.may_kill(last.verdict, culprit_reads_a_terminal(last)) else None
