"""Lines of the kernel's: stack frames, and the NVIDIA driver's Xids."""

import re
from collections import Counter
from collections.abc import Sequence

from hangdoctor.model import Frame, Xid
from hangdoctor.phrases import shortened

_FRAME = re.compile(r"(?:\[<[0-9a-f]{1,16}>\] )?([\w.]{1,120})\+0x[0-9a-f]+/0x[0-9a-f]+(?: \[(\w+)[^\]]{0,80}\])?")
_BUS = r"[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}"
_XID = re.compile(rf"(S?)Xid \((?:PCI:)?({_BUS})[^)]{{0,40}}\): (\d{{1,6}})(?:, pid=(\d{{1,8}}))?")
_OFF_THE_BUS = re.compile(rf"NVRM:.{{0,40}}?({_BUS}).{{0,120}}fallen off the bus")
_PROCESS_NAME = re.compile(r"name=[^,]{0,40},")
# NVLink 5 writes Nonfatal, an NVSwitch Non-fatal, and a switch's second line Severity 0.
_NOT_FATAL = re.compile(r"\b[Nn]on-?[Ff]atal\b|, Severity 0 |recovery action changed .{0,60} to 0x0 ")
_FATAL = re.compile(r"\bFatal\b|, Severity 1 ")
_CONTINUATION = re.compile(r", (?:Severity \d|Data \{)")
_MOST_OF_A_KIND, _MOST_XIDS = 100, 2000


def kernel_frame(line: str) -> Frame | None:
    found = _FRAME.fullmatch(line.strip())
    return Frame(found[1], library=found[2]) if found else None


def parse_xid(line: str) -> Xid | None:
    if "Xid (" in line and (found := _XID.search(line)):
        text = shortened(line[found.start() :], 300)
        return Xid(text, int(found[3]), found[2], int(found[4]) if found[4] else None, switch=bool(found[1]))
    if "fallen off" in line and (found := _OFF_THE_BUS.search(line)):
        return Xid(found[0], bus_id=found[1])
    return None


def marked_fatal(xid: Xid) -> bool | None:
    """The line's own word on its severity, where it has one."""
    text = _PROCESS_NAME.sub("", xid.text)
    return False if _NOT_FATAL.search(text) else True if _FATAL.search(text) else None


def is_continuation(xid: Xid) -> bool:
    """An NVSwitch writes up to three lines for one error."""
    return xid.switch and bool(_CONTINUATION.search(xid.text))


def parse_xids(lines: Sequence[str]) -> list[Xid]:
    """Each kind is limited by itself, so that one GPU's flood does not crowd out another's fault."""
    counts: Counter[object] = Counter()
    found: list[Xid] = []
    for at, line in enumerate(lines):
        xid = parse_xid(line)
        if xid is None and "fallen off the bus and" in line:  # this message has its address two lines up
            xid = parse_xid(" ".join(each[each.find("NVRM:") :] for each in lines[max(0, at - 2) : at + 1]))
        if xid and len(found) < _MOST_XIDS:
            counts[kind := (xid.code, xid.bus_id, marked_fatal(xid))] += 1
            if counts[kind] <= _MOST_OF_A_KIND:
                found.append(xid)
    return found
