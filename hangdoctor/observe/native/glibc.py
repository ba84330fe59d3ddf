"""glibc's private thread structure, where its layout is known."""

import os
import re

from hangdoctor.observe.arch import PROCESSOR
from hangdoctor.observe.memory.reader import Maps, Memory, Unreadable


def is_known(maps: Maps) -> bool:
    """Return whether the process uses glibc, on a processor for which its structures are known."""
    libraries = (os.path.basename(mapping.path) for mapping in maps.containing("/libc"))
    return PROCESSOR.glibc_tid_offset is not None and any(re.match(r"libc(\.so\.6|-2\.)", name) for name in libraries)


def tid_of(memory: Memory, ident: int) -> int:
    """Return a pthread_t's thread id in its own PID namespace, or 0 or -1 if it has ended or cannot be read."""
    if PROCESSOR.glibc_tid_offset is None:
        return 0
    try:
        return memory.integer(ident + PROCESSOR.glibc_tid_offset)
    except Unreadable:
        return 0
