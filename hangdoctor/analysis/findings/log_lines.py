"""Log lines that the rule rows know."""

from collections.abc import Iterator

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.findings.finding import GPU_SYMPTOMS, Finding
from hangdoctor.analysis.job import Job
from hangdoctor.knowledge.rules import LogRow, pattern
from hangdoctor.model import Culprit


def _finding(row: LogRow, text: str) -> Finding | None:
    if not (found := pattern(f"(?m){row.pattern}" if not row.pattern.startswith("(?") else row.pattern).search(text)):
        return None
    groups = {
        name.rstrip("2"): value
        for name, value in found.groupdict().items()
        if value and value.isdecimal() and len(value) < 10
    }
    line = text[text.rfind("\n", 0, found.start()) + 1 : found.end() + 200].partition("\n")[0]
    start = line.find(found[0].partition("\n")[0])
    excerpt = line[line.rfind(" ", 0, max(0, start - 20)) + 1 :].strip()
    return Finding(
        fact("finding.log_line", says=row.says, excerpt=excerpt),
        row.cause,
        row.waits_in,
        Culprit(rank=int(groups["culprit"])) if "culprit" in groups else None,
        row.stalled,
        int(groups["seconds"]) if "seconds" in groups else int(groups["ms"]) / 1000 if "ms" in groups else None,
        GPU_SYMPTOMS if row.waits_in in ("gpu", "collective") else frozenset({"unknown"}),
        observed=False,
        rule=row.name,
    )


def find(job: Job) -> Iterator[Finding]:
    logs = [log for host in job.hosts for log in host.snapshot.logs]
    # Ranks repeat each other, and each row is one search over all that is distinct.
    whole = "\n".join(dict.fromkeys(line for log in logs for line in log.lines))
    ends = "\n".join(dict.fromkeys(next((line for line in reversed(log.lines) if line.strip()), "") for log in logs))
    for row in job.rules.log:
        if finding := _finding(row, ends if row.last else whole):
            yield finding
