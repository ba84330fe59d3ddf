"""Xids and related lines in the kernel's log. NVML delivers only future events, so the past is here alone."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.formats.logs.kernel import parse_xids
from hangdoctor.model import Gap, Log, Xid
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Operation

NAME = "the kernel log"
_RECORD = re.compile(r"^\d+,\d+,(\d+),[^;\n]*;(.*)$", re.M)
_BEARS_ON_A_HANG = re.compile(r"Killed process \d+|nfs: server \S+ not responding|segfault .* in libnccl")
_MOST_LINES = 50


class Xids(NamedTuple):
    xids: tuple[Xid, ...]


def read_kernel_log(since_s_ago: float) -> Iterator[Xids | Log | Gap | Operation]:
    yield Operation(NAME)
    try:
        fd = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        yield Gap("denied", NAME, f"{error.strerror}, so Xids are unknown", remedy="sudo dmesg | grep Xid")
        return
    records: list[bytes] = []
    with contextlib.suppress(BlockingIOError), open(fd, "rb", buffering=0):
        while not records or records[-1]:
            with contextlib.suppress(BrokenPipeError):  # the ring has overwritten our place
                records.append(os.read(fd, 8192))
    since_us = (time.monotonic() - since_s_ago) * 1e6
    lines = [text for time_us, text in _RECORD.findall(procfs.decode(b"".join(records))) if int(time_us) >= since_us]
    yield Xids(tuple(parse_xids(lines)))
    if kept := [line for line in lines if _BEARS_ON_A_HANG.search(line)]:
        yield Log(NAME, tuple(kept[-_MOST_LINES:]))
