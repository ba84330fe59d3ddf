"""Which builds of CPython get a layout, by what they export and which libc they have loaded."""

import pytest

from hangdoctor.observe.arch import PROCESSOR
from hangdoctor.observe.cpython import interpreter
from hangdoctor.observe.memory.elf import Machine
from hangdoctor.observe.memory.reader import Maps
from tests.support.pythons import VERSIONS

GLIBC, MUSL = "/usr/lib/libc.so.6", "/lib/ld-musl-aarch64.so.1"


class Build:
    """Stands for both the module and the memory."""

    machine = Machine(PROCESSOR.elf_machine)

    def __init__(self, number, exports):
        self.number, self.exports = number, {"_PyRuntime", *exports}
        if number:
            self.exports.add("Py_Version")

    def symbol(self, memory, name):
        return (4096, 8) if name in self.exports else None

    def integer(self, address):
        return self.number


@pytest.fixture
def layout_of(monkeypatch):
    def find(number, exports, libc):
        build, files = Build(number, exports), enumerate(("/usr/bin/python", libc), 1)
        monkeypatch.setattr(interpreter, "Module", lambda *_: build)
        maps = Maps("".join(f"{page}000-{page}fff r--p 00000000 08:01 {page} {file}\n" for page, file in files))
        return interpreter.layout_for(interpreter.find_runtime(build, maps, "/usr/bin/python"), maps)

    return find


def test_the_live_tests_cover_every_layout():
    assert sorted(interpreter._layouts()) == sorted(VERSIONS)


@pytest.mark.parametrize(
    ("number", "exports", "libc", "version"),
    [
        (0, ["PyIter_Send", "PyFrame_GetCode"], GLIBC, "3.10"),
        (0x030B02F0, ["_Py_NegativeRefcount"], GLIBC, "3.11"),
        (0x030B02F0, [], MUSL, "3.11"),
        (0x030E07F0, ["_Py_DecRefShared"], GLIBC, "3.14t"),
        (0x030F00C2, ["_Py_ForgetReference"], GLIBC, "3.15"),
    ],
)
def test_a_known_build_gets_its_own_layout(layout_of, number, exports, libc, version):
    assert layout_of(number, exports, libc) is interpreter._layouts()[version]


@pytest.mark.parametrize(
    ("number", "exports", "libc", "named"),
    [
        (0, [], GLIBC, "3.7 or older"),
        (0x036300F0, [], GLIBC, "3.99"),
        (0x030F01F0, ["_Py_DecRefShared"], GLIBC, "3.15t"),
        (0x030F00A7, [], GLIBC, "3.15 alpha"),
        (0, ["PyConfig_Clear", "_Py_ForgetReference"], GLIBC, "3.8 with traced references"),
        (0x030C01F0, ["_Py_ForgetReference"], GLIBC, "3.12 with traced references"),
        (0x030E00F0, ["_Py_stackref_get_object"], GLIBC, "3.14 with traced stack references"),
        (0x030B01F0, [], MUSL, "before 3.11.2"),
        (0x030C01F0, [], "/lib/ld-musl-riscv64.so.1", "only glibc and musl"),
    ],
)
def test_any_other_is_named_and_gets_none(layout_of, number, exports, libc, named):
    with pytest.raises(interpreter.Unsupported, match=f"{named} .*supported"):
        layout_of(number, exports, libc)
