"""Log lines that the rule rows know."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.findings.finding import GPU_SYMPTOMS, Finding
from hangdoctor.analysis.findings.logs.last_word import LastWords
from hangdoctor.analysis.findings.logs.local_ranks import numbering
from hangdoctor.analysis.findings.logs.progress_lines import (
    Files,
    goes_on,
    indexes_of,
    last_words,
    logs_of,
    numbers_in,
    place_of,
)
from hangdoctor.analysis.job import Job
from hangdoctor.analysis.job.missing_ranks import only_missing_rank
from hangdoctor.formats.collectives import nccl_calls
from hangdoctor.formats.collectives.nccl_log import UNNAMED, has_calls
from hangdoctor.knowledge.rows import LogRow, pattern
from hangdoctor.model import Culprit, Log

_MOST_MATCHES = 5000
_SECONDS_IN = {"ms": 0.001, "seconds": 1, "minutes": 60, "hours": 3600}
# Up to a bracket that was opened before the excerpt begins, such as the `2]` of `[PG ID 0 Rank 2]`.
_END_OF_A_PREFIX = re.compile(r"(?:[^][()]|\([^()]*\)|\[[^][]*\])*[])]:? +")


def _excerpt(match: re.Match[str]) -> str:
    """Return a match's line, from a word that begins a little before the match."""
    text = match.string
    start, end = text.rfind("\n", 0, match.start()) + 1, text.find("\n", match.start())
    start = max(start, text.rfind(" ", start, max(start, match.start() - 20)) + 1)
    if prefix := _END_OF_A_PREFIX.match(text, start, match.start()):
        start = prefix.end()
    return text[start : len(text) if end < 0 else end].strip()


def _multiline(row: LogRow) -> re.Pattern[str]:
    return pattern(row.pattern if re.match(r"\(\?[a-zA-Z]+\)", row.pattern) else f"(?m){row.pattern}")


def _is_in(row: LogRow, lines: list[str]) -> bool:
    return bool(_multiline(row).search("\n".join(lines)))


def _blamed_ranks(job: Job, numbers: list[dict[str, int]]) -> tuple[str, list[int | None], int | None]:
    """Return the key of a sentence, the ranks that some lines name or else leave out, and the likeliest of those."""
    if named := Counter(groups["culprit"] for groups in numbers if "culprit" in groups):
        return "finding.log_line_names", list(named), named.most_common(1)[0][0]
    waiters = [groups["waiter"] for groups in numbers if "waiter" in groups]
    absent = only_missing_rank(job, waiters, max(groups.get("size", 0) for groups in numbers))
    return "finding.log_line" if absent is None else "finding.log_line_lacks", [absent], absent


def _line_of(match: re.Match[str]) -> str:
    start, end = match.string.rfind("\n", 0, match.start()) + 1, match.string.find("\n", match.start())
    return match.string[start : None if end < 0 else end]


def _blamed_local_ranks(
    job: Job, row: LogRow, matches: list[re.Match[str]], numbers: list[dict[str, int]]
) -> tuple[str, list[int | None], int | None]:
    """Return what `_blamed_ranks` does, for lines that number the ranks within their node or group."""
    first_ranks, is_of_a_larger_job = numbering(job, row)
    firsts = [first_ranks.get(_line_of(match)) for match in matches]
    if None not in firsts:
        shifted = zip(firsts, numbers, strict=True)
        return _blamed_ranks(job, [{"culprit": (first or 0) + groups.get("culprit", 0)} for first, groups in shifted])
    _, ranks, culprit = _blamed_ranks(job, numbers)
    return "finding.log_line_names_local", ranks, None if is_of_a_larger_job else culprit


def _finding(job: Job, row: LogRow, text: str) -> Finding | None:
    compiled = _multiline(row)
    if not (matches := list(itertools.islice(compiled.finditer(text), _MOST_MATCHES if compiled.groupindex else 1))):
        return None
    numbers = list(map(numbers_in, matches))
    is_local = all(groups.keys() >= {"local_rank", "culprit"} for groups in numbers)
    key, ranks, culprit = _blamed_local_ranks(job, row, matches, numbers) if is_local else _blamed_ranks(job, numbers)
    waits_s = [sum(groups.get(unit, 0) * seconds for unit, seconds in _SECONDS_IN.items()) for groups in numbers]
    shown = max(range(len(matches)), key=lambda index: (numbers[index].get("culprit") == culprit, waits_s[index]))
    return Finding(
        fact(key, says=row.says, excerpt=_excerpt(matches[shown]), ranks=ranks),
        row.cause,
        row.waits_in,
        blame=None if culprit is None else Culprit(rank=culprit),
        stalled=row.stalled,
        seconds=max(waits_s) or None,
        replaces=GPU_SYMPTOMS if row.waits_in in ("gpu", "collective") else frozenset({"unknown"}),
        observed=False,
        now=row.now,
        rule=row.name,
    )


