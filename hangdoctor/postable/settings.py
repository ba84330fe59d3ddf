"""The values of the stored environment variables, as far as they are settings that hangdoctor knows."""

import functools
import re
import zlib

from hangdoctor.formats.code_lines import is_round
from hangdoctor.formats.logs.log_shapes import CUT, MARK, mark
from hangdoctor.knowledge import ranks
from hangdoctor.knowledge.vocabulary import listed

_PLACE_IN_THE_JOB = re.compile(
    r"(?<![A-Z])(?:RANK|SIZE|PORT|PROCID|LOCALID|N?TASKS|N?NODES|TIMEOUT|N?THREADS)(?![A-Z])"
)
_WHOLE_NUMBER = re.compile(r"-?\d{1,10}")
_NAMES_DEVICES = re.compile(r"IFNAME|_HCA|DEVICES|_IFACE|_PROVIDER|_TLS$|_ARCH_LIST|_GFX_VERSION")
_DEVICES = re.compile(r"[\w.,:;^=/+ -]{1,400}", re.A)
_HOST = re.compile(r"[\w.:\[\]%-]{1,255}", re.A)
_PART = re.compile(r"[^\s,:;=^_-]+")


def _is_known(part: str) -> bool:
    return is_round(part) or any(part.lower() in listed(name) for name in ("words", "choices", "settings"))


def _is_setting(name: str, value: str) -> bool:
    """Return whether a value is a rank's number, the rendezvous, some devices, or known words and round numbers."""
    if name == ranks.standard().address:
        return bool(_HOST.fullmatch(value))
    is_a_number = name in ranks.launch_variables() or _PLACE_IN_THE_JOB.search(name)
    if is_a_number and _WHOLE_NUMBER.fullmatch(value):
        return True
    if _NAMES_DEVICES.search(name) and _DEVICES.fullmatch(value):
        return True
    return all(map(_is_known, _PART.findall(value)))


@functools.lru_cache(maxsize=4096)
def _kept_value(name: str, value: str) -> str:
    if MARK.fullmatch(value) or _is_setting(name, value):
        return value
    if name in ranks.launch_variables():
        # Bundles that were made on a job's several hosts must agree on its id. Three digits do not give the id away.
        return mark(zlib.crc32(value.encode(errors="replace")) % 1000)
    return CUT


def kept_settings(variables: dict[str, str], process: object) -> dict[str, str]:
    return {name: _kept_value(name, value) for name, value in variables.items()}
