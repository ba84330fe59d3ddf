"""The CSV of --query-gpu and --query-compute-apps, with units or without."""

import csv
import re
import unicodedata
from collections.abc import Iterator

from msgspec.structs import replace

from hangdoctor.formats.gpu.nvidia_smi.fields import Fields, gpu_of, holder_of, text_of, version, whole
from hangdoctor.model import Driver, Gpu, GpuHolder

_READINGS = ("utilization.gpu", "power.draw", "memory.used", "used_gpu_memory", "used_memory")
_READING = re.compile("|".join(map(re.escape, _READINGS)), re.I)
_COMMAND = re.compile(r"--query-(?:gpu|compute-apps)[= ][\"']?([\w.,]+)", re.I)
_ALIASES = {"gpu_name": "name", "gpu_bus_id": "pci.bus_id", "gpu_uuid": "uuid", "used_memory": "used_gpu_memory"}
# Driver 590's header of all fields has about 6,000 characters.
_MOST_CHARACTERS = 1 << 16
_MOST_SAMPLES = 60
_MOST_GPUS = 1024


def _cells(line: str, delimiter: str) -> list[str]:
    reader = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    cells = [unicodedata.normalize("NFKC", cell).strip() for cell in next(reader, [])]
    # A spreadsheet that did not split the line saves it as one quoted cell.
    return _cells(cells[0], delimiter) if len(cells) == 1 and line.startswith('"') and delimiter in cells[0] else cells


def _header(line: str) -> tuple[list[str], str] | None:
    """Return a header's columns and their delimiter. With `noheader`, the pasted command gives them."""
    if not _READING.search(line):
        return None
    command = _COMMAND.search(line)
    delimiter = "," if command else max(",;\t", key=line.count)
    names = [cell.partition("[")[0].strip().lower() for cell in _cells(command[1] if command else line, delimiter)]
    is_header = len(names) > 1 and any(map(_READING.match, names))
    return ([_ALIASES.get(name, name) for name in names], delimiter) if is_header else None


def _row(columns: list[str], cells: list[str]) -> Fields | None:
    """Return a row by its columns, or None if it has no reading. A spreadsheet may add empty cells at the end."""
    if any(cells[len(columns) :]) or any(columns[len(cells) :]):
        return None
    row = dict(zip(columns, cells, strict=False))
    gpu = gpu_of(0, row)
    return row if holder_of(row) or gpu.samples or gpu.fault else None


def _rows(text: str) -> Iterator[tuple[int, Fields]]:
    """Yield each row with its position under its header."""
    columns: list[str] = []
    delimiter, position = ",", 0
    for line in text.splitlines():
        if len(line) > _MOST_CHARACTERS:
            continue
        if header := _header(line):
            (columns, delimiter), position = header, 0
        elif columns and delimiter in line and (row := _row(columns, _cells(line, delimiter))):
            yield position, row
            position += 1


def parse_csv(text: str) -> Driver | None:
    # On a large log, this is many times quicker than `_READING`.
    if not any(map(text.lower().__contains__, _READINGS)):
        return None
    gpus: dict[int, Gpu] = {}
    indices: dict[str, int] = {}
    holders: dict[int, dict[int, GpuHolder]] = {}
    driver = None
    for position, row in _rows(text):
        # `--loop` prints one header, so only an identity tells a further GPU from a further sample.
        names = list(filter(None, (text_of(row, "pci.bus_id"), text_of(row, "uuid"))))
        holder, index = holder_of(row), whole(row, "index")
        if index is None and names:
            index = indices.get(names[0], len(gpus))
        elif index is None:
            index = 0 if holder else position
        is_of_unknown_gpu = holder and not names and len(gpus) > 1
        if index >= _MOST_GPUS or is_of_unknown_gpu:
            continue
        indices |= dict.fromkeys(names, index)
        driver = driver or version(row.get("driver_version", ""))
        new = gpu_of(index, row)
        old = gpus.get(index, replace(new, samples=()))
        if holder:
            gpus[index] = old
            holders.setdefault(index, {})[holder.reported_id] = holder
        else:
            gpus[index] = replace(new, samples=(*old.samples, *new.samples)[-_MOST_SAMPLES:])
    gpus |= {index: replace(gpus[index], holders=tuple(rows.values())) for index, rows in holders.items()}
    return Driver(driver, gpus=tuple(gpus.values())) if gpus else None
