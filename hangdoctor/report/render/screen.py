"""The one-screen report, as lines of styled pieces."""

import re
import textwrap
from collections.abc import Iterable, Iterator

from hangdoctor.model import Capture, GpuReport, HolderReport, Link, PendingCollective, Scan, Verdict
from hangdoctor.phrases import duration, grouped, joined, shortened, size
from hangdoctor.report.render import shared_lines, waiting
from hangdoctor.report.render.shared_lines import visible
from hangdoctor.report.wording.places import short_place

Line = list[tuple[str, str]]
"""Pieces of text, each with its style in rich's words."""

# For a job's state and for the status of a GPU's holder. Any other is yellow.
_COLOURS = dict.fromkeys(("hung", "zombie", "orphan"), "red")
_COLOURS |= dict.fromkeys(("progressing", "idle", "working", "context"), "green")
_LABEL_WIDTH = 10
_ALIGNED = 4
# A number stays on one line with its noun or its unit, and a command's short option with its neighbours.
_TIED = re.compile(r"(?:\b(?:ranks?|pid|GPUs?|\d+[dhm])|--window) \d|\d (?:s|[KMG]iB)\b| -(?:\w|[A-Z]+) ")
_MOST_GAPS = 4


def _wrapped(text: str, width: int, indent: str = "") -> list[str]:
    """Return the text in lines. Visible text has no NUL, so a NUL can stand for a space that must not break."""
    tied = _TIED.sub(lambda match: match[0].replace(" ", "\0"), text)
    parts = textwrap.wrap(tied, width, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False)
    return [part.replace("\0", " ") for part in parts]


def labelled(label: str, text: str, width: int, style: str = "bold", indent: str = "") -> Iterator[Line]:
    for index, part in enumerate(_wrapped(shortened(visible(text), 1000), max(30, width - _LABEL_WIDTH), indent)):
        yield [(f"{'' if index else label:{_LABEL_WIDTH}}", style), (part, "")]


def _indented(text: str, indent: int, width: int, style: str) -> Iterator[Line]:
    for part in _wrapped(shortened(visible(text), 300), max(30, width - indent), "    "):
        yield [(" " * indent + part, style)]


def _cells(*texts: str | None) -> list[str]:
    """Return a table's row. The first columns are aligned, and the rest follow as they come."""
    return [shortened(visible(text or ""), 60 if column < _ALIGNED else 100) for column, text in enumerate(texts)]


def _column_widths(rows: list[list[str]], width: int) -> list[int]:
    """Return each aligned column's width. If the last could never fit, nothing is aligned, which wastes less room."""
    widths = [max((len(row[column]) for row in rows), default=0) for column in range(_ALIGNED)]
    return widths if sum(room + 2 for room in widths[:-1] if room) < width else [0] * _ALIGNED


def _row(cells: list[str], widths: list[int], styles: tuple[str, ...], indent: str, width: int) -> Iterator[Line]:
    """Yield a row's lines. The first cell that does not fit, and each one after it, gets a line of its own."""
    line: Line = [(indent, "")]
    rest: list[tuple[str, str]] = []
    for column, (cell, style) in enumerate(zip(cells, styles, strict=True)):
        room = widths[column] if column < _ALIGNED else 0
        overflows = sum(len(text) for text, _ in line) + 2 + len(cell) > width
        # The first cell always begins the row, and an empty one is not worth a line.
        may_move_down = column > 0 and cell != ""
        if rest or (may_move_down and overflows):
            rest.append((cell, style))
        elif cell or room:
            line.append((f"  {cell.ljust(room)}", style))
    yield line
    for cell, style in rest:
        yield from _indented(cell, len(indent) + 6, width, style)


def _chain(chain: tuple[Link, ...], width: int) -> Iterator[Line]:
    rows = [
        _cells(link.who, shared_lines.identity(link), link.doing, short_place(link), link.source, link.gpu)
        for link in chain
    ]
    widths = _column_widths([row for row, link in zip(rows, chain, strict=True) if link.doing], width)
    for index, (link, row) in enumerate(zip(chain, rows, strict=True)):
        if link.relation:
            yield from _indented(shared_lines.relation(chain[index - 1], link), 4, width, "dim")
        if link.doing:
            yield from _row(row, widths, ("bold", "dim", "", "cyan", "", "magenta"), "", width)
        else:
            yield from _indented(link.who, 2, width, "bold")
        if link.within:
            yield from _indented(f"in {link.within}", 6, width, "dim")


def _collective(collective: PendingCollective, width: int) -> Iterator[Line]:
    yield from _indented(shared_lines.collective_heading(collective), 2, width, "bold")
    rows = [_cells(*row) for row in shared_lines.call_rows(collective)]
    for row in rows:
        yield from _row(row, _column_widths(rows, width - 2), ("bold", "", "", "cyan", "", "yellow"), "  ", width)


