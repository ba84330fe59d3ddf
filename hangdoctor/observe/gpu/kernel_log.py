"""Xids and related lines in the kernel's log. NVML delivers only future events, so the past is here alone."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.formats.logs.kernel import parse_xids
from hangdoctor.knowledge.line_search import LineSearch
from hangdoctor.knowledge.rules import load_rules
from hangdoctor.model import Gap, Log, Xid
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Operation

NAME = "the kernel log"
_RECORD = re.compile(r"^\d+,\d+,(\d+),[^;\n]*;(.*)$", re.M)
# These lines make no finding, but a maintainer asks for them.
_OF_DEATHS = r"Killed process \d+|segfault .* in libnccl"
_MOST_LINES_ALIKE = 20


class Xids(NamedTuple):
    xids: tuple[Xid, ...]


def telling_lines(lines: list[str]) -> list[str]:
    """Return the lines that a row knows, in order. Each row keeps only its last few, so that a flood hides no other."""
    search = LineSearch(lines)
    patterns = [_OF_DEATHS, *(row.pattern for row in load_rules().log if not row.last)] if lines else []
    kept = {line for text in patterns for line in search.matching(text)[-_MOST_LINES_ALIKE:]}
    return [line for line in search.lines if line in kept]


def read_kernel_log(since_s_ago: float) -> Iterator[Xids | Log | Gap | Operation]:
    yield Operation(NAME)
    try:
        fd = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        yield Gap("denied", NAME, f"{error.strerror}, so Xid errors are unknown", remedy="see `sudo dmesg | grep Xid`")
        return
    records: list[bytes] = []
    with contextlib.suppress(BlockingIOError), open(fd, "rb", buffering=0):
        while not records or records[-1]:
            with contextlib.suppress(BrokenPipeError):  # the ring has overwritten our place
                records.append(os.read(fd, 8192))
    since_us = (time.monotonic() - since_s_ago) * 1e6
    lines = [text for time_us, text in _RECORD.findall(procfs.decode(b"".join(records))) if int(time_us) >= since_us]
    yield Xids(tuple(parse_xids(lines)))
    if kept := telling_lines(lines):
        yield Log(NAME, tuple(kept))
