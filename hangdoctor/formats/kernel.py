"""Lines of the kernel's: stack frames, and the NVIDIA driver's Xids."""

import re

from hangdoctor.model import Frame, Xid

_FRAME = re.compile(r"(?:\[<[0-9a-f]{1,16}>\] )?([\w.]{1,120})\+0x[0-9a-f]+/0x[0-9a-f]+(?: \[(\w+)[^\]]{0,80}\])?")
_BUS = r"[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}"
_XID = re.compile(rf"(S?)Xid \((?:PCI:)?({_BUS})[^)]{{0,40}}\): (\d{{1,6}})(?:, pid=(\d{{1,8}}))?")
_OFF_THE_BUS = re.compile(rf"NVRM:.{{0,40}}?({_BUS}).{{0,120}}fallen off the bus")


def kernel_frame(line: str) -> Frame | None:
    found = _FRAME.fullmatch(line.strip())
    return Frame(found[1], library=found[2]) if found else None


def parse_xid(line: str) -> Xid | None:
    if "Xid (" in line and (found := _XID.search(line)):
        text = line[found.start() : found.start() + 300]
        return Xid(text, int(found[3]), found[2], int(found[4]) if found[4] else None, switch=bool(found[1]))
    if "fallen off" in line and (found := _OFF_THE_BUS.search(line)):
        return Xid(found[0], bus_id=found[1])
    return None
