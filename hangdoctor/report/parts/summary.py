"""The verdict's one sentence: the chain's end, and for a progressing job its step and place."""

from hangdoctor.analysis.facts import Fact
from hangdoctor.analysis.impact import held_up
from hangdoctor.analysis.job import ThreadNode
from hangdoctor.analysis.needs import Ranking
from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.analysis.progress import runs_user_code
from hangdoctor.phrases import joined
from hangdoctor.report.wording.crashes import with_crash
from hangdoctor.report.wording.names import label, step_of_thread
from hangdoctor.report.wording.places import at_place, within
from hangdoctor.report.wording.sentences import say

_ENDS_WITH_THEIR_OWN_DOUBT = ("end.no_message", "end.request_open")


def _is_compiling(threads: list[ThreadNode]) -> bool:
    """Return whether the chain ends in a running compile. An autotuner or a user's backend may wait for anything."""
    last = threads[-1]
    if not (last.has("runs") or last.motion == "advancing"):
        return False
    return "compiler" in last.proc.roles or any("compiling" in thread.roles for thread in threads)


def _of_compile(threads: list[ThreadNode], is_seen_to_advance: bool) -> str:
    last = threads[-1]
    asking = next((thread for thread in reversed(threads) if thread.proc.group), threads[0])
    text = f"{label(asking)} is compiling{at_place(asking.wait.place)}"
    worker = "it" if last is asking else label(last)
    if not is_seen_to_advance:
        return f"{text}: {worker} computes, and its progress cannot be seen"
    return text if last is asking else f"{text}: {worker} is working"


def _shows_a_counter(reason: Fact) -> bool:
    inner = (value for value in reason.values.values() if isinstance(value, Fact))
    return reason.key == "motion.went" or any(map(_shows_a_counter, inner))


def _of_progress(thread: ThreadNode, reason: Fact) -> str:
    step = None if _shows_a_counter(reason) else step_of_thread(thread)
    library = within(thread.wait.stack) if runs_user_code(thread) else None
    return joined("; ", say(reason), step and f"at {step}", library and f"in {library}")


def _of_the_end(analysis: Analysis) -> str:
    if analysis.deciding:
        return say(analysis.deciding.fact)
    end, threads = analysis.chain.end, analysis.chain.threads
    if not threads:
        return say(end.reason)
    is_progressing = analysis.conclusion.state == "progressing"
    is_unclear = end.ranking == Ranking.UNCLEAR and end.cause == "unknown"
    if (is_progressing or is_unclear) and _is_compiling(threads):
        return _of_compile(threads, is_progressing)
    return _of_progress(threads[-1], end.reason) if is_progressing else say(end.reason)


def _with_objection(analysis: Analysis) -> str:
    """Return the chain's end, and why that is not called a hang. An end that says so itself is left as it is."""
    said, end, root = _of_the_end(analysis), analysis.chain.end, analysis.chain.root
    objection = next(iter(analysis.judgement.objections), None)
    if objection is None or not analysis.job.watched or analysis.job.samples < 2:
        return said
    if end.cause == "gpu_context" or (end.ranking == Ranking.UNCLEAR and analysis.job.capture.history):
        return said
    is_about_the_end = objection.about is root and not analysis.deciding
    if is_about_the_end and isinstance(root, ThreadNode):
        if root.proc.coverage.denied and end.cause == "unknown":
            return say(objection.reason)
        if objection.due_s and root.mechanism == "sleep":
            return say(objection.reason)
        if end.ranking == Ranking.UNCLEAR or end.reason.key in _ENDS_WITH_THEIR_OWN_DOUBT:
            return said
    return f"{said}; but {say(objection.reason)}"


def summary(analysis: Analysis) -> str:
    unanswered = held_up.unanswered(analysis.job) if analysis.conclusion.state in ("hung", "unknown") else None
    return joined("; ", say(unanswered), with_crash(analysis, _with_objection(analysis)))
