"""report.html: one file, with no script and nothing to fetch."""

import html
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hangdoctor.knowledge.paths import is_library
from hangdoctor.model import Capture, Frame, Gpu, StackGroup, Verdict
from hangdoctor.phrases import counted, numbered, size
from hangdoctor.report.parts import environment
from hangdoctor.report.render import shared_lines
from hangdoctor.report.render.stacks import native_rows
from hangdoctor.report.wording.places import short_place
from hangdoctor.report.wording.wait_labels import activity

_COLOURS = 8
_MOST_GPUS, _MOST_GROUPS, _MOST_DEPTH = 32, 400, 120
_MOST_NUMBERED_RANKS = 256


def _text(text: object) -> str:
    return html.escape(shared_lines.visible(str(text or "")))


def _tag(name: str, inner: str, *classes: str | bool) -> str:
    """`inner` is HTML already."""
    names = " ".join(each for each in classes if isinstance(each, str))
    return f'<{name} class="{names}">{inner}</{name}>' if names else f"<{name}>{inner}</{name}>"


def _aside(text: object) -> str:
    return _tag("span", _text(text))


def _sentence(text: str) -> str:
    return re.sub("`([^`]+)`", r"<code>\1</code>", _text(text))


def _card(who: str, facts: Iterable[str | None], place: str, source: str | None) -> str:
    code = _tag("pre", f"{_aside(place)}  {_text(source)}") if place else ""
    return f"<b>{_text(who)}</b> {_tag('span', _sentence(' · '.join(filter(None, facts))))}{code}"


def _chain(verdict: Verdict) -> Iterator[str]:
    for at, link in enumerate(verdict.chain):
        if link.relation:
            relation = _sentence(shared_lines.relation(verdict.chain[at - 1], link))
            is_beside = link.relation in ("and", "while")
            yield _tag("div", relation, "beside" if is_beside else "arrow", not link.observed and "inferred")
        facts = link.doing and activity(link.doing), shared_lines.identity(link), link.gpu, link.within
        card = _card(link.who, facts, short_place(link), link.source)
        yield _tag("div", card, "link", link is verdict.chain[-1] and "root")


def _collectives(verdict: Verdict) -> Iterator[str]:
    for found in verdict.collectives:
        yield _tag("p", _text(shared_lines.collective_heading(found)))
        for who, operation, tensors, place, source, remarks in shared_lines.call_rows(found):
            card = _card(who, (f"{operation} {tensors}".strip(), remarks), place, source)
            yield _tag("div", card, "call")


def _rank_grid(verdict: Verdict) -> Iterator[str]:
    colours = [f"c{min(at, _COLOURS - 1)}" for at in range(len(verdict.ranks))]
    groups = list(zip(colours, verdict.ranks, strict=True))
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
    path = " ".join(
        f"{200 * at / (len(points) - 1):.0f},{58 - 56 * min(1, max(0, share)):.0f}" for at, share in enumerate(points)
    )
    return f'<polyline class="{name}" points="{path}"/>' if points else ""


def _gpu(host: str | None, gpu: Gpu) -> str:
    busy = [each.utilization / 100 for each in gpu.samples if each.utilization is not None]
    power = [each.power_w / gpu.power_limit_w for each in gpu.samples if each.power_w is not None and gpu.power_limit_w]
    used = gpu.samples[-1].used_bytes if gpu.samples else None
    facts = (
        f'<span class="busy">{busy[-1]:.0%} busy</span>' if busy else "",
        f'<span class="power">{power[-1]:.0%} of power</span>' if power else "",
        _text(gpu.fault),
    )
    curves = _curve(busy, "busy") + _curve(power, "power")
    chart = f'<svg viewBox="0 0 200 60" role="img" aria-label="readings over the window">{curves}</svg>'
    title = (
        f"<b>GPU {gpu.index}</b> {_aside(' · '.join(filter(None, (host, size(used) + ' in use' if used else None))))}"
    )
    return f"<figure>{title}{chart}<figcaption>{' · '.join(filter(None, facts))}</figcaption></figure>"


