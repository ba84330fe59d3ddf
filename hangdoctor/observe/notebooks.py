"""Gives the frames of a notebook's cells their source, and the names that the notebook shows."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from hangdoctor.model import CAPTURE_FORMAT, Capture, Snapshot, SourceLine
from hangdoctor.observe.cpython import cells
from hangdoctor.observe.files.sources import describe_lines
from hangdoctor.observe.workers import Worker
from hangdoctor.redact.texts import rewritten
from hangdoctor.system.child_main import Operation


class ReadCell(NamedTuple):
    file: str
    number: int | None
    lines: list[SourceLine]


def read_lines(pids: list[int], wanted: dict[str, set[int]]) -> Iterator[ReadCell | Operation]:
    for pid in pids:
        yield Operation("the notebook's cells")
        if not wanted:
            return
        for file, cell in cells.read_cells(pid, wanted).items():
            yield ReadCell(file, cell.number, describe_lines(file, cell.text, wanted.pop(file)))


def _wanted(snapshot: Snapshot) -> dict[str, set[int]]:
    frames = {(frame.file, frame.line) for stack in snapshot.stacks for frame in stack}
    frames |= {frame[1:] for record in snapshot.flight_records for entry in record.entries for frame in entry.stack}
    wanted: dict[str, set[int]] = {}
    for file, line in frames:
        if file and line and cells.is_cell(file):
            wanted.setdefault(file, set()).add(line)
    return wanted


def _shown_names(read: list[ReadCell]) -> dict[str, str]:
    """Return each cell's name, by its file. The folder stays in the name, to tell kernels apart."""
    names = {cell.file: os.path.join(os.path.dirname(cell.file), f"Cell In[{cell.number}]") for cell in read}
    # Code that a front end runs silently shares its number with the next cell, so neither is renamed.
    given = list(names.values())
    return {cell.file: names[cell.file] for cell in read if cell.number and given.count(names[cell.file]) == 1}


def with_cells(snapshot: Snapshot, worker: Worker) -> Snapshot:
    if not (wanted := _wanted(snapshot)):
        return snapshot
    pids = [process.pid for process in snapshot.processes if process.pid and process.python and not process.vanished]
    outcome = worker.call(read_lines, pids, wanted)
    names, cell_files = _shown_names(outcome.values), {cell.file for cell in outcome.values}
    other_lines = (line for line in snapshot.sources if line.file not in cell_files)
    sources = (*other_lines, *(line for cell in outcome.values for line in cell.lines))
    snapshot = replace(snapshot, sources=sources, gaps=(*snapshot.gaps, *filter(None, [outcome.gap()])))
    return rewritten(Capture(CAPTURE_FORMAT, (snapshot,)), lambda text: names.get(text, text)).snapshots[0]
