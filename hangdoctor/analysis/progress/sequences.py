"""Collectives that complete are progress, though every sample finds the rank waiting on the same line."""

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import ProcessNode


def _are_a_bystanders(proc: ProcessNode) -> bool:
    """All that was queued in the window came from other threads that Python started, such as a heartbeat's."""
    entries = proc.flight_record.entries if proc.flight_record else ()
    callers = {each.thread for each in entries if each.age_s is not None and each.age_s <= (proc.watched_s or 0)}
    started = (each for each in proc.python_threads if each.wait.stack[-1].name == "_bootstrap")
    return bool(callers) and callers <= {each.record.ident for each in started if each is not proc.main}


def collectives_complete(proc: ProcessNode) -> Fact | None:
    counts = [each.completed_collectives for each in proc.record.samples if each.completed_collectives is not None]
    # NCCL's watchdog marks a call finished up to 0.1 s late, so a change before the second sample may be an old one.
    return fact("motion.collectives") if len(set(counts[1:])) > 1 and not _are_a_bystanders(proc) else None
