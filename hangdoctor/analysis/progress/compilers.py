"""A compiler has no counter to read, and ends by itself: while it computes, it is at work."""

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import ThreadNode
from hangdoctor.analysis.job.results import Progress

# Optimisers do loop for ever now and then, so one file that takes longer than this is in doubt again.
_LONGEST_COMPILE_S = 1800


def running_compilers(judged: dict[ThreadNode, Progress]) -> dict[ThreadNode, Progress]:
    return {
        thread: Progress("advancing", fact("motion.compiles"), is_working=True, may_be_working=True)
        for thread, found in judged.items()
        if "compiler" in thread.proc.roles
        and found.motion == "busy"
        and thread.burns_cpu
        and (thread.proc.record.age_s or 0) < _LONGEST_COMPILE_S
    }
