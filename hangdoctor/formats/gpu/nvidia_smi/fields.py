"""Makes records of nvidia-smi's values, under the names that `--help-query-gpu` gives them."""

import re
from collections.abc import Mapping
from typing import Literal

from hangdoctor.model import Gpu, GpuHolder, GpuSample
from hangdoctor.phrases import MIB

Fields = Mapping[str, str]

_NUMBER = re.compile(r"(\d{1,9}(?:[.,]\d{1,9})?(?:E[+-]?\d{1,2})?) ?(?:%|W|MiB|C)?", re.I)
# nvidia-smi prints memory in whole MiB, so three digits after a mark are a spreadsheet's thousands.
_THOUSANDS = re.compile(r"\d{1,3}(?:[.,' \u202f]\d{3}){1,2}(?: ?MiB)?", re.I)
_VERSION = re.compile(r"\d[\d.]{1,12}")
_UNREACHABLE = re.compile(r"GPU is lost|GPU requires reset", re.I)
_MODES: dict[str, Literal["default", "exclusive", "prohibited"]] = {
    "default": "default",
    "exclusive_process": "exclusive",
    "exclusive_thread": "exclusive",
    "prohibited": "prohibited",
}
# As NVML numbers them.
_RECOVERY_ACTIONS = {"none": 0, "reset": 1, "reboot": 2, "drain p2p": 3, "drain and reset": 4}
_SWITCHES = {"enabled": True, "yes": True, "1": True, "disabled": False, "no": False, "0": False}


def number(fields: Fields, *names: str) -> float | None:
    """Return the number in the first of the named fields that has a number."""
    for name in names:
        if match := _NUMBER.fullmatch(fields.get(name, "")):
            return float(match[1].replace(",", "."))
    return None


def whole(fields: Fields, name: str, unit: int = 1) -> int | None:
    if unit == MIB and _THOUSANDS.fullmatch(text := fields.get(name, "")):
        return int(re.sub(r"\D", "", text)) * unit
    return None if (amount := number(fields, name)) is None else int(amount * unit)


def version(text: str) -> str | None:
    return match[0] if (match := _VERSION.match(text)) else None


def text_of(fields: Fields, name: str) -> str | None:
    """Return a field's text, or None if it is missing. Then it reads N/A, or a reason in brackets."""
    text = fields.get(name, "")
    return None if text.upper() in ("", "N/A") or text.startswith("[") else text[:200]


def holder(pid: int, kind: str, name: str | None, used_bytes: int | None, gone: bool) -> GpuHolder:
    """Return a GPU's holder. `kind` is C for compute, G for graphics and M for MPS, joined by plus signs."""
    return GpuHolder(pid, pid, gone, "graphics" if kind == "G" else "compute", name, used_bytes, draws="+G" in kind)


def holder_of(fields: Fields) -> GpuHolder | None:
    if (pid := whole(fields, "pid")) is None:
        return None
    # An empty name says nothing here: it is how a container sees a process of the host.
    is_gone = fields.get("process_name", "").lower() in ("-", "[not found]")
    used = whole(fields, "used_gpu_memory", MIB)
    return holder(pid, fields.get("type", "C"), text_of(fields, "process_name"), used, is_gone)


def gpu_of(index: int, fields: Fields) -> Gpu:
    sample = GpuSample(
        utilization=whole(fields, "utilization.gpu"),
        memory_utilization=whole(fields, "utilization.memory"),
        power_w=number(fields, "power.draw", "power.draw.average", "power.draw.instant"),
        used_bytes=whole(fields, "memory.used", MIB),
        temperature_c=whole(fields, "temperature.gpu"),
    )
    fault = next(filter(None, map(_UNREACHABLE.search, fields.values())), None)
    return Gpu(
        index,
        uuid=text_of(fields, "uuid"),
        name=text_of(fields, "name"),
        bus_id=text_of(fields, "pci.bus_id"),
        minor=whole(fields, "minor_number"),
        total_bytes=whole(fields, "memory.total", MIB),
        power_limit_w=number(fields, "enforced.power.limit", "power.limit"),
        compute_mode=_MODES.get(fields.get("compute_mode", "").lower()),
        mig=_SWITCHES.get(fields.get("mig.mode.current", "").lower()),
        uncorrected_ecc=whole(fields, "ecc.errors.uncorrected.volatile.total"),
        remap_pending=_SWITCHES.get(fields.get("remapped_rows.pending", "").lower()),
        remap_failed=_SWITCHES.get(fields.get("remapped_rows.failure", "").lower()),
        recovery_action=_RECOVERY_ACTIONS.get(fields.get("gpu_recovery_action", "").lower()),
        fault=fault[0] if fault else None,
        samples=() if sample == GpuSample() else (sample,),
    )
