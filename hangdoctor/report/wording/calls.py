"""What recorded calls, their tensors and their groups are called."""

import re

from hangdoctor.analysis.job import RecordedGroup
from hangdoctor.formats.collectives.nccl_log import UNNAMED
from hangdoctor.model import Collective
from hangdoctor.phrases import counted, joined

# torch's C++ names for what its users know as torch.float32 and so on. The rest differ only in letter case.
_DTYPES = {
    "Byte": "uint8", "Char": "int8", "Short": "int16", "Int": "int32", "Long": "int64",
    "Half": "float16", "Float": "float32", "Double": "float64",
    "ComplexHalf": "complex32", "ComplexFloat": "complex64", "ComplexDouble": "complex128",
}  # fmt: skip


def operation(call: Collective) -> str:
    return "barrier" if call.operation == "all_reduce_barrier" else call.operation


def tensors(call: Collective) -> str:
    """Return a call's tensors, such as float32[1024], or a count of elements where no more is known."""
    if operation(call) == "barrier":
        return ""
    shapes, dtypes = re.findall(r"\[[^\[\]]*\]", call.sizes), call.dtypes.split(", ")
    if not shapes:
        return counted(call.elements[0], "element") if call.elements and call.elements[0] else ""
    names = [_DTYPES.get(dtype, dtype.lower()) for dtype in dtypes] + [""] * len(shapes)
    return ", ".join(name + shape for name, shape in zip(names, shapes, strict=False))


def call_name(call: Collective) -> str:
    return joined(" of ", operation(call) or "a collective", tensors(call))


def group_name(group: RecordedGroup) -> str:
    """Return a group's description, or else its name. The default description is "undefined" (torch 2.13)."""
    if group.description in ("", "undefined"):
        return UNNAMED if group.name.startswith(UNNAMED) else group.name
    return group.description


def collective_name(group: str, sequence: int | None, read_from: str) -> str:
    what = "a transfer" if sequence is None else f"collective {sequence}"
    if group == UNNAMED:
        return what
    return f"{what} of {'communicator' if read_from in ('ras', 'communicators') else 'group'} {group}"
