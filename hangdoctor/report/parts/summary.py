"""The verdict's one sentence: the chain's end, and for a job at work what a person can check it by."""

from hangdoctor.analysis.impact import held_up
from hangdoctor.analysis.job import ThreadNode
from hangdoctor.analysis.needs import Ranking
from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.analysis.progress import runs_user_code, step_of
from hangdoctor.report.wording.library_frames import within
from hangdoctor.report.wording.names import label, step_name
from hangdoctor.report.wording.places import short_place
from hangdoctor.report.wording.sentences import say

_SAY_WHAT_IS_OWED = ("end.no_message", "end.request_open")


def _compiles(threads: list[ThreadNode]) -> bool:
    """An autotuner's benchmark or a backend of the user's may wait for anything, so the last thread must run."""
    last = threads[-1]
    if not (last.has("runs") or last.motion == "advancing"):
        return False
    return "compiler" in last.proc.roles or any("compiling" in each.roles for each in threads)


def _compiling(threads: list[ThreadNode], is_seen_to_advance: bool) -> str:
    last = threads[-1]
    asking = next((each for each in reversed(threads) if each.proc.group), threads[0])
    text = f"{label(asking)} is compiling" + (f" at {short_place(place)}" if (place := asking.wait.place) else "")
    worker = "it" if last is asking else label(last)
    if not is_seen_to_advance:
        return f"{text}: {worker} computes, and its progress cannot be seen"
    return text if last is asking else f"{text}: {worker} is at work"


def _whereabouts(thread: ThreadNode, said: str) -> str:
    step, library = step_of(thread.wait), within(thread.wait) if runs_user_code(thread) else None
    at = f"at {step_name(step)} {step.number}" if step and " went from " not in said else None
    return "".join(f"; {each}" for each in (at, library and f"in {library}") if each)


def _of_the_end(analysis: Analysis) -> str:
    if analysis.deciding:
        return say(analysis.deciding.fact)
    end, threads, state = analysis.chain.end, analysis.chain.threads, analysis.conclusion.state
    said = say(end.reason)
    if (
        threads
        and (state == "progressing" or (end.ranking == Ranking.UNCLEAR and end.cause == "unknown"))
        and _compiles(threads)
    ):
        return _compiling(threads, state == "progressing")
    return said + _whereabouts(threads[-1], said) if threads and state == "progressing" else said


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
        if end.ranking == Ranking.UNCLEAR or end.reason.key in _SAY_WHAT_IS_OWED:
            return said
    return f"{said}; but {say(objection.reason)}"


def summary(analysis: Analysis) -> str:
    unanswered = held_up.unanswered(analysis.job) if analysis.conclusion.state in ("hung", "unknown") else None
    return f"{say(unanswered)}; {_with_objection(analysis)}" if unanswered else _with_objection(analysis)