def _not_passed(logs: list[Log], files: Files, matching: set[str]) -> Iterator[str]:
    """Yield the matching lines of each file in which the job is not seen to work after the last such line."""
    passed: dict[str, bool] = {}
    hits = [(log, indexes) for log in logs if (indexes := indexes_of(log, matching))]
    for log, indexes in sorted(hits, key=lambda hit: -place_of(hit[0], hit[1][-1])):
        if log.name not in passed:
            passed[log.name] = files.goes_on_after(log, indexes[-1]) or _is_quiet(log, logs)
        if not passed[log.name]:
            yield from (log.lines[index] for index in indexes)


def _is_quiet(own: Log, logs: list[Log]) -> bool:
    """Return whether a rank leaves the logging of work to rank 0, so that its start-up lines stay its last."""
    of_rank_0 = (log for log in logs if log.rank == 0 and log.name != own.name)
    return bool(own.rank) and not goes_on(own.lines) and any(goes_on(log.lines) for log in of_rank_0)


def _ends(lines: Sequence[str], is_pasted: bool) -> Iterator[str]:
    """Yield the last line, and of a paste the job's own last line too: a launcher or a probe may have written more."""
    yield next((line for line in reversed(lines) if line.strip()), "")
    if is_pasted:
        yield last_words(lines) or ""


def _since_the_last_work(logs: list[Log], files: Files) -> str:
    placed = ((log, place_of(log, index), line) for log in logs for index, line in enumerate(log.lines))
    return "\n".join(dict.fromkeys(line for log, place, line in placed if not files.has_outlived(log, place)))


def _before_more_steps(job: Job, finding: Finding) -> Finding:
    """Return a stall that steps follow. A paste may still be about that stall; a live job's stacks decide."""
    # The collective that the stall's line put on record is no longer pending.
    settles = bool(job.recorded_groups) and not job.entries
    outlived = finding.as_outlived(fact("finding.outlived", stall=finding.fact), settles)
    return outlived._replace(replaces=frozenset()) if job.watched else outlived


def _of_rows(job: Job, endings: LastWords) -> Iterator[Finding]:
    if not (logs := logs_of(job)):
        return
    # Ranks repeat each other, and each row is one search over all that is distinct.
    search, files = job.log_search, Files(logs)
    whole, recent = "\n".join(search.lines), functools.cache(lambda: _since_the_last_work(logs, files))
    for row in job.rules.log:
        if not search.may_hold(row.pattern):
            continue
        if row.last and row.passing:
            longest = files.end_of(max(sorted(files.writers), key=files.length))
            text = "\n".join(_ends([placed.line for placed in longest], not job.watched))
        elif row.last:
            text = "\n".join(dict.fromkeys(line for log in logs for line in _ends(log.lines, bool(log.places))))
        elif row.passing:
            text = "\n".join(dict.fromkeys(_not_passed(logs, files, set(search.matching(row.pattern)))))
        else:
            text = whole
        if not (finding := _finding(job, row, text)):
            continue
        if row.stalled and not _multiline(row).search(recent()):
            yield _before_more_steps(job, finding)
        elif job.watched and row.passing and not row.stalled:
            # A line that healthy jobs log too says less than a live job's stacks, whatever they show.
            yield finding._replace(replaces=frozenset())
        else:
            yield endings.weighed(finding, functools.partial(_is_in, row), may_pass=not row.fatal)


def _has_nccl_lines(lines: list[str]) -> bool:
    return any(nccl_calls.INFO in line for line in lines)


def _objection_to_calls(job: Job, endings: LastWords) -> Fact | None:
    """Return why the calls in torch's or NCCL's log may not be where the job stands, if there is a reason."""
    if has_calls(job.log_search.lines):
        return endings.objection("unknown", has_calls)
    records = (record for host in job.hosts for record in host.snapshot.flight_records if record.form == "nccl_log")
    groups = [group for record in records for group in record.process_groups]
    if any(group.name.startswith(UNNAMED) for group in groups):
        return fact("objection.calls_unnumbered")
    return endings.objection("unknown", _has_nccl_lines) if groups else None


def _may_lack_calls(job: Job) -> bool:
    records = [record for host in job.hosts for record in host.snapshot.flight_records]
    is_compared = any(group.source == "nccl_log" for group in job.recorded_groups)
    return is_compared and any(record.may_lack_calls for record in records)


def find(job: Job) -> list[Finding]:
    endings = LastWords(job)
    findings = list(_of_rows(job, endings))
    has_a_stall = any(finding.is_a_stall for finding in findings)
    if _may_lack_calls(job):
        findings.insert(0, Finding(fact("finding.calls_may_be_lost"), replaces=frozenset(), outlived=True))
    if job.watched or has_a_stall:
        return findings
    # Logged calls may differ even where no row knows the line, so it matters whether the log goes on after them.
    if objection := _objection_to_calls(job, endings):
        calls = fact("finding.not_last", stall=fact("finding.logged_calls"), objection=objection)
        findings.append(Finding(calls, replaces=frozenset(), outlived=True))
    return findings
