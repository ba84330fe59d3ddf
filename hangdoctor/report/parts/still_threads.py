"""Where the chain breaks off or ends in a guess, a way on: what else stands still in the job's own code."""

from collections import defaultdict
from collections.abc import Iterator

from hangdoctor.analysis.job import ProcessNode, ThreadNode
from hangdoctor.analysis.needs import Ranking
from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.knowledge.paths import owner
from hangdoctor.model import Evidence, Frame, Link
from hangdoctor.phrases import counted, shortened
from hangdoctor.report.wording.names import label
from hangdoctor.report.wording.places import short_place
from hangdoctor.report.wording.wait_labels import activity

_MOST_PLACES = 3


def _activities(proc: ProcessNode) -> list[ThreadNode]:
    threads = (each for each in proc.python_threads if not each.is_between_tasks)
    return [each for each in (*threads, *proc.typical_tasks) if not each.is_idle]


def _is_broken(analysis: Analysis) -> bool:
    end = analysis.chain.end
    is_guess = not analysis.deciding and (end.guess or end.ranking == Ranking.WAITING)
    return analysis.conclusion.state in ("hung", "unknown") and (analysis.conclusion.cause == "unknown" or is_guess)


def _by_place(analysis: Analysis, shown: tuple[Link, ...]) -> dict[Frame, list[ThreadNode]]:
    places = {(link.file, link.line) for link in shown}
    found: dict[Frame, list[ThreadNode]] = defaultdict(list)
    for proc in analysis.job.members:
        for each in () if proc.roles & {"helper", "launcher"} or _starts_ranks(proc) else _activities(proc):
            place = each.wait.place
            is_new = place and owner(place.file or "") == "user" and (place.file, place.line) not in places
            if place and is_new and each.motion in ("still", "repeating", "spinning"):
                found[place].append(each)
    return found


def _starts_ranks(proc: ProcessNode) -> bool:
    return not proc.group and any(child.group for child in proc.children) and proc.main.mechanism == "child"


def _line(place: Frame, alike: list[ThreadNode]) -> str:
    first, source = alike[0], alike[0].proc.host.source(place)
    who = label(first) + (f" and {len(alike) - 1} more" if len(alike) > 1 else "")
    code = f": {shortened(source.text, 80)}" if source and source.text else ""
    doing = "spinning" if first.motion == "spinning" else activity(first.wait.label)
    return f"also standing still: {who}, {doing} at {short_place(place)}{code}"


def still_elsewhere(analysis: Analysis, shown: tuple[Link, ...]) -> Iterator[Evidence]:
    """`shown` is the chain. A sleep says least, and many threads in one place are more often victims than the cause."""
    if not _is_broken(analysis):
        return
    found = sorted(_by_place(analysis, shown).items(), key=lambda each: (each[1][0].mechanism == "sleep", len(each[1])))
    for place, alike in found[:_MOST_PLACES]:
        yield Evidence("note", _line(place, alike))
    if len(found) > _MOST_PLACES:
        yield Evidence("note", f"--all shows {counted(len(found) - _MOST_PLACES, 'more such place')}")
