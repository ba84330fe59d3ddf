"""Finds the files that are of another run than the rest: earlier attempts, other launches, and old dumps."""

import itertools
from collections import defaultdict

from hangdoctor.errors import InputError
from hangdoctor.formats.logs import tracebacks
from hangdoctor.formats.paste.pasted_lines import Origin
from hangdoctor.importers.reading import Reading
from hangdoctor.importers.restarts import shows_work
from hangdoctor.importers.runs import Launchers, are_of_two_launches, launchers_in, trouble_in
from hangdoctor.importers.stale_dumps import stale_dumps
from hangdoctor.knowledge.line_search import LineSearch
from hangdoctor.knowledge.rows import Rules

_EARLIER_ATTEMPT = "it is from an earlier attempt, and the job ran again after it"
_OLD_DUMP = "it is from an earlier run or another job than the other dumps"


def _two_runs(first: str, second: str) -> InputError:
    problem = f"{first} and {second} are from different runs: the same ranks were started in both."
    return InputError(problem, "Give the files of one run at a time.")


def _check_launch_folders(readings: list[Reading]) -> None:
    """Refuse two of torchrun's folders for the same ranks. It makes one for each launch, and one on each host."""
    folders: dict[int, str] = {}
    for reading in readings:
        if not (worker := tracebacks.WORKERS_FOLDER.match(reading.name)) or len(reading.marked_ranks) != 1:
            continue
        folder, first_rank = worker[0].rpartition("attempt_")[0], min(reading.marked_ranks) - int(worker[1])
        if folders.setdefault(first_rank, folder) != folder:
            raise _two_runs(folders[first_rank] or ".", folder or ".")


def _check_summaries(readings: list[Reading]) -> None:
    """Refuse two files that each end in a summary by the launcher of the same ranks."""
    seen: dict[int, tuple[str, Launchers]] = {}
    for reading in readings:
        for launchers in (launchers_in(log.lines) for log in reading.logs):
            for first_rank in launchers:
                name, earlier = seen.setdefault(first_rank, (reading.name, launchers))
                if name != reading.name and are_of_two_launches(earlier, launchers):
                    raise _two_runs(name, reading.name)


def _works(reading: Reading) -> bool:
    lines = [(Origin(rank=log.rank), line) for log in reading.logs for line in log.lines]
    return shows_work(lines, range(len(lines)))


def _earlier_attempts(readings: list[Reading], rules: Rules) -> set[str]:
    """Return the files from before the last of torchrun's attempts that logged steps, if trouble followed those.

    An attempt that fails before its first step may only suffer from what ended the one before.
    """
    attempts: dict[int, list[Reading]] = defaultdict(list)
    for reading in readings:
        if attempt := tracebacks.ATTEMPT.search(reading.name):
            attempts[int(attempt[1])].append(reading)
    has_trouble = False
    for number in sorted(attempts, reverse=True)[:-1]:
        lines = (line for reading in attempts[number] for log in reading.logs for line in log.lines)
        has_trouble = has_trouble or bool(trouble_in(LineSearch(lines), rules))
        if has_trouble and any(map(_works, attempts[number])):
            earlier = (files for attempt, files in attempts.items() if attempt < number)
            return {reading.name for reading in itertools.chain.from_iterable(earlier)}
    return set()


def of_one_run(readings: list[Reading], rules: Rules) -> list[Reading]:
    """Return the readings, with those of earlier runs skipped. Raise where nothing shows which run is meant."""
    if len(readings) < 2:
        return readings
    _check_launch_folders(readings)
    _check_summaries(readings)
    reasons = dict.fromkeys(_earlier_attempts(readings, rules), _EARLIER_ATTEMPT)
    reasons |= dict.fromkeys(stale_dumps([reading.dump for reading in readings if reading.dump]), _OLD_DUMP)
    return [
        Reading(reading.name, skipped=reasons[reading.name]) if reading.name in reasons else reading
        for reading in readings
    ]
