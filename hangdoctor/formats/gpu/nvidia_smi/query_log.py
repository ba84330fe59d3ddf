"""`nvidia-smi -q`, as text or as XML. A value is told by the last heading above it, since indentation gets lost."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from hangdoctor.formats.gpu.nvidia_smi.fields import gpu_of, holder_of, version, whole
from hangdoctor.model import Driver, Gpu

_BUS = r"[0-9A-Fa-f]{4,8}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}\.\d"
_FIRST_LINE = re.compile(rf'^GPU ({_BUS})$|<gpu id="({_BUS})">', re.M)
_TAG = re.compile(r'<gpu id="([\w:.]{1,20})">|<(\w{1,60})>(?:([^<\n]{0,400})</\2>)?')
_VERSIONS = ("driver_version", "kmd_version", "cuda_version", "cuda_umd_version", "attached_gpus")
_ANYWHERE = {
    "product_name": "name",
    "gpu_uuid": "uuid",
    "uuid": "uuid",
    "minor_number": "minor_number",
    "compute_mode": "compute_mode",
    "gpu_recovery_action": "gpu_recovery_action",
}
_POWER = {
    "power_draw": "power.draw",
    "average_power_draw": "power.draw.average",
    "instantaneous_power_draw": "power.draw.instant",
    "instant_power_draw": "power.draw.instant",
    "power_limit": "power.limit",
    "enforced_power_limit": "enforced.power.limit",
    "current_power_limit": "enforced.power.limit",
}
# The text's keys, and then the XML's where they differ. A GPU's values follow its MIG slices', and replace them.
_BY_HEADING = {
    "mig_mode": {"current": "mig.mode.current", "current_mig": "mig.mode.current"},
    "fb_memory_usage": {"total": "memory.total", "used": "memory.used"},
    "utilization": {
        "gpu": "utilization.gpu",
        "memory": "utilization.memory",
        "gpu_util": "utilization.gpu",
        "memory_util": "utilization.memory",
    },
    "temperature": {"gpu_current_temp": "temperature.gpu", "gpu_temp": "temperature.gpu"},
    "remapped_rows": {
        "pending": "remapped_rows.pending",
        "remapping_failure_occurred": "remapped_rows.failure",
        "remapped_row_pending": "remapped_rows.pending",
        "remapped_row_failure": "remapped_rows.failure",
    },
    "power_readings": _POWER,
    "gpu_power_readings": _POWER,
    "gpu_ceiling_power_limit": _POWER,  # driver 610
}
_OF_A_PROCESS = {
    "process_id": "pid",
    "pid": "pid",
    "type": "type",
    "name": "process_name",
    "process_name": "process_name",
    "used_gpu_memory": "used_gpu_memory",
    "used_memory": "used_gpu_memory",
}


@dataclass
class _Block:
    """What is printed of one GPU."""

    fields: dict[str, str]
    heading: str = ""
    volatile: bool = False
    uncorrected: dict[str, str] = field(default_factory=dict)
    processes: list[dict[str, str]] | None = None

    def begin(self, heading: str) -> None:
        # Before Turing, the counts lie one level further down.
        self.volatile = heading == "volatile" or (self.volatile and heading in ("single_bit", "double_bit"))
        if heading == "volatile":
            self.uncorrected = {}
        self.heading = heading

    def add(self, key: str, value: str | None) -> None:
        if key == "processes":
            self.processes = None if value not in (None, "", "None") else []
        if value is None:
            self.begin(key)
        elif self.heading in ("processes", "process_info"):
            self._add_to_process(key, value)
        elif self.volatile and ("uncorrectable" in key or (self.heading, key) == ("double_bit", "total")):
            self.uncorrected[key] = value
        elif name := _ANYWHERE.get(key) or _BY_HEADING.get(self.heading, {}).get(key):
            self.fields[name] = value

    def _add_to_process(self, key: str, value: str) -> None:
        if self.processes is not None and (name := _OF_A_PROCESS.get(key)):
            if name == "pid":
                self.processes.append({})
            if self.processes:
                self.processes[-1].setdefault(name, value)

    def gpu(self, index: int) -> Gpu:
        counts = [count for key in self.uncorrected if (count := whole(self.uncorrected, key)) is not None]
        return replace(
            gpu_of(index, self.fields),
            uncorrected_ecc=sum(counts) if counts else None,
            holders=None if self.processes is None else tuple(filter(None, map(holder_of, self.processes))),
        )


def _pairs(text: str) -> Iterator[tuple[str, str | None]]:
    """Yield each key, in the XML's spelling, with its value. A heading has no value, and the key "" begins a GPU."""
    for line in text.split("\n"):
        if line.startswith("<"):
            for tag in _TAG.finditer(line):
                yield ("", tag[1]) if tag[1] else (tag[2], tag[3] and tag[3].strip())
        elif first := _FIRST_LINE.match(line):
            yield "", first[1]
        else:
            key, colon, value = line[:500].partition(":")
            if words := key.lower().split():
                yield "_".join(words), value.strip() if colon else None


def _driver(head: dict[str, str], blocks: list[_Block]) -> Driver:
    # No index is printed. With `-i`, the minor number is the best guess at it.
    minors = [whole(block.fields, "minor_number") for block in blocks]
    are_unique = len(set(minors) - {None}) == len(blocks)
    is_partial = len(blocks) < (whole(head, "attached_gpus") or 0)
    indices = [minor or 0 for minor in minors] if is_partial and are_unique else range(len(blocks))
    return Driver(
        version(head.get("kmd_version") or head.get("driver_version", "")),
        version(head.get("cuda_umd_version") or head.get("cuda_version", "")),
        tuple(map(_Block.gpu, blocks, indices)),
    )


def _is_useful(block: _Block) -> bool:
    """Return whether a block has more than its bus id. `-d CLOCK` and its like print nothing that is of use here."""
    return len(block.fields) > 1 or bool(block.processes)


def parse_logs(text: str) -> list[Driver]:
    if not _FIRST_LINE.search(text):
        return []
    head: dict[str, str] = {}
    blocks: dict[str, _Block] = {}
    runs, block = [(head, blocks)], None
    for key, value in _pairs(text):
        repeats_a_gpu = not key and value in blocks
        if blocks and (key in _VERSIONS or repeats_a_gpu):
            head, blocks, block = {}, {}, None
            runs.append((head, blocks))
        if key in _VERSIONS:
            head[key] = value or ""
        elif not key:
            block = blocks[value or ""] = _Block({"pci.bus_id": value or ""})
        elif block:
            block.add(key, value)
    return [_driver(head, list(blocks.values())) for head, blocks in runs if any(map(_is_useful, blocks.values()))]
