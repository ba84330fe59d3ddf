"""Ever smaller versions of a capture, for a bundle that must fit an upload limit."""

from collections import Counter
from collections.abc import Iterator
from typing import TypeVar

from msgspec.structs import replace

from hangdoctor.model import Capture, Process, Snapshot

Sample = TypeVar("Sample")

# GitHub takes attachments of up to 25 MB.
MOST_BUNDLE_BYTES = 24_000_000


def _with_log_tails(snapshot: Snapshot, lines: int, removed: Counter[str]) -> Snapshot:
    removed["log lines, for size"] += sum(max(0, len(log.lines) - lines) for log in snapshot.logs)
    logs = (
        replace(log, lines=log.lines[-lines:], trimmed=log.trimmed or len(log.lines) > lines) for log in snapshot.logs
    )
    return replace(snapshot, logs=tuple(logs) if lines else ())


def _without_native_threads(process: Process, removed: Counter[str]) -> Process:
    kept = tuple(
        thread
        for thread in process.threads
        if thread.main or any(sample.stack is not None for sample in thread.samples)
    )
    removed["native threads, for size"] += len(process.threads) - len(kept)
    return replace(process, threads=kept)


def _first_and_last(samples: tuple[Sample, ...]) -> tuple[Sample, ...]:
    return samples[:1] + samples[1:][-1:]


def _with_two_samples(process: Process, removed: Counter[str]) -> Process:
    removed["samples, for size"] += max(0, len(process.samples) - 2)
    threads = tuple(replace(thread, samples=_first_and_last(thread.samples)) for thread in process.threads)
    tasks = tuple(replace(task, samples=_first_and_last(task.samples)) for task in process.tasks)
    return replace(process, threads=threads, tasks=tasks, samples=_first_and_last(process.samples))


def _without_finished_call_sites(snapshot: Snapshot, removed: Counter[str]) -> Snapshot:
    """Return the snapshot with all its entries, since a rank that lacked one would seem not to have made that call."""
    records = []
    for record in snapshot.flight_records:
        with_sites = sum(bool(call.stack) for call in record.entries if call.finished)
        removed["call sites of finished collectives, for size"] += with_sites
        entries = tuple(replace(call, stack=()) if call.finished else call for call in record.entries)
        records.append(replace(record, entries=entries))
    return replace(snapshot, flight_records=tuple(records))


def smaller(capture: Capture) -> Iterator[Capture]:
    """Yield the capture itself, and then ever smaller ones. Logs are cut first."""
    yield capture
    removed, hosts = Counter(capture.removed), capture.snapshots
    for lines in (50, 5, 0):
        hosts = tuple(_with_log_tails(host, lines, removed) for host in hosts)
        if +removed != Counter(capture.removed):
            capture = replace(capture, snapshots=hosts, removed=dict(+removed))
            yield capture
    for cut in (_without_native_threads, _with_two_samples):
        hosts = tuple(replace(host, processes=tuple(cut(proc, removed) for proc in host.processes)) for host in hosts)
        yield replace(capture, snapshots=hosts, removed=dict(+removed))
    if any(host.flight_records for host in hosts):
        hosts = tuple(_without_finished_call_sites(host, removed) for host in hosts)
        yield replace(capture, snapshots=hosts, removed=dict(+removed))
