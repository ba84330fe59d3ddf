"""A small picture of each rank's waiting: a bar for each row of like ranks."""

import html
from collections.abc import Iterator

from hangdoctor.model.lateness import Lateness, RankWaiting
from hangdoctor.phrases import numbered

HEADING = "Share of the time spent waiting for other ranks"
_BAR_WIDTH = 20


def _is_late(row: RankWaiting, lateness: Lateness) -> bool:
    return row.ranks == lateness.ranks


def text_rows(lateness: Lateness) -> Iterator[str]:
    """Yield each row as its bar, its share and its ranks. The bar is plain ASCII, which any log can hold."""
    for row in lateness.waiting:
        bar = ("#" * round(_BAR_WIDTH * row.share)).ljust(_BAR_WIDTH, ".")
        yield f"{bar} {row.share:4.0%}  {numbered('rank', row.ranks)}{' (late)' if _is_late(row, lateness) else ''}"


def html_table(lateness: Lateness) -> str:
    rows = []
    for row in lateness.waiting:
        who = html.escape(numbered("rank", row.ranks))
        heading = f"<strong>{who} (late)</strong>" if _is_late(row, lateness) else who
        bar = f'<div role="img" aria-label="{row.share:.0%}"><i style="width:{row.share:.0%}"></i></div>'
        rows.append(f"<tr><th>{heading}</th><td>{bar}</td><td>{row.share:.0%}</td></tr>")
    return f'<table class="waiting">{"".join(rows)}</table>'
