"""Log lines that the rule rows know."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.findings.finding import GPU_SYMPTOMS, Finding
from hangdoctor.analysis.findings.logs.last_word import HasStall, LastWords
from hangdoctor.analysis.findings.logs.progress_lines import Files, goes_on, last_words, logs_of, place_of
from hangdoctor.analysis.job import Job
from hangdoctor.analysis.job.missing_ranks import only_absentee
from hangdoctor.formats.collectives.nccl_log import has_calls
from hangdoctor.knowledge.rules import LogRow, pattern
from hangdoctor.model import Culprit, Log

_MOST_MATCHES = 5000
_SECONDS_IN = {"ms": 0.001, "seconds": 1, "minutes": 60, "hours": 3600}
# Up to a bracket that was opened before the excerpt begins, such as the `2]` of `[PG ID 0 Rank 2]`.
_END_OF_A_PREFIX = re.compile(r"(?:[^][()]|\([^()]*\)|\[[^][]*\])*[])]:? +")


def _numbers(found: re.Match[str]) -> dict[str, int]:
    """A name can be used once in a pattern, so its other alternatives number it: culprit2."""
    groups = found.groupdict().items()
    return {
        name.rstrip("23456789"): int(value) for name, value in groups if value and value.isdecimal() and len(value) < 10
    }


def _excerpt(found: re.Match[str]) -> str:
    """Its line, from a word that begins a little before it."""
    text = found.string
    start, end = text.rfind("\n", 0, found.start()) + 1, text.find("\n", found.start())
    start = max(start, text.rfind(" ", start, max(start, found.start() - 20)) + 1)
    start = tail.end() if (tail := _END_OF_A_PREFIX.match(text, start, found.start())) else start
    return text[start : len(text) if end < 0 else end].strip()


def _over_lines(row: LogRow) -> re.Pattern[str]:
    return pattern(row.pattern if re.match(r"\(\?[a-zA-Z]+\)", row.pattern) else f"(?m){row.pattern}")


def _has_stall(row: LogRow) -> HasStall:
    return lambda lines: bool(_over_lines(row).search("\n".join(lines)))


def _finding(job: Job, row: LogRow, text: str) -> Finding | None:
    compiled = _over_lines(row)
    if not (matches := list(itertools.islice(compiled.finditer(text), _MOST_MATCHES if compiled.groupindex else 1))):
        return None
    numbers = list(map(_numbers, matches))
    culprits = Counter(each["culprit"] for each in numbers if "culprit" in each)
    culprit = culprits.most_common(1)[0][0] if culprits else None
    waiters = [each["waiter"] for each in numbers if "waiter" in each]
    absent = only_absentee(job, waiters, max(each.get("size", 0) for each in numbers))
    plain = "finding.log_line" if absent is None else "finding.log_line_lacks"
    waits = [sum(each.get(unit, 0) * seconds for unit, seconds in _SECONDS_IN.items()) for each in numbers]
    shown = max(range(len(matches)), key=lambda at: (numbers[at].get("culprit") == culprit, waits[at]))
    return Finding(
        fact(
            "finding.log_line_names" if culprits else plain,
            says=row.says,
            excerpt=_excerpt(matches[shown]),
            ranks=list(culprits) or [absent],
        ),
        row.cause,
        row.waits_in,
        Culprit(rank=culprit) if culprits else None if absent is None else Culprit(rank=absent),
        row.stalled,
        max(waits) or None,
        GPU_SYMPTOMS if row.waits_in in ("gpu", "collective") else frozenset({"unknown"}),
        observed=False,
        rule=row.name,
    )


def _not_passed(logs: list[Log], files: Files, matching: set[str]) -> Iterator[str]:
    """Those of the lines after which the job is not seen to work."""
    passed: dict[str, bool] = {}
    lasts = [(log, places) for log in logs if (places := [at for at, line in enumerate(log.lines) if line in matching])]
    for log, places in sorted(lasts, key=lambda each: -place_of(each[0], each[1][-1])):
        if log.name not in passed:
            passed[log.name] = files.goes_on_after(log, places[-1]) or _is_quiet(log, logs)
        yield from () if passed[log.name] else (log.lines[at] for at in places)


def _is_quiet(log: Log, logs: list[Log]) -> bool:
    """It is of a rank that leaves it to rank 0 to log the work, so its start-up lines stay its last."""
    firsts = (each for each in logs if each.rank == 0 and each.name != log.name)
    return bool(log.rank) and not goes_on(log.lines) and any(goes_on(each.lines) for each in firsts)


def _ends(lines: Sequence[str], is_pasted: bool) -> Iterator[str]:
    """The last line, and the job's own last one, where a launcher or a probe has written more."""
    yield next((line for line in reversed(lines) if line.strip()), "")
    if is_pasted:
        yield last_words(lines) or ""


def _since_the_last_work(logs: list[Log], files: Files) -> str:
    lines = ((log, at, line) for log in logs for at, line in enumerate(log.lines))
    return "\n".join(dict.fromkeys(line for log, at, line in lines if not files.has_outlived(log, place_of(log, at))))


def _before_more_steps(job: Job, finding: Finding) -> Finding:
    """Return a stall that steps follow. A paste may be about it all the same; a live job's stacks say what holds."""
    return finding._replace(
        fact=fact("finding.outlived", stall=finding.fact),
        stalled=False,
        seconds=None,
        replaces=frozenset() if job.watched else finding.replaces,
        # The collective that its line put on record is pending no more.
        settles=bool(job.recorded_groups) and not job.entries,
        outlived=True,
    )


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
            text = "\n".join(_ends([each.line for each in longest], not job.watched))
        elif row.last:
            text = "\n".join(dict.fromkeys(line for log in logs for line in _ends(log.lines, bool(log.places))))
        elif row.passing:
            text = "\n".join(dict.fromkeys(_not_passed(logs, files, set(search.matching(row.pattern)))))
        else:
            text = whole
        if not (finding := _finding(job, row, text)):
            continue
        if row.stalled and not _over_lines(row).search(recent()):
            yield _before_more_steps(job, finding)
        elif job.watched and row.passing and not row.stalled:
            # What a healthy job logs too says less than the stacks of a live one, whatever they show.
            yield finding._replace(replaces=frozenset())
        else:
            yield endings.weighed(finding, _has_stall(row))


def _of_calls(job: Job, endings: LastWords) -> Iterator[Finding]:
    """Yield a note if the log goes on after its collective calls, which may differ even where no row knows the line."""
    if job.watched or not has_calls(job.log_search.lines):
        return
    if objection := endings.objection("unknown", has_calls):
        found = fact("finding.not_last", stall=fact("finding.logged_calls"), objection=objection)
        yield Finding(found, replaces=frozenset(), outlived=True)


def find(job: Job) -> list[Finding]:
    endings = LastWords(job)
    found = list(_of_rows(job, endings))
    if not any(finding.is_a_stall for finding in found):
        found.extend(_of_calls(job, endings))
    return found
