"""What any log shows, whatever its words: how it ends, what it repeats, and which ranks fell silent first."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.findings.finding import Finding, note
from hangdoctor.analysis.findings.logs.job_end import ending_line
from hangdoctor.analysis.findings.logs.progress_lines import Files, Placed, is_the_jobs, last_words, logs_of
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
    """Return the longest file that was read as a log, is named like a log and has a line of the job's own."""
    names = [source.name for source in job.capture.inputs if "log" in source.read and source.name in files.writers]
    names.sort(key=lambda name: (not _NAMED_AS_A_LOG.search(name), -files.length(name), name))
    with_own_lines = (name for name in names[:_MOST_FILES] if any(last_words(log.lines) for log in files.writers[name]))
    return next(with_own_lines, names[0]) if names else None


def _repeats(end: list[Placed]) -> Iterator[Finding]:
    """Yield the lines that one writer repeats, the latest first. A line that each rank writes once is no repeat."""
    kinds = [shape(placed.line) for placed in end]
    by_writer = Counter((placed.rank, kind) for placed, kind in zip(end, kinds, strict=True))
    repeated = {kind for (_, kind), times in by_writer.items() if times >= _FEWEST_REPEATS}
    latest = {kind: index for index, kind in enumerate(kinds) if kind in repeated and is_the_jobs(end[index].line)}
    for index in sorted(latest.values(), reverse=True)[:_MOST_REPEATED]:
        yield note(fact("finding.log_repeats", line=end[index].line, times=kinds.count(kinds[index]), of=len(end)))


class _Rank:
    """The end of one rank's log."""

    def __init__(self, logs: list[Log]) -> None:
        # A rank's output and its errors cannot be put in order, so only the longer file is used.
        self.file = max(logs, key=lambda log: len(log.lines)).name
        self._placed: list[tuple[int, str]] = []
        for log in logs:
            if log.name == self.file:
                self._placed += zip(reversed(log.places), reversed(log.lines[-_LAST_LINES:]), strict=False)
        self._placed.sort()
        own = ((place, line) for place, line in reversed(self._placed) if is_the_jobs(line))
        self.place, self.last = next(own, (-1, ""))

    @functools.cached_property
    def _marks(self) -> list[tuple[int, str, tuple[float, ...]]]:
        """The place, shape and counts of each line of the job's own."""
        return [(place, shape(line), count(line)) for place, line in self._placed if is_the_jobs(line)]

    def went_on_after(self, peer: "_Rank") -> bool:
        """Return whether this rank wrote more after its copy of a peer's last line, or else two lines after that."""
        last_shape, last_counts = shape(peer.last), count(peer.last)
        alike = [(place, counts) for place, line_shape, counts in self._marks if line_shape == last_shape]
        if copies := [place for place, counts in alike if counts == last_counts]:
            return copies[-1] < self.place
        if alike:
            return all(counts > last_counts for _, counts in alike)
        return self.file == peer.file and sum(place > peer.place for place, _, _ in self._marks) > 1


def _silent_ranks(ranks: dict[int, _Rank]) -> Iterator[int]:
    """Yield the ranks that most other ranks went on without."""
    # Rank 0 writes much that no other rank does, so it is the measure only where there is no other, and of like lines.
    compared = [rank for rank in ranks if rank][:_MOST_COMPARED]
    for rank, own in ranks.items():
        peers = [ranks[peer] for peer in compared if peer != rank]
        if not peers and rank and 0 in ranks:
            peers = [ranks[0]] if shape(ranks[0].last) == shape(own.last) else []
        if 2 * sum(peer.went_on_after(own) for peer in peers) > len(peers):
            yield rank


def _of_silent_ranks(job: Job, is_only_evidence: bool) -> Iterator[Finding]:
    by_rank: dict[int, list[Log]] = defaultdict(list)
    for log in logs_of(job):
        if log.rank is not None and log.places:
            by_rank[log.rank].append(log)
    if len(by_rank) < 2 or folds_ranks(job):
        return
    ranks = {rank: end for rank in sorted(by_rank) if (end := _Rank(by_rank[rank])).last}
    silent = list(_silent_ranks(ranks))
    if silent and 2 * len(silent) <= len(ranks):
        others = sorted(ranks.keys() - silent)
        silence = fact("finding.fell_silent", ranks=silent, others=others, line=ranks[silent[0]].last)
        blame = Culprit(rank=silent[0]) if len(silent) == 1 else None
        yield Finding(silence, blame=blame) if is_only_evidence else note(silence)


def _subject(own_lines: list[Placed]) -> WaitsIn:
    """Return what the last lines are about. A job that stops among a library's lines has mostly stopped in it."""
    for _, _, line in reversed(own_lines[-_TELLING_LINES:]):
        if OF_RANKS.search(line):
            return "collective"
        if OF_GPUS.search(line):
            return "gpu"
    return "none"


def _of_main_file(job: Job) -> Iterator[Finding]:
    files = Files(logs_of(job))
    name = _main_file(job, files)
    if name is None or not (end := files.end_of(name)[-_LAST_LINES:]):
        return
    own_lines = [placed for placed in end if is_the_jobs(placed.line)]
    last = (own_lines or end)[-1]
    writer = None if last.rank is None else fact("word.by_rank", rank=last.rank)
    yield Finding(fact("finding.log_ends", name=name, writer=writer, line=last.line), waits_in=_subject(own_lines))
    if (ending := ending_line(job)) and ending != last.line:
        yield note(fact("finding.job_ended", line=ending))
    yield from _repeats(end)


def find(job: Job, is_only_evidence: bool) -> Iterator[Finding]:
    """Yield the ranks that fell silent, and also how the log ends if nothing else in the input says anything."""
    if not job.watched:
        yield from _of_silent_ranks(job, is_only_evidence)
        if is_only_evidence:
            yield from _of_main_file(job)
