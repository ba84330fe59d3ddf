"""The constants that differ between processors, in one file for each."""

import os

from hangdoctor.observe.arch import aarch64, x86_64
from hangdoctor.observe.arch.processor import Processor

PROCESSOR = {"x86_64": x86_64.PROCESSOR, "aarch64": aarch64.PROCESSOR}.get(os.uname().machine, Processor({}))
"""This machine's processor. It holds for a process only if its ELF headers agree: see native/foreign.py."""
