"""What a verdict says of late ranks: its summary, its chain, its evidence, and the key `lateness`."""

import statistics
from collections.abc import Iterator

from msgspec.structs import replace

from hangdoctor.analysis.job import ProcessNode
from hangdoctor.analysis.job.results import Wait
from hangdoctor.analysis.lateness import LateRanks
from hangdoctor.analysis.lateness.places import waits_at
from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.model import Advice, Evidence, Link, Stack, Verdict
from hangdoctor.model.lateness import Lateness, RankWaiting
from hangdoctor.phrases import counted, duration, grouped
from hangdoctor.report.wording.names import gpu_readings, label, labels
from hangdoctor.report.wording.places import at_place, within
from hangdoctor.report.wording.sentences import say

_MOST_SEARCHED = 64
_BY_HOW_IT_WAITS = {
    "dataloader": "give its DataLoader more workers, or find what makes its share of the data slower to load",
    "running": "spread that work evenly over the ranks, or move it out of the step",
}
_FOR_ANY_WAIT = "find out why the other ranks need less time there, or move that work out of the step"


def _ranks(procs: list[ProcessNode]) -> tuple[int, ...]:
    return tuple(sorted(proc.rank or 0 for proc in procs))


def _group_name(late: LateRanks) -> str:
    record = late.procs[0].flight_record
    descriptions = (
        (group.description for group in record.process_groups if group.name == late.table.name) if record else ()
    )
    return next((text for text in descriptions if text not in ("", "undefined")), late.table.name)


def _folded_waiting(late: LateRanks) -> Iterator[RankWaiting]:
    """Yield the ranks in at most ten rows by their share, the longest waiting first, and then the late ranks."""
    top = max(late.waiting.values())
    # The steps are counted from the top, where most ranks are, so that no boundary splits those.
    by_tenth = grouped((int(10 * (top - late.waiting[proc])), proc) for proc in late.rest)
    for procs in (*(by_tenth[tenth] for tenth in sorted(by_tenth)), late.procs):
        yield RankWaiting(_ranks(procs), round(min(statistics.fmean(map(late.waiting.__getitem__, procs)), 1), 2))


def _row(procs: list[ProcessNode], frames: Stack | None, wait: Wait | None, doing: str) -> Link:
    first, place = procs[0], frames[-1] if frames else None
    source, is_one = first.host.source(place), len(procs) == 1
    return Link(
        labels(procs),
        doing=wait.label if wait else doing,
        ranks=_ranks(procs),
        pid=first.record.pid if is_one else None,
        tid=first.main.record.tid if is_one else None,
        file=place.file if place else None,
        line=place.line if place else None,
        source=source.text if source else None,
        gpu=f"{'GPU' if is_one else 'GPUs'} {gpu_readings(first.gpu)}" if first.gpu else None,
        within=within(wait.stack) if wait else None,
    )


def _links(late: LateRanks) -> tuple[Link, ...]:
    rest, frames = late.rest, late.others_place
    waits = (wait for proc in rest[:_MOST_SEARCHED] for wait in waits_at(proc.main, frames)) if frames else ()
    waiting = _row(rest, frames, next((wait for wait in waits if wait.has("communicates")), None), "a collective")
    awaited = replace(_row(late.procs, late.place, late.wait, "its own work"), relation="waits for")
    hosts = {proc.host.snapshot.host for proc in late.procs}
    return waiting, replace(awaited, host=hosts.pop()) if late.table.spans_hosts and len(hosts) == 1 else awaited


def _evidence(late: LateRanks) -> Iterator[Evidence]:
    span = f"in the last {duration(late.span_s)}, over {counted(late.calls, 'collective')} of group {_group_name(late)}"
    if late.is_from_stacks:
        yield Evidence("seen", f"{span}, every other rank spent at least {late.share:.0%} more of the time waiting")
        yield Evidence("note", "that share is measured from the ranks' stacks, since the hosts' clocks may differ")
    else:
        yield Evidence("seen", f"{span}, every rank but {labels(late.procs)} had arrived {late.share:.0%} of the time")
    if late.table.backend != "gloo":
        yield Evidence("note", "this delay is on the CPU side; a slow GPU would not show here")


def _advice(late: LateRanks, verdict: Verdict) -> tuple[Advice, ...]:
    """Return the cause's own advice, or else advice for how the latest rank spends its time."""
    if late.place is None:
        return Advice("next", "to find the line, watch for a few steps: add --window 30"), *verdict.advice
    if any(advice.kind == "fix" for advice in verdict.advice):
        return verdict.advice
    fix = _BY_HOW_IT_WAITS.get(late.wait.mechanism, _FOR_ANY_WAIT) if late.wait else _FOR_ANY_WAIT
    return Advice("fix", fix), *verdict.advice


def _cost(late: LateRanks) -> str:
    return f"{say(late.fact)}, which costs {late.share:.0%} of the job's time"


def _summary(late: LateRanks) -> str:
    if late.place is None:
        return _cost(late)
    latest = "it" if len(late.procs) == 1 else label(late.procs[0])
    return f"{_cost(late)}; {latest} spends that time{at_place(late.place[-1])}"


def with_lateness(verdict: Verdict, analysis: Analysis) -> Verdict:
    """Return the verdict with what is known of its late ranks, if it has any."""
    if (late := analysis.late) is None:
        return verdict
    lateness = Lateness(
        ranks=_ranks(late.procs),
        share=round(late.share, 2),
        span_s=round(late.span_s, 1),
        calls=late.calls,
        group=_group_name(late),
        read_from="stacks" if late.is_from_stacks else "records",
        waiting=tuple(_folded_waiting(late)),
    )
    ends_in_the_rank = analysis.chain.root is late.procs[0].main
    return replace(
        verdict,
        summary=_summary(late) if ends_in_the_rank else f"{verdict.summary}; {_cost(late)}",
        chain=_links(late) if ends_in_the_rank else verdict.chain,
        lateness=lateness,
        evidence=(*_evidence(late), *verdict.evidence),
        advice=_advice(late, verdict),
    )
