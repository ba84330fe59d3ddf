"""The Flight Recorder's entries, from a dump or from memory, cut down to what a comparison of ranks needs."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

import msgspec
from msgspec.structs import replace

from hangdoctor.model import Collective

# How many calls of each group are kept. A rank may be some calls ahead of the rank that it waits for,
# so finished calls count too.
_KEPT_BEFORE_PENDING = 6
_KEPT_FROM_PENDING = 3
_MOST_PENDING_TRANSFERS = 32
_MOST_IN_A_BATCH = 16
_MOST_TENSORS = 4
_MOST_FRAMES = 12
_HASH = re.compile(r"[0-9a-f]{40}")


def group_name(name: str) -> str:
    """Return a group's name, shortened if it is a SHA-1. Whole hashes would be redacted as keys, and so be alike."""
    return name[:16] if _HASH.fullmatch(name) else name


class EntryFrame(msgspec.Struct):
    name: str = ""
    filename: str = ""
    line: int = 0


class Entry(msgspec.Struct):
    """One entry, with its fields named as in torch's dump."""

    profiling_name: str
    record_id: int | None = None
    process_group: tuple[str, ...] | str = ()
    pg_id: int = 0
    collective_seq_id: int = 0
    p2p_seq_id: int = 0
    is_p2p: bool = False
    input_sizes: list[list[int]] = []
    input_dtypes: list[str] = []
    output_sizes: list[list[int]] | None = None
    state: str = ""
    retired: bool = False
    time_created_ns: int | None = None
    timeout_ms: int | None = None
    thread_id: int | str | None = None
    frames: list[EntryFrame] = []

    @property
    def group(self) -> str:
        named = self.process_group if isinstance(self.process_group, str) else "".join(self.process_group[:1])
        return group_name(named) or str(self.pg_id)

    @property
    def description(self) -> str:
        return "" if isinstance(self.process_group, str) else "".join(self.process_group[1:2])

    @property
    def backend(self) -> str:
        return self.profiling_name.rpartition(":")[0]

    @property
    def operation(self) -> str:
        return self.profiling_name.rpartition(":")[2]

    @property
    def sequence(self) -> int:
        return self.p2p_seq_id if self.is_p2p else self.collective_seq_id

    @property
    def finished(self) -> bool:
        return has_finished(self.backend, self.state == "completed", self.retired)

    @property
    def closes_batch(self) -> bool:
        """Return whether this is a batch's own entry. "allreduce_coalesced" has tensors, and is a call by itself."""
        return self.operation.endswith("coalesced") and not self.input_sizes


def has_finished(backend: str, completed: int, retired: int) -> bool:
    # Only NCCL's entries have events, without which none is ever "completed" (torch 2.14). NCCL also retires an
    # entry that has timed out.
    return bool(completed or (retired and backend != "nccl"))


class Outline(msgspec.Struct, gc=False):
    """As much of an entry as decides whether it is kept."""

    group: Hashable
    numbers: tuple[int, int]
    """How many collectives its group had begun, and how many sends and receives. Each call raises one of them."""
    is_transfer: bool
    finished: bool


def shortlist(groups: Iterable[Hashable], is_transfer: Sequence[int], finished: Sequence[int]) -> list[int]:
    """Return the positions of the entries that can change what is worth keeping, at little cost for each entry.

    Before a group's first unfinished entry there is no batch, and only the last few calls matter.
    """
    by_group: defaultdict[Hashable, list[int]] = defaultdict(list)
    for position, group in enumerate(groups):
        by_group[group].append(position)
    listed = []
    for positions in by_group.values():
        before = list(itertools.takewhile(finished.__getitem__, positions))
        listed += list(itertools.filterfalse(is_transfer.__getitem__, before))[-_KEPT_BEFORE_PENDING:]
        listed += list(filter(is_transfer.__getitem__, before))[-1:] + positions[len(before) :]
    return sorted(listed)


def calls_of(outlines: Sequence[Outline]) -> list[list[int]]:
    """Return the positions of each call's entries, oldest first. A call's last entry says whether it has finished.

    A batch has an entry for each member and then its own entry, which alone completes (pytorch#137969).
    That entry has the members' numbers, but is not marked as a send or receive even if they are (torch 2.14).
    """
    calls: list[list[int]] = []
    latest: dict[Hashable, list[int]] = {}
    for position, outline in enumerate(outlines):
        call = latest.get(outline.group)
        if call and outlines[call[0]].numbers == outline.numbers != (0, 0):
            call.append(position)
        else:
            latest[outline.group] = call = [position]
            calls.append(call)
    return calls


