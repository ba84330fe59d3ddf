"""The kernels that a GPU's debugger lists or has stopped in: cuda-gdb (12.1 to 13.2) and ROCgdb."""

import re
from collections.abc import Iterable

from hangdoctor.phrases import shortened

_DIMENSIONS = r"[(\[]\d{1,10}, ?\d{1,10}, ?\d{1,10}[)\]]"
_FORMS = (
    # `info cuda kernels`. A kernel that is pending or sleeping is not the one that holds the GPU.
    rf"\bActive +(?:0x[0-9a-f]{{1,80}} +)?{_DIMENSIONS} +{_DIMENSIONS} +(\S.*)",
    # A backtrace's outermost frame is the kernel.
    rf"^(?:#\d{{1,5}} +)?(?:0x[0-9a-f]{{1,16}} in )?([\w(].*?)<<<{_DIMENSIONS},{_DIMENSIONS}",
    # `info dispatches`, with its columns for a cluster and for fences.
    rf"AMDGPU Dispatch [\d:]{{1,20}} \(PKID \d{{1,20}}\) +{_DIMENSIONS} +"
    rf"(?:(?:-|{_DIMENSIONS}) +){{1,2}}(?:[BAR][BARas|]{{0,8}} +)?(\S.*)",
)
KERNEL_SIGNS = ("Active ", "<<<(", "AMDGPU Dispatch")
_NAME = re.compile(r"(?:void )?([A-Za-z_][\w:.$]*)")


def kernel_in(line: str) -> str | None:
    """Return the name of the kernel on a line, without its template's arguments and its own."""
    for sign, form in zip(KERNEL_SIGNS, _FORMS, strict=True):
        if sign in line and (match := re.search(form, line)):
            name = _NAME.match(match[1].replace("(anonymous namespace)::", ""))
            return shortened(name[1], 120) if name else None
    return None


def parse_kernels(lines: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(kernel_in, lines))))
