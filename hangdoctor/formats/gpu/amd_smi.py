"""The tables of rocm-smi (ROCm 3 to 7), `amd-smi` (26) and `amd-smi monitor` (24 to 26). Spaces may have been lost."""

import re
from collections.abc import Iterator

from hangdoctor.model import Driver, Gpu, GpuSample
from hangdoctor.phrases import GIB, MIB

_AMOUNT = r"\d{1,7}(?:\.\d{1,6})?"
# Columns come and go between releases, but the power comes before the clocks, and the last three stay.
_CONCISE = re.compile(
    rf"(?<!\S)(?P<index>\d{{1,3}}) (?:(?:\d{{1,3}} )?(?:\[?0x\w{{1,8}}[^%°]{{0,24}}?) )?(?:{_AMOUNT}°?[cC]|N/A) "
    rf"(?:(?P<watts>{_AMOUNT})W|N/A) [^%]{{0,80}}(?:% \S{{1,20}} )?(?:(?P<limit>{_AMOUNT})W|N/A|Unsupported) "
    r"(?:(?P<percent>\d{1,3})%|N/A) (?P<busy>\d{1,3})%"
)
_BOXED = re.compile(
    r"\| (?P<bus>[0-9a-f]{4}:[0-9a-f:.]{7}) (?P<name>[^|]{0,60}?) ?\| (?:(?P<traffic>\d{1,3}) %|N/A) [^|]{0,40}?"
    rf"(?:(?:(?P<watts>{_AMOUNT})|N/A)/(?P<limit>{_AMOUNT}) W|N/A) \| \| (?P<index>\d{{1,3}}) [^|]{{0,60}}\| "
    rf"(?:(?P<busy>\d{{1,3}}) %|N/A) [^|]{{0,20}}?(?P<used>{_AMOUNT})/ ?(?P<total>{_AMOUNT}) (?P<unit>[MG])B \|"
)
_MONITOR_CELL = re.compile(rf"N/A|({_AMOUNT})(?:/ ?({_AMOUNT}))? ?(°C|MHz|W|%|[MG]B|Mb/s)?")
_UNITS = {"M": MIB, "G": GIB}


def _gpu(cells: dict[str, str | None]) -> Gpu:
    def amount(name: str) -> float | None:
        return float(text) if (text := cells.get(name)) else None

    def whole(name: str, unit: int = 1) -> int | None:
        return None if (number := amount(name)) is None else int(number * unit)

    unit = _UNITS[cells.get("unit") or "M"]
    sample = GpuSample(
        utilization=whole("busy"),
        memory_utilization=whole("traffic"),
        power_w=amount("watts"),
        used_bytes=whole("used", unit),
        used_percent=whole("percent"),
    )
    return Gpu(
        whole("index") or 0,
        name=cells.get("name"),
        bus_id=cells.get("bus"),
        total_bytes=whole("total", unit),
        power_limit_w=amount("limit") or None,
        samples=(sample,),
    )


def _monitored(text: str) -> Iterator[Gpu]:
    """Yield the rows of `amd-smi monitor`. Its options choose the columns, so a column is told by its heading."""
    headings: list[str] = []
    for line in text.split("\n"):
        if "GFX%" in line and (words := line.split())[0] == "GPU":
            headings = words
        elif headings and len(line) < 400 and len(cells := _MONITOR_CELL.findall(line)) == len(headings):
            row = dict(zip(headings, cells, strict=True))
            first = {name: cell[0] for name, cell in row.items()}
            used, total, unit = row.get("VRAM_USAGE") or row.get("VRAM_USED") or ("", "", "")
            memory = {"used": used, "total": total or first.get("VRAM_TOTAL"), "unit": "G" if unit == "GB" else "M"}
            power = {"watts": first.get("POWER"), "limit": first.get("PWR_CAP")}
            yield _gpu({"index": first["GPU"], "busy": first["GFX%"], **power, **memory})
        else:
            headings = []


def parse_amd_tables(text: str) -> list[Driver]:
    """Return a table for each time that a tool was run."""
    gpus = list(_monitored(text)) if "GFX%" in text else []
    for heading, form in (("VRAM%", _CONCISE), ("GFX-Uti", _BOXED)):
        for table in text.split(heading)[1:]:
            gpus += [_gpu(row.groupdict()) for row in form.finditer(" ".join(table[:20000].split()))]
    tables: list[list[Gpu]] = []
    for gpu in gpus:
        if not tables or any(earlier.index == gpu.index for earlier in tables[-1]):
            tables.append([])
        tables[-1].append(gpu)
    return [Driver(gpus=tuple(rows), vendor="amd") for rows in tables]
