"""nvidia-smi's table. Spaces and line ends may have been lost."""

import re

from hangdoctor.formats.gpu.nvidia_smi.fields import holder
from hangdoctor.model import Driver, Gpu, GpuHolder, GpuSample
from hangdoctor.phrases import MIB

# Driver 610 renames both.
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
        power_limit_w=float(watts[2]) if watts and watts[2] else None,
        compute_mode="exclusive" if "E. " in use else "prohibited" if "Prohibited" in use else "default",
        mig=found["mig"] == "Enabled" if found["mig"] else None,
        uncorrected_ecc=int(ecc) if ecc.isdecimal() else None,
        fault="ERR!" if "ERR!" in use + ecc or found["cooling"].count("ERR!") > 1 else None,
        samples=(sample,),
        holders=holders,
    )


def parse_tables(text: str) -> list[Driver]:
    drivers = []
    for table in " ".join(text.split()).split("NVIDIA-SMI") if any(each in text for each in _SIGNS) else ():
        holders: dict[int, list[GpuHolder]] = {}
        for index, pid, kind, name, used in _HOLDER.findall(table):
            row = holder(int(pid), kind, name, int(used) * MIB if used else None, name in _NAMELESS)
            holders.setdefault(int(index), []).append(row)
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
