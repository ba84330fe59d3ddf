"""What any log shows, whatever its words: how it ends, what it repeats, and which ranks fell silent first."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.findings.finding import Finding
from hangdoctor.analysis.findings.logs.job_end import ending_line
from hangdoctor.analysis.findings.logs.progress_lines import Files, is_the_jobs, last_words, logs_of
from hangdoctor.analysis.job import Job
from hangdoctor.analysis.job.missing_ranks import folds_ranks
from hangdoctor.formats.logs.log_shapes import count, shape
from hangdoctor.knowledge.log_signs import OF_GPUS, OF_RANKS
from hangdoctor.model import Culprit, Log, WaitsIn

LOG_ENDING = re.compile(r"\.(?:log|out|err|txt|md)(?:\.|$)|std(?:out|err)")
_NAMED_AS_A_LOG = re.compile(rf"{LOG_ENDING.pattern}|^[^.]*$")
_TELLING_LINES = 3
_LAST_LINES = 200
_FEWEST_REPEATS, _MOST_REPEATED = 3, 2
_MOST_COMPARED = 9
_MOST_FILES = 64


def _main_file(job: Job, files: Files) -> str | None:
    """Of the files that were read as logs, the longest that is called like one and has a line of the job's own."""
    names = [each.name for each in job.capture.inputs if "log" in each.read and each.name in files.writers]
    names.sort(key=lambda name: (not _NAMED_AS_A_LOG.search(name), -files.length(name), name))
    spoken = (name for name in names[:_MOST_FILES] if any(last_words(log.lines) for log in files.writers[name]))
    return next(spoken, names[0]) if names else None


def _repeats(lines: list[tuple[int | None, str]]) -> Iterator[Fact]:
    """That each rank writes a line once is no repeat. Those that go on to the end come first."""
    kinds = [shape(line) for _, line in lines]
    each_writers = Counter((rank, kind) for (rank, _), kind in zip(lines, kinds, strict=True))
    repeated = {kind for (_, kind), times in each_writers.items() if times >= _FEWEST_REPEATS}
    latest = {kind: at for at, kind in enumerate(kinds) if kind in repeated and is_the_jobs(lines[at][1])}
    for kind in sorted(latest, key=lambda each: -latest[each])[:_MOST_REPEATED]:
        yield fact("finding.log_repeats", line=lines[latest[kind]][1], times=kinds.count(kind), of=len(lines))


class _Rank:
    def __init__(self, logs: list[Log]) -> None:
        # Its output and its errors cannot be put in order, so the longer speaks for it.
        name = max(logs, key=lambda log: len(log.lines)).name
        placed = sorted(
            each
            for log in logs
            if log.name == name
            for each in list(zip(reversed(log.places), reversed(log.lines), strict=False))[:_LAST_LINES]
        )
        self.file, self._placed = name, placed
        self.place, self.last = next(((at, line) for at, line in reversed(placed) if is_the_jobs(line)), (-1, ""))
        self._marks: list[tuple[int, str, tuple[float, ...]]] | None = None

    def went_on_after(self, other: "_Rank") -> bool:
        """It wrote more after the line that is the other's last, or else two lines after that one's place."""
        if self._marks is None:
            self._marks = [(at, shape(line), count(line)) for at, line in self._placed if is_the_jobs(line)]
        kind, reached = shape(other.last), count(other.last)
        alike = [(at, own) for at, its_kind, own in self._marks if its_kind == kind]
        if same := [at for at, own in alike if own == reached]:
            return same[-1] < self.place
        if alike:
            return all(own > reached for _, own in alike)
        return self.file == other.file and sum(at > other.place for at, _, _ in self._marks) > 1


def _silent_ranks(job: Job) -> tuple[list[int], list[int], str] | None:
    """Those that most others went on without, those others, and the first one's last line."""
    by_rank: dict[int, list[Log]] = defaultdict(list)
    for log in logs_of(job):
        if log.rank is not None and log.places:
            by_rank[log.rank].append(log)
    if len(by_rank) < 2 or folds_ranks(job):
        return None
    ranks = {rank: found for rank in sorted(by_rank) if (found := _Rank(by_rank[rank])).last}
    # Rank 0 writes much that no other does, so it is a measure only where it is the only one, and of like lines.
    compared = [rank for rank in ranks if rank][:_MOST_COMPARED]

    def is_silent(rank: int) -> bool:
        if others := [ranks[each] for each in compared if each != rank]:
            return 2 * sum(each.went_on_after(ranks[rank]) for each in others) > len(others)
        first, own = ranks.get(0), ranks[rank]
        return bool(rank and first and shape(first.last) == shape(own.last) and first.went_on_after(own))

    silent = [rank for rank in ranks if is_silent(rank)]
    if not silent or 2 * len(silent) > len(ranks):
        return None
    return silent, sorted(ranks.keys() - set(silent)), ranks[silent[0]].last


def _subject(lines: list[str]) -> WaitsIn:
    """A job that stops within a library's lines has mostly stopped in that library."""
    for line in reversed(lines[-_TELLING_LINES:]):
        if OF_RANKS.search(line):
            return "collective"
        if OF_GPUS.search(line):
            return "gpu"
    return "none"


def find(job: Job, is_all: bool) -> Iterator[Finding]:
    """`is_all`: nothing else in the input says anything."""
    if job.watched:
        return
    if silent := _silent_ranks(job):
        ranks, others, line = silent
        blame = Culprit(rank=ranks[0]) if is_all and len(ranks) == 1 else None
        found = fact("finding.fell_silent", ranks=ranks, others=others, line=line)
        yield Finding(found, blame=blame, replaces=frozenset({"unknown"} if is_all else ()))
    files = Files(logs_of(job))
    name = _main_file(job, files) if is_all else None
    if name is None or not (lines := [(each.rank, each.line) for each in files.end_of(name)[-_LAST_LINES:]]):
        return
    rank, line = next((each for each in reversed(lines) if is_the_jobs(each[1])), lines[-1])
    writer = None if rank is None else fact("word.by_rank", rank=rank)
    subject = _subject([each for _, each in lines if is_the_jobs(each)])
    yield Finding(fact("finding.log_ends", name=name, writer=writer, line=line), waits_in=subject)
    if (ending := ending_line(job)) and ending != line:
        yield Finding(fact("finding.job_ended", line=ending), replaces=frozenset())
    yield from (Finding(each, replaces=frozenset()) for each in _repeats(lines))