def worth_keeping(outlines: Sequence[Outline], calls: Iterable[list[int]]) -> list[list[int]]:
    """Return each group's last call, its calls around the first pending one, and its pending sends and receives."""
    by_series: defaultdict[tuple[Hashable, bool], list[list[int]]] = defaultdict(list)
    for call in calls:
        outline = outlines[call[0]]
        by_series[outline.group, outline.is_transfer].append(call)
    kept = []
    for (_, is_transfer), series in by_series.items():
        pending = [index for index, call in enumerate(series) if not outlines[call[-1]].finished]
        first = pending[0] if pending else len(series)
        around = range(max(0, first - _KEPT_BEFORE_PENDING), min(len(series), first + _KEPT_FROM_PENDING))
        wanted = pending[:_MOST_PENDING_TRANSFERS] if is_transfer else around
        kept += [series[index] for index in {*wanted, len(series) - 1}]
    return sorted(call[: len(call) - 1][:_MOST_IN_A_BATCH] + call[-1:] for call in kept)


def _elements(sizes: list[list[int]]) -> int:
    # A damaged dump must not make a number that a capture cannot hold.
    return min(sum(math.prod(shape[:64]) for shape in sizes if min(shape, default=0) >= 0), 1 << 62)


def call_site(files: Sequence[str]) -> Sequence[int]:
    """Return the indices of the frames to keep. Installed packages' many frames are kept only if there is no other."""
    own = [index for index, file in enumerate(files) if "-packages/" not in file]
    return (own or range(len(files)))[:_MOST_FRAMES]


def _collective(entry: Entry, last: Entry, finished: bool, now_ns: int | None) -> Collective:
    thread = str(entry.thread_id)
    frames = (entry.frames[index] for index in call_site([frame.filename for frame in entry.frames]))
    return Collective(
        entry.group,
        entry.sequence,
        entry.operation,
        str(entry.input_sizes[:_MOST_TENSORS])[1:-1],
        ", ".join(entry.input_dtypes[:_MOST_TENSORS]),
        finished,
        point_to_point=entry.is_p2p,
        stack=tuple((frame.name, frame.filename, frame.line) for frame in frames),
        backend=entry.backend,
        order=last.record_id,
        started=last.state == "started",
        elements=None if entry.output_sizes is None else (_elements(entry.input_sizes), _elements(entry.output_sizes)),
        age_s=round((now_ns - entry.time_created_ns) / 1e9, 2) if now_ns and entry.time_created_ns else None,
        timeout_s=entry.timeout_ms / 1000 if entry.timeout_ms else None,
        thread=int(thread) if thread.isdecimal() and len(thread) < 19 else None,
    )


def _slimmed(calls: list[Collective]) -> Iterator[Collective]:
    """Yield the calls, most with only what and where they were. The rest would double a large job's capture."""
    series = [(call.backend, call.group, call.point_to_point) for call in calls]
    newest = dict(zip(series, calls, strict=True))
    oldest_pending = {key: call for key, call in zip(series[::-1], calls[::-1], strict=True) if not call.finished}
    last_finished = {key: call for key, call in zip(series, calls, strict=True) if call.finished}
    for key, call in zip(series, calls, strict=True):
        if call is oldest_pending.get(key, newest[key]) or (call.point_to_point and not call.finished):
            yield call
        elif call is newest[key]:
            yield replace(call, stack=call.stack[:1], timeout_s=None)
        else:
            order = call.order if call is last_finished.get(key) else None
            yield replace(call, stack=call.stack[:1], order=order, age_s=None, timeout_s=None, thread=None)


def collectives(calls: Iterable[tuple[list[Entry], bool]], now_ns: int | None = None) -> tuple[Collective, ...]:
    """Return a record for each call, given as its entries and whether it has finished; or for each of its transfers."""
    records = []
    for entries, finished in calls:
        transfers = [entry for entry in entries if entry.is_p2p and not entry.closes_batch]
        records += [_collective(entry, entries[-1], finished, now_ns) for entry in transfers or entries[:1]]
    return tuple(_slimmed(records))