@dataclass
class _Branch:
    count: int = 0
    below: dict[str, "_Branch"] = field(default_factory=dict)


def _python_row(frame: Frame, source: str | None) -> str:
    row = f"{_text(frame.function)} " + _aside(f"{frame.file}:{frame.line or ''}")
    if is_library(frame.file or ""):
        return _tag("div", row, "library")
    return _tag("div", row + (_tag("code", _text(source)) if source else ""), "own")


def _merged(groups: list[StackGroup]) -> _Branch:
    root = _Branch()
    for group in groups[:_MOST_GROUPS]:
        rows = list(map(_python_row, group.python[:_MOST_DEPTH], group.sources))[::-1]
        rows = rows or [_tag("div", "threads with no Python frames", "library")]
        rows += [
            _tag("div", f"{_text(name)} {_aside(library)}", "library")
            for name, library in native_rows(group.native)[:6][::-1]
        ]
        branch = root
        for row in (*rows, f'<div class="leaf">{_text(group.who)}: {_text(activity(group.doing))}</div>'):
            branch = branch.below.setdefault(row, _Branch())
            branch.count += group.count
    return root


def _tree(branch: _Branch) -> Iterator[str]:
    while len(branch.below) == 1:
        ((row, branch),) = branch.below.items()
        yield row
    for row, child in branch.below.items():
        inner = "".join(_tree(child))
        is_open = " open" if 'class="own"' in row + inner else ""
        yield f"<details{is_open}><summary><em>{counted(child.count, 'thread')}</em>{row}</summary>{inner}</details>"


def _rows(rows: list[tuple[str, str]]) -> str:
    return (
        "<table>"
        + "".join(f"<tr><th>{_text(name)}</th><td>{_sentence(value)}</td></tr>" for name, value in rows)
        + "</table>"
        if rows
        else ""
    )


def page(verdict: Verdict, capture: Capture, groups: list[StackGroup], is_full: bool = False) -> str:
    gpus = [(each.host, gpu) for each in capture.snapshots for gpu in (each.driver.gpus if each.driver else ())]
    gpus.sort(key=lambda found: found[0] != verdict.culprit.host)
    notes = shared_lines.notes(verdict)
    sections = {
        "The chain of waits": "".join(_chain(verdict)),
        "Pending collectives": "".join(_collectives(verdict)),
        "Evidence and advice": _rows(
            [(kind.capitalize(), text) for kind, text in notes]
            + [("Not read", text) for text in shared_lines.gap_lines(verdict.gaps)[:50]]
        ),
        "Ranks": "".join(_rank_grid(verdict)) if verdict.ranks else "",
        "GPUs over the window": '<div class="gpus">' + "".join(_gpu(*each) for each in gpus[:_MOST_GPUS]) + "</div>"
        if gpus
        else "",
        "Stacks, outermost first": '<div class="tree">' + "".join(_tree(_merged(groups))) + "</div>" if groups else "",
        "Versions and settings": _rows(
            [
                *(("command", command) for command in environment.commands(capture)),
                *environment.versions(capture).items(),
                *environment.settings(capture).items(),
            ]
        ),
    }
    cause = f"{shared_lines.cause(verdict)}. " if verdict.cause else ""
    warning = f"<p><strong>{_text(shared_lines.NOT_FOR_POSTING)}</strong></p>" if is_full else ""
    style = Path(__file__).with_name("page.css").read_text("utf-8")
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>hangdoctor: {verdict.state}</title><style>{style}</style>"
        f"{warning}"
        f'<h1><mark class="{verdict.state}">{shared_lines.headline(verdict)}</mark> {_text(verdict.summary)}</h1>'
        f"<p><span>{cause}{_text(shared_lines.coverage(capture))}</span></p>\n"
        + "".join(f"<h2>{title}</h2>\n{body}\n" for title, body in sections.items() if body)
        + "</html>\n"
    )
