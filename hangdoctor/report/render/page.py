"""report.html: one file, with no script and nothing to fetch."""

import html
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from hangdoctor.knowledge.paths import is_library
from hangdoctor.model import Capture, Frame, Gpu, StackGroup, Verdict
from hangdoctor.phrases import counted, grouped, joined, numbered, size
from hangdoctor.report.parts import environment
from hangdoctor.report.render import shared_lines, waiting
from hangdoctor.report.render.stacks import native_rows
from hangdoctor.report.wording.places import short_place
from hangdoctor.report.wording.wait_labels import activity

_COLOURS = 8
_MOST_GPUS, _MOST_GROUPS, _MOST_DEPTH = 32, 400, 120
_MOST_NUMBERED_RANKS, _MOST_NATIVE_FRAMES, _MOST_GAPS = 256, 6, 50


def _text(text: object) -> str:
    return html.escape(shared_lines.visible(str(text or "")))


def _tag(name: str, inner: str, *classes: str) -> str:
    """Return an element around `inner`, which is HTML already."""
    names = joined(" ", *classes)
    return f'<{name} class="{names}">{inner}</{name}>' if names else f"<{name}>{inner}</{name}>"


def _aside(text: object) -> str:
    return _tag("span", _text(text))


def _sentence(text: str) -> str:
    return re.sub("`([^`]+)`", r"<code>\1</code>", _text(text))


def _card(who: str, facts: Iterable[str | None], place: str, source: str | None) -> str:
    code = _tag("pre", f"{_aside(place)}  {_text(source)}") if place else ""
    return f"<b>{_text(who)}</b> {_tag('span', _sentence(joined(' · ', *facts)))}{code}"


def _chain(verdict: Verdict) -> Iterator[str]:
    for index, link in enumerate(verdict.chain):
        if link.relation:
            relation = _sentence(shared_lines.relation(verdict.chain[index - 1], link))
            is_beside = link.relation in ("and", "while")
            yield _tag("div", relation, "beside" if is_beside else "arrow", "" if link.observed else "inferred")
        facts = link.doing and activity(link.doing), shared_lines.identity(link), link.gpu, link.within
        card = _card(link.who, facts, short_place(link), link.source)
        yield _tag("div", card, "link", "root" if link is verdict.chain[-1] else "")


def _collectives(verdict: Verdict) -> Iterator[str]:
    for collective in verdict.collectives:
        yield _tag("p", _text(shared_lines.collective_heading(collective)))
        for who, operation, tensors, place, source, remarks in shared_lines.call_rows(collective):
            yield _tag("div", _card(who, (f"{operation} {tensors}".strip(), remarks), place, source), "call")


def _rank_grid(verdict: Verdict) -> Iterator[str]:
    groups = [(f"c{min(index, _COLOURS - 1)}", group) for index, group in enumerate(verdict.ranks)]
    ranks = sorted((rank, colour) for colour, group in groups for rank in group.ranks)
    has_numbers = len(ranks) <= _MOST_NUMBERED_RANKS
    yield f'<div class="grid{"" if has_numbers else " dense"}">'
    for rank, colour in ranks:
        odd = " odd" if rank == verdict.culprit.rank else ""
        yield f'<i class="{colour}{odd}" title="rank {rank}">{rank if has_numbers else ""}</i>'
    yield '</div><ul class="legend">'
    for colour, group in groups[:_MOST_GROUPS]:
        text = _text(f"{numbered('rank', group.ranks)}: {activity(group.doing)}")
        yield _tag("li", f"{_tag('i', '', colour)}{text} {_aside(group.place)}")
    yield "</ul>"


def _curve(shares: list[float], name: str) -> str:
    points = shares * 2 if len(shares) == 1 else shares
    heights = (58 - 56 * min(1, max(0, share)) for share in points)
    path = " ".join(f"{200 * index / (len(points) - 1):.0f},{height:.0f}" for index, height in enumerate(heights))
    return f'<polyline class="{name}" points="{path}"/>' if points else ""


def _gpu(host: str | None, gpu: Gpu) -> str:
    busy = [sample.utilization / 100 for sample in gpu.samples if sample.utilization is not None]
    limit_w = gpu.power_limit_w
    power = [sample.power_w / limit_w for sample in gpu.samples if sample.power_w is not None and limit_w]
    used = gpu.samples[-1].used_bytes if gpu.samples else None
    facts = (
        f'<span class="busy">{busy[-1]:.0%} busy</span>' if busy else "",
        f'<span class="power">{power[-1]:.0%} of power</span>' if power else "",
        _text(gpu.fault),
    )
    curves = _curve(busy, "busy") + _curve(power, "power")
    chart = f'<svg viewBox="0 0 200 60" role="img" aria-label="utilization and power over time">{curves}</svg>'
    in_use = f"{size(used)} in use" if used else None
    title = f"<b>GPU {gpu.index}</b> {_aside(joined(' · ', host, in_use))}"
    return f"<figure>{title}{chart}<figcaption>{joined(' · ', *facts)}</figcaption></figure>"


