"""Refuses a capture that would take far more memory than any real one. Its size in bytes does not show that."""

from hangdoctor.errors import InputError
from hangdoctor.model import Capture
from hangdoctor.phrases import GIB, MIB, size

# The largest capture that fits a bundle's 25 MB, of about 50,000 ranks, takes 2.2 GB by these weights.
MOST_MEMORY_BYTES = 9 * GIB // 4
MOST_HOSTS, MOST_PROCESSES, MOST_THREADS, MOST_LOG_LINES = 100_000, 500_000, 2_000_000, 10_000_000
# What a record, a tuple, an item and a text each take once they are decoded (CPython 3.11).
_WEIGHTS = {b"{": 200, b"[": 56, b",": 16, b'",': 64}
# The colon stays so that a key and the comma after its number do not look like a text.
_ALL_BUT_SIGNS = bytes(set(range(256)) - set(b'{[,":'))
# In a real capture the weights come to about four times its own size.
_MOST_GROWTH, _ALWAYS_ALLOWED = 12, 64 * MIB
_REMEDY = "No real bundle is that large. Ask for it again, or give fewer bundles at a time."


def _too_many(name: str, what: str, most: int) -> InputError:
    return InputError(f"The capture in {name} has more than {most:,} {what}.", _REMEDY)


class Allowance:
    """The memory that is left for the captures of one command."""

    def __init__(self) -> None:
        self._read = self._needed = 0

    def take(self, name: str, data: bytes) -> None:
        """Count a part of a capture's JSON, before it is decoded."""
        self._read += len(data)
        signs = data.translate(None, _ALL_BUT_SIGNS)
        self._needed += sum(weight * signs.count(sign) for sign, weight in _WEIGHTS.items())
        limit = min(MOST_MEMORY_BYTES, _ALWAYS_ALLOWED + _MOST_GROWTH * self._read)
        if self._needed > limit:
            raise InputError(f"The capture in {name} would take more than {size(limit)} of memory.", _REMEDY)


def check_hosts(name: str, count: int) -> None:
    """Refuse too many hosts before they are decoded, since an empty one takes more memory than any other record."""
    if count > MOST_HOSTS:
        raise _too_many(name, "hosts", MOST_HOSTS)


def check_counts(name: str, capture: Capture) -> None:
    """Count the records for which the analysis builds much more than they hold."""
    if sum(len(snapshot.processes) for snapshot in capture.snapshots) > MOST_PROCESSES:
        raise _too_many(name, "processes", MOST_PROCESSES)
    processes = (process for snapshot in capture.snapshots for process in snapshot.processes)
    if sum(len(process.threads) + len(process.tasks) for process in processes) > MOST_THREADS:
        raise _too_many(name, "threads and tasks", MOST_THREADS)
    if sum(len(log.lines) for snapshot in capture.snapshots for log in snapshot.logs) > MOST_LOG_LINES:
        raise _too_many(name, "log lines", MOST_LOG_LINES)
