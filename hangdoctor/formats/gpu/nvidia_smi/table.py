"""nvidia-smi's table. Spaces and line ends may have been lost."""

import re
from typing import Literal

from hangdoctor.formats.gpu.nvidia_smi.fields import holder
from hangdoctor.model import Driver, Gpu, GpuHolder, GpuSample
from hangdoctor.phrases import MIB

# Driver 610 renames both versions.
_VERSIONS = re.compile(r"(?:Driver|KMD) Version: (\d[\d.]{1,12})(?: CUDA (?:UMD )?Version: (\d[\d.]{1,6}))?")
_GPU = re.compile(
    r"\| (?P<index>\d{1,3}) (?P<name>[^|]{1,60}?)(?: (?:On|Off|WDDM|TCC|MCDM))? ?\| ?"
    r"(?P<bus>[0-9A-Fa-f]{4,8}:[0-9A-Fa-f:.]{7})[^|]{0,12}\|(?P<ecc>[^|]{0,24})\|"
    r" ?\|(?P<cooling>[^|]{0,60})\|(?P<memory>[^|]{0,50})\|(?P<use>[^|]{0,40})\|"
    r"(?: ?\| ?\| ?\| ?(?P<mig>Enabled|Disabled))?"
)
_HOLDER = re.compile(
    r"\| (\d{1,3}) (?:(?:N/A|\d{1,3}) (?:N/A|\d{1,3}) )?(\d{1,8}) ([CGM](?:\+[CG]){0,2}) ([^|]{0,120}?) ?(?:"
    r"(\d{1,7})MiB|N/A) ?\|"
)
# A GB10 has no power limit, and "Not Supported" for its memory.
_WATTS = re.compile(r"(?:(\d{1,4})W|N/A|ERR!) ?/ ?(?:(\d{1,4})W|N/A|ERR!)")
_MEBIBYTES = re.compile(r"(\d{1,7})MiB ?/ ?(\d{1,7})MiB")
_PERCENT = re.compile(r"(\d{1,3}) ?%")
_SIGNS = ("MiB", "NVIDIA-SMI", "Bus-Id", "Not Supported")
_NAMELESS = ("-", "[Not Found]", "Unknown Error", "")


def _gpu(row: re.Match[str], holders: tuple[GpuHolder, ...] | None) -> Gpu:
    ecc, use = row["ecc"].strip(), row["use"]
    watts, memory, busy = _WATTS.search(row["cooling"]), _MEBIBYTES.search(row["memory"]), _PERCENT.search(use)
    power, limit = watts.groups() if watts else (None, None)
    sample = GpuSample(
        utilization=int(busy[1]) if busy else None,
        power_w=float(power) if power else None,
        used_bytes=int(memory[1]) * MIB if memory else None,
    )
    return Gpu(
        int(row["index"]),
        name=row["name"],
        bus_id=row["bus"],
        total_bytes=int(memory[2]) * MIB if memory else None,
        power_limit_w=float(limit) if limit else None,
        compute_mode=_compute_mode(use),
        mig=row["mig"] == "Enabled" if row["mig"] else None,
        uncorrected_ecc=int(ecc) if ecc.isdecimal() else None,
        fault="ERR!" if "ERR!" in use + ecc or row["cooling"].count("ERR!") > 1 else None,
        samples=(sample,),
        holders=holders,
    )


def _compute_mode(cell: str) -> Literal["default", "exclusive", "prohibited"]:
    if "E. " in cell:
        return "exclusive"
    return "prohibited" if "Prohibited" in cell else "default"


def _driver(table: str) -> Driver:
    holders: dict[int, list[GpuHolder]] = {}
    for index, pid, kind, name, used in _HOLDER.findall(table):
        process = holder(int(pid), kind, name, int(used) * MIB if used else None, name in _NAMELESS)
        holders.setdefault(int(index), []).append(process)
    lists_holders = bool(holders) or "No running" in table
    gpus = {}
    for row in _GPU.finditer(table):
        index = int(row["index"])
        gpus[index] = _gpu(row, tuple(holders.get(index, ())) if lists_holders else None)
    gpus |= {index: Gpu(index, holders=tuple(rows)) for index, rows in holders.items() if index not in gpus}
    versions = _VERSIONS.search(table)
    return Driver(versions[1] if versions else None, versions[2] if versions else None, tuple(gpus.values()))


def parse_tables(text: str) -> list[Driver]:
    if not any(sign in text for sign in _SIGNS):
        return []
    drivers = map(_driver, " ".join(text.split()).split("NVIDIA-SMI"))
    return [driver for driver in drivers if driver.gpus]
