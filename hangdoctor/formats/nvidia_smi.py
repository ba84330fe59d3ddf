"""nvidia-smi's table (drivers 390 to 595) and its --query-gpu CSV. Spaces and line ends may have been lost."""

import re

from msgspec.structs import replace

from hangdoctor.model import Driver, Gpu, GpuHolder, GpuSample
from hangdoctor.model.phrases import MIB

_VERSIONS = re.compile(r"Driver Version: (\d[\d.]{1,12})(?: CUDA Version: (\d[\d.]{1,6}))?")
_GPU = re.compile(
    r"\| (?P<index>\d{1,3}) (?P<name>[^|]{1,60}?)(?: (?:On|Off))? ?\| ?"
    r"(?P<bus>[0-9A-Fa-f]{4,8}:[0-9A-Fa-f:.]{7})[^|]{0,12}\|(?P<ecc>[^|]{0,24})\|"
    r" ?\|(?P<cooling>[^|]{0,60})\|(?P<memory>[^|]{0,50})\|(?P<use>[^|]{0,40})\|"
)
_HOLDER = re.compile(
    r"\| (\d{1,3}) (?:(?:N/A|\d{1,3}) (?:N/A|\d{1,3}) )?(\d{1,8}) ([CGM](?:\+[CG]){0,2}) ([^|]{0,120}?) ?(?:"
    r"(\d{1,7})MiB|N/A) ?\|"
)
_WATTS = re.compile(r"(?:(\d{1,4})W|N/A|ERR!) ?/ ?(\d{1,4})W")
_MEBIBYTES = re.compile(r"(\d{1,7})MiB ?/ ?(\d{1,7})MiB")
_PERCENT = re.compile(r"(\d{1,3}) ?%")
_CSV_COLUMNS = ("utilization.gpu", "power.draw", "memory.used")
_NAMELESS = ("-", "[Not Found]", "")


def _gpu(found: re.Match[str], holders: tuple[GpuHolder, ...] | None) -> Gpu:
    watts, memory, busy = (
        _WATTS.search(found["cooling"]),
        _MEBIBYTES.search(found["memory"]),
        _PERCENT.search(found["use"]),
    )
    ecc, use = found["ecc"].strip(), found["use"]
    sample = GpuSample(
        utilization=int(busy[1]) if busy else None,
        power_w=float(watts[1]) if watts and watts[1] else None,
        used_bytes=int(memory[1]) * MIB if memory else None,
    )
    return Gpu(
        int(found["index"]),
        name=found["name"],
        bus_id=found["bus"],
        total_bytes=int(memory[2]) * MIB if memory else None,
        power_limit_w=float(watts[2]) if watts else None,
        compute_mode="exclusive" if "E. " in use else "prohibited" if "Prohibited" in use else "default",
        uncorrected_ecc=int(ecc) if ecc.isdecimal() else None,
        fault="ERR!" if "ERR!" in use + ecc or found["cooling"].count("ERR!") > 1 else None,
        samples=(sample,),
        holders=holders,
    )


def parse_tables(text: str) -> list[Driver]:
    drivers = []
    for table in " ".join(text.split()).split("NVIDIA-SMI") if "MiB" in text else ():
        holders: dict[int, list[GpuHolder]] = {}
        for index, pid, kind, name, used in _HOLDER.findall(table):
            holders.setdefault(int(index), []).append(
                GpuHolder(
                    int(pid),
                    int(pid),
                    name in _NAMELESS,
                    "graphics" if kind == "G" else "compute",
                    name,
                    int(used) * MIB if used else None,
                )
            )
        listed = bool(holders) or "No running" in table
        gpus = {
            int(found["index"]): _gpu(found, tuple(holders.get(int(found["index"]), ())) if listed else None)
            for found in _GPU.finditer(table)
        }
        gpus |= {index: Gpu(index, holders=tuple(rows)) for index, rows in holders.items() if index not in gpus}
        if gpus:
            versions = _VERSIONS.search(table)
            drivers.append(
                Driver(versions[1] if versions else None, versions[2] if versions else None, tuple(gpus.values()))
            )
    return drivers


def _reading(row: dict[str, str], *names: str) -> float | None:
    found = next((match for name in names if (match := re.match(r"\d{1,9}(\.\d{1,9})?", row.get(name, "")))), None)
    return float(found[0]) if found else None


def parse_csv(lines: list[str]) -> Driver | None:
    columns: list[str] = []
    gpus: dict[int, Gpu] = {}
    position = 0
    for line in lines:
        if "," in line and "--query" not in line and any(name in line for name in _CSV_COLUMNS):
            columns, position = [cell.split("[")[0].strip() for cell in line.split(",")], 0
        elif columns and line.count(",") == len(columns) - 1:
            row = dict(zip(columns, (cell.strip() for cell in line.split(",")), strict=True))
            index, busy, traffic, used = (
                _reading(row, name) for name in ("index", "utilization.gpu", "utilization.memory", "memory.used")
            )
            sample = GpuSample(
                utilization=None if busy is None else int(busy),
                memory_utilization=None if traffic is None else int(traffic),
                power_w=_reading(row, "power.draw"),
                used_bytes=None if used is None else int(used * MIB),
            )
            number = position if index is None else int(index)
            if sample != GpuSample():
                gpu = gpus.get(number) or Gpu(
                    number, name=row.get("name"), power_limit_w=_reading(row, "power.limit", "enforced.power.limit")
                )
                gpus[number], position = replace(gpu, samples=(*gpu.samples[-59:], sample)), position + 1
    return Driver(gpus=tuple(gpus.values())) if gpus else None