def _gpus(capture: Capture, culprit_host: str | None) -> str:
    snapshots = sorted(capture.snapshots, key=lambda snapshot: snapshot.host != culprit_host)
    gpus = [(snapshot.host, gpu) for snapshot in snapshots if snapshot.driver for gpu in snapshot.driver.gpus]
    return _tag("div", "".join(_gpu(host, gpu) for host, gpu in gpus[:_MOST_GPUS]), "gpus") if gpus else ""


def _python_row(frame: Frame, source: str | None) -> str:
    row = f"{_text(frame.function)} " + _aside(f"{frame.file}:{frame.line or ''}")
    if is_library(frame.file or ""):
        return _tag("div", row, "library")
    return _tag("div", row + (_tag("code", _text(source)) if source else ""), "own")


def _stack_rows(group: StackGroup) -> list[str]:
    python = list(map(_python_row, group.python[:_MOST_DEPTH], group.sources))[::-1]
    python = python or [_tag("div", "threads with no Python frames", "library")]
    frames = reversed(native_rows(group.native)[:_MOST_NATIVE_FRAMES])
    native = (_tag("div", f"{_text(name)} {_aside(library)}", "library") for name, library in frames)
    return [*python, *native, _tag("div", f"{_text(group.who)}: {_text(activity(group.doing))}", "leaf")]


def _total(groups: Iterable[StackGroup]) -> str:
    counts = grouped((group.kind, group.count) for group in groups)
    return " and ".join(counted(sum(counts[kind]), kind) for kind in counts)


def _tree(stacks: list[tuple[list[str], StackGroup]]) -> Iterator[str]:
    """Yield stacks as a tree that forks where they differ. Each is given as its rows and its group."""
    branches = grouped((stack[0][0], stack) for stack in stacks)
    for row, alike in branches.items():
        inner = "".join(_tree([(rows[1:], group) for rows, group in alike if len(rows) > 1]))
        is_open = " open" if 'class="own"' in row + inner else ""
        threads = _total(group for _, group in alike)
        fork = f"<details{is_open}><summary><em>{threads}</em>{row}</summary>{inner}</details>"
        yield fork if len(branches) > 1 else row + inner


def _table(rows: list[tuple[str, str]]) -> str:
    inner = "".join(f"<tr><th>{_text(name)}</th><td>{_sentence(value)}</td></tr>" for name, value in rows)
    return _tag("table", inner) if rows else ""


def page(verdict: Verdict, capture: Capture, groups: list[StackGroup], is_full: bool = False) -> str:
    notes = shared_lines.notes(verdict, shared_lines.gap_lines(verdict.gaps)[:_MOST_GAPS])
    setup = [("command", command) for command in environment.commands(capture)]
    setup += [*environment.versions(capture).items(), *environment.settings(capture).items()]
    stacks = [(_stack_rows(group), group) for group in groups[:_MOST_GROUPS]]
    sections = {
        "The chain of waits": "".join(_chain(verdict)),
        "Pending collectives": "".join(_collectives(verdict)),
        waiting.HEADING: waiting.html_table(verdict.lateness) if verdict.lateness else "",
        "Evidence and advice": _table(notes),
        "Ranks": "".join(_rank_grid(verdict)) if verdict.ranks else "",
        "GPU utilization and power": _gpus(capture, verdict.culprit.host),
        "Stacks, outermost first": _tag("div", "".join(_tree(stacks)), "tree") if groups else "",
        "Versions and settings": _table(setup),
    }
    cause = f"Cause: {shared_lines.cause(verdict)}. " if shared_lines.has_a_cause_to_show(verdict) else ""
    warning = f"<p><strong>{_text(shared_lines.NOT_FOR_POSTING)}</strong></p>" if is_full else ""
    style = Path(__file__).with_name("page.css").read_text("utf-8")
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>hangdoctor: {verdict.state}</title><style>{style}</style>"
        f"{warning}"
        f'<h1><mark class="{verdict.state}">{shared_lines.headline(verdict)}</mark> {_sentence(verdict.summary)}</h1>'
        f"<p><span>{cause}{_text(shared_lines.coverage(capture))}</span></p>\n"
        + "".join(f"<h2>{title}</h2>\n{body}\n" for title, body in sections.items() if body)
        + "</html>\n"
    )
