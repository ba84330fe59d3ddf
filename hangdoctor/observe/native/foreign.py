"""Recognises a process that was built for another processor or word size, where this machine's offsets are wrong."""

import contextlib

from hangdoctor.observe.arch import PROCESSOR
from hangdoctor.observe.memory.elf import Machine, machine_of
from hangdoctor.observe.memory.reader import Maps, Memory, Unreadable

# Under an emulator such as qemu-user the executable is this machine's, and only these files show what really runs.
_RUNTIMES = ("/libc.so", "/libc-2.", "/ld-musl-", "/libpython", "/bin/python")
_NAMES = {3: "x86", 21: "POWER", 22: "IBM Z", 40: "Arm", 62: "x86", 183: "Arm", 243: "RISC-V"}


def is_native(machine: Machine) -> bool:
    return machine == Machine(PROCESSOR.elf_machine or machine.number)


def built_for(memory: Memory, maps: Maps, executable: str) -> str | None:
    """Return the name of a process's processor, or None if it is this machine's or no header can be read."""
    for mapping in maps.containing(*filter(None, (executable, *_RUNTIMES))):
        with contextlib.suppress(Unreadable):
            if mapping.offset == 0 and not is_native(machine := machine_of(memory, mapping)):
                name = _NAMES.get(machine.number, f"processor {machine.number}")
                return f"{machine.bits}-bit {'' if machine.is_little_endian else 'big-endian '}{name}"
    return None
