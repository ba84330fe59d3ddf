"""What differs between processors is taken only for a process that was built for this one."""

import pytest

from hangdoctor.observe.arch import aarch64, x86_64
from hangdoctor.observe.linux import syscalls
from hangdoctor.observe.memory import cxx
from hangdoctor.observe.memory.reader import Maps
from hangdoctor.observe.native import foreign
from tests.unit.observe.fake_arm import Bytes, header

X86, ARM = header(62), header(183)


@pytest.mark.parametrize(
    ("host", "files", "expected"),
    [
        (x86_64, {"/bin/job": X86, "/lib/libc.so.6": X86}, None),
        (aarch64, {"/bin/job": ARM, "/lib/libc.so.6": ARM, "/lib/libcrypt.so": X86}, None),
        (aarch64, {"/bin/job": b"unreadable"}, None),
        (x86_64, {"/bin/job": header(3, 4)}, "32-bit x86"),
        (x86_64, {"/bin/job": header(62, 4)}, "32-bit x86"),
        (aarch64, {"/bin/job": header(40, 4)}, "32-bit Arm"),
        (aarch64, {"/bin/job": header(183, order=">")}, "64-bit big-endian Arm"),
        (x86_64, {"/bin/job": X86, "/lib/libc.so.6": X86, "/arm/lib/libc.so.6": ARM}, "64-bit Arm"),
        (aarch64, {"/bin/job": ARM, "/usr/bin/python3.11": X86}, "64-bit x86"),
    ],
)
def test_a_process_of_another_processor_is_recognised(monkeypatch, host, files, expected):
    monkeypatch.setattr(foreign, "PROCESSOR", host.PROCESSOR)
    starts = {path: index << 16 for index, path in enumerate(files, 1)}
    maps = Maps("".join(f"{start:x}-{start + 4096:x} r--p 00000000 00:01 7 {path}\n" for path, start in starts.items()))
    memory = Bytes({starts[path]: data.ljust(4096, b"\0") for path, data in files.items()})
    assert foreign.built_for(memory, maps, "/bin/job") == expected


@pytest.mark.parametrize(
    ("arguments", "name"), [("0x0 0x0 0x0", "pause"), ("0x0 0x0 0xffff0000", "ppoll"), ("0xffff0000 0x1 0x0", "ppoll")]
)
def test_aarch64_pauses_with_ppoll(monkeypatch, arguments, name):
    monkeypatch.setattr(syscalls, "PROCESSOR", aarch64.PROCESSOR)
    assert syscalls.parse(f"73 {arguments} 0x0 0x0 0x0 0xffffe000 0xffff8000", "").name == name


def test_aarch64_has_its_heap_in_the_upper_half():
    assert cxx.is_pointer(0xAAAA_C000_0010) and cxx.is_pointer(0xFFFF_8000_0010) and not cxx.is_pointer(1 << 48)
