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
    match = _FRAME.fullmatch(line.strip())
    return Frame(match[1], library=match[2]) if match else None


def parse_xid(line: str) -> Xid | None:
    if "Xid (" in line and (match := _XID.search(line)):
        text = shortened(line[match.start() :], 300)
        return Xid(text, int(match[3]), match[2], int(match[4]) if match[4] else None, switch=bool(match[1]))
    if "fallen off" in line and (match := _OFF_THE_BUS.search(line)):
        return Xid(match[0], bus_id=match[1])
    return None


def marked_fatal(xid: Xid) -> bool | None:
    """Return whether an Xid's line calls it fatal, or None if the line does not say."""
    text = _PROCESS_NAME.sub("", xid.text)
    if _NOT_FATAL.search(text):
        return False
    return True if _FATAL.search(text) else None


def is_continuation(xid: Xid) -> bool:
    """Return whether this is a later line of an NVSwitch's error, which has up to three."""
    return xid.switch and bool(_CONTINUATION.search(xid.text))


def parse_xids(lines: Sequence[str]) -> list[Xid]:
    """Return the Xids. Each kind is limited by itself, so that one GPU's flood does not crowd out another's fault."""
    counts: Counter[object] = Counter()
    xids: list[Xid] = []
    for index, line in enumerate(lines):
        xid = parse_xid(line)
        if xid is None and "fallen off the bus and" in line:  # this message has its address two lines up
            xid = parse_xid(" ".join(part[part.find("NVRM:") :] for part in lines[max(0, index - 2) : index + 1]))
        if xid and len(xids) < _MOST_XIDS:
            kind = xid.code, xid.bus_id, marked_fatal(xid)
            counts[kind] += 1
            if counts[kind] <= _MOST_OF_A_KIND:
                xids.append(xid)
    return xids
