"""Other threads that do not move in the job's own code, as leads where the chain breaks off or ends in a guess."""

from collections.abc import Iterator

from hangdoctor.analysis.job import ProcessNode, ThreadNode
from hangdoctor.analysis.needs import Ranking
from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.knowledge.paths import owner
from hangdoctor.model import Evidence, Frame, Link
from hangdoctor.phrases import counted, grouped, shortened
from hangdoctor.report.wording.names import label
from hangdoctor.report.wording.places import short_place
from hangdoctor.report.wording.wait_labels import activity

_MOST_PLACES = 3


def _still_threads(proc: ProcessNode) -> list[ThreadNode]:
    starts_ranks = not proc.group and any(child.group for child in proc.children) and proc.main.mechanism == "child"
    if starts_ranks or proc.roles & {"helper", "launcher"}:
        return []
    threads = [*(thread for thread in proc.python_threads if not thread.is_between_tasks), *proc.typical_tasks]
    return [thread for thread in threads if not thread.is_idle and thread.motion in ("still", "repeating", "spinning")]


def _line(place: Frame, alike: list[ThreadNode]) -> str:
    first, source = alike[0], alike[0].proc.host.source(place)
    who = label(first) + (f" and {len(alike) - 1} more" if len(alike) > 1 else "")
    code = f": {shortened(source.text, 80)}" if source and source.text else ""
    doing = "spinning" if first.motion == "spinning" else activity(first.wait.label)
    return f"also not advancing: {who}, {doing} at {short_place(place)}{code}"


def still_elsewhere(analysis: Analysis, chain: tuple[Link, ...]) -> Iterator[Evidence]:
    verdict, end = analysis.conclusion, analysis.chain.end
    is_guess = not analysis.deciding and (end.guess or end.ranking == Ranking.WAITING)
    if verdict.state not in ("hung", "unknown") or not (verdict.cause == "unknown" or is_guess):
        return
    shown = {(link.file, link.line) for link in chain}
    still = (thread for proc in analysis.job.members for thread in _still_threads(proc))
    threads = grouped((thread.wait.place, thread) for thread in still)
    own = (place for place in threads if place and owner(place.file or "") == "user")
    places = [place for place in own if (place.file, place.line) not in shown]
    # A sleep says least, and many threads in one place are more often victims than the cause.
    places.sort(key=lambda place: (threads[place][0].mechanism == "sleep", len(threads[place])))
    for place in places[:_MOST_PLACES]:
        yield Evidence("note", _line(place, threads[place]))
    if len(places) > _MOST_PLACES:
        yield Evidence("note", f"--all shows {counted(len(places) - _MOST_PLACES, 'more such place')}")