def _opening(title: str, style: str, verdict: Verdict, width: int) -> Iterator[Line]:
    """Yield the summary after a title, and the chain."""
    first, *more = _wrapped(f"{title}: {shortened(visible(verdict.summary), 600)}", max(width, 60))
    yield [(title, style), (first[len(title) :], "bold")]
    yield from ([(part, "bold")] for part in more)
    if verdict.chain:
        yield []
        yield from _chain(verdict.chain, width)


def so_far(verdict: Verdict, width: int) -> list[Line]:
    """Return what there is to say while `attach` watches on."""
    return [*_opening("So far", "bold", verdict, width), []]


def _notes(verdict: Verdict, capture: Capture) -> list[tuple[str, str]]:
    """Return the verdict's notes and its first gaps. A job that has no fault gets only the gaps that matter."""
    gaps = verdict.gaps
    if not verdict.cause:
        gaps = (*capture.gaps, *(gap for gap in verdict.gaps if gap.pid and gap.kind != "unsupported"))
    return shared_lines.notes(verdict, shared_lines.with_rest_counted(shared_lines.gap_lines(gaps), _MOST_GAPS))


def _under_one_label(label: str, texts: list[str], width: int) -> Iterator[Line]:
    """Yield the notes of one kind. Where there are several, an indent tells a wrapped line from the next note."""
    indent = "  " if len(texts) > 1 else ""
    for index, text in enumerate(texts):
        yield from labelled("" if index else label, text, width, indent=indent)


def report(verdict: Verdict, capture: Capture, width: int) -> Iterator[Line]:
    colour = _COLOURS.get(verdict.state, "yellow")
    yield from _opening(shared_lines.headline(verdict), f"bold {colour}", verdict, width)
    for collective in verdict.collectives:
        yield []
        yield from _collective(collective, width)
    if verdict.lateness:
        yield from ([], [(f"  {waiting.HEADING}", "bold")])
        yield from ([(f"    {row}", "")] for row in waiting.text_rows(verdict.lateness))
    notes = _notes(verdict, capture)
    if verdict.cause and verdict.state != "idle":
        yield []
    if shared_lines.has_a_cause_to_show(verdict):
        notes.insert(0, ("Cause", shared_lines.cause(verdict)))
    for kind, texts in grouped(notes).items():
        yield from _under_one_label(kind, texts, width)
    bundle = f"Bundle: {verdict.bundle}" if verdict.bundle else ""
    yield [(visible(joined("  ", shared_lines.coverage(capture), bundle)), "dim")]


def _gpu_heading(gpu: GpuReport) -> Line:
    power, used = gpu.power_w, gpu.used_bytes
    facts = (
        f"{gpu.utilization}% busy" if gpu.utilization is not None else None,
        f"{power:.0f} of {gpu.power_limit_w:.0f} W" if power is not None and gpu.power_limit_w else None,
        f"{size(used)} of {size(gpu.total_bytes)} in use" if used is not None and gpu.total_bytes else None,
        None if gpu.holders else "no process listed",
    )
    return [(f"GPU {gpu.index}  {visible(gpu.name or '')}", "bold"), ("  " + joined(", ", *facts), "")]


def _holder(holder: HolderReport, width: int) -> Iterator[Line]:
    cells = (
        f"pid {holder.pid or holder.reported_id}",
        holder.user,
        size(holder.used_bytes) if holder.used_bytes else None,
        f"up {duration(holder.age_s)}" if holder.age_s else None,
        # The interpreter's folder would push the script's name off the line.
        re.sub(r"^/\S*/", "", holder.command or ""),
    )
    text = shortened(visible(joined("  ", *cells)), max(60, width - _LABEL_WIDTH))
    yield [(f"  {holder.status:8}", _COLOURS.get(holder.status, "yellow")), (text, "")]
    yield from labelled("", holder.detail, width)
    if holder.next:
        yield [(" " * _LABEL_WIDTH + "next: ", "dim"), (holder.next, "cyan")]


def scan_report(scan: Scan, width: int) -> Iterator[Line]:
    for gpu in scan.gpus:
        yield _gpu_heading(gpu)
        for note in gpu.notes:
            yield from labelled("  note", note, width, "yellow")
        for holder in gpu.holders:
            yield from _holder(holder, width)
    for note in scan.notes:
        yield from labelled("Note", note, width)
    for text in shared_lines.gap_lines(scan.gaps)[:_MOST_GAPS]:
        yield from labelled("Not read", text, width)


def plain(lines: Iterable[Line]) -> str:
    return "".join("".join(text for text, _ in line).rstrip() + "\n" for line in lines)
