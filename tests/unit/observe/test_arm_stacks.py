"""Unwinding on aarch64, where /proc gives neither x29 nor x30. A frame may be missing, but none may be invented."""

import mmap
import struct

import pytest

from hangdoctor.observe.arch import aarch64, x86_64
from hangdoctor.observe.arch.aarch64 import Branch
from hangdoctor.observe.native import perf
from hangdoctor.observe.native.unwind import Registers
from tests.unit.observe.fake_arm import SIGNATURE, STACK, Process, frame

LEAF = (b"",)
OUTERMOST = b"\x07\x1e"
WHOLE = ["leaf", "inner", "outer", "start"]


def process(inner, calls_inner="bl inner", pair_at=0, signature=0, **more):
    """start calls outer, which calls inner, whose frame takes the lowest 64 bytes of the stack."""
    made = Process(
        leaf=LEAF,
        inner=inner,
        outer=(frame(32, signs=bool(signature)), calls_inner, "bl old"),
        start=(OUTERMOST, "bl outer"),
        old=(frame(48), "bl older"),
        older=(frame(16), "bl start"),
        **more,
    )
    made.push(pair_at, 64, made.after("outer") | signature)
    made.push(64, 96, made.after("start") | signature)
    return made


def leave_old_frames(made):
    """Leave the pairs that remain on the stack after outer has called old, and old has called older."""
    made.push(0, 16, made.after("old"))
    made.push(16, 64, made.after("outer", 1))


@pytest.mark.parametrize("linked_for", [0, 0x400000])
@pytest.mark.parametrize("signature", [0, SIGNATURE])
def test_frames_that_have_stored_their_return_addresses(linked_for, signature):
    made = process((frame(64, signs=bool(signature)), "bl leaf"), signature=signature, linked_for=linked_for)
    assert made.unwind("inner") == WHOLE[1:]


@pytest.mark.parametrize("call", ["bl leaf", "bl stub", "bl wrapper", "blr"])
@pytest.mark.parametrize("signature", [0, SIGNATURE])
def test_the_caller_of_a_leaf_is_found(call, signature):
    made = process((frame(64), call), signature=signature, stub=(b"", "stub leaf"), wrapper=(b"", "b stub"))
    assert made.unwind("leaf") == WHOLE


def test_a_caller_that_was_reached_by_a_jump():
    assert process((frame(64), "bl leaf"), "bl wrapper", wrapper=(b"", "b inner")).unwind("leaf") == WHOLE


def test_a_caller_that_was_called_through_a_pointer_has_no_name():
    assert process((frame(64), "bl leaf"), "blr").unwind("leaf") == ["leaf", "??", "outer", "start"]


@pytest.mark.parametrize(("calls_inner", "expected"), [("bl inner", WHOLE), ("blr", ["leaf"])])
def test_what_earlier_calls_left_among_the_locals_is_no_frame(calls_inner, expected):
    """clang puts the pair above the locals."""
    made = process((frame(64, pair_at=48), "bl leaf"), calls_inner, pair_at=48)
    leave_old_frames(made)
    assert made.unwind("leaf") == expected


@pytest.mark.parametrize(
    "inner", [(frame(64), "bl old"), (frame(48), "bl leaf")], ids=["never calls the leaf", "has another size"]
)
def test_a_function_that_does_not_fit_is_no_caller(inner):
    made = process(inner, pair_at=0 if "bl old" in inner else 16)
    assert made.unwind("leaf") == ["leaf"]


@pytest.mark.parametrize("innermost", ["leaf", "inner"])
def test_a_frame_that_has_grown(innermost):
    made = process((frame(32, grows=True), "bl leaf"), pair_at=32)
    made.push(0, 16, made.after("old"))
    made.push(16, 32, made.after("old"))
    assert made.unwind(innermost) == WHOLE[WHOLE.index(innermost) :]


def test_a_frame_that_has_grown_hides_no_frame_below_it():
    made = process((frame(32, grows=True), "blr"), pair_at=32)
    made.push(0, 32, made.after("inner"))
    assert made.unwind("leaf") == ["leaf", "??", *WHOLE[1:]]


def test_a_frame_whose_base_takes_an_expression():
    """As with SVE vectors."""
    made = process((frame(64) + b"\x0f\x02\x8f\x00", "bl leaf"))
    assert made.unwind("inner") == WHOLE[1:]


def test_a_frame_that_lies_within_its_callers():
    """libffi's: the base is x29, and the pair lies above it."""
    made = Process(
        inner=(b"\x0d\x1d\x9d\x00\x11\x1e\x7f", "blr"),
        outer=(frame(32, grows=True), "bl inner"),
        start=(OUTERMOST, "bl outer"),
    )
    made.push(0, 64, made.after("outer"))
    made.push(64, 96, made.after("start"))
    assert made.unwind("inner", bp=STACK) == WHOLE[1:]


def test_it_stops_at_a_word_that_follows_no_call():
    made = process((frame(64), "bl leaf"))
    made.push(0, 64, made.starts["outer"] + 4)
    assert made.unwind("inner") == ["inner"]


def test_a_sample_has_the_link_register():
    made = process((frame(64), "blr"), "blr")
    assert made.unwind("leaf", lr=made.after("inner") | SIGNATURE, bp=STACK, stack=bytes(made.stack)) == WHOLE


def test_a_spin_gives_only_the_frame_pointer():
    made = process((frame(64), "bl leaf"))
    assert made.unwind("outer", sp=16, bp=STACK + 64, is_sp_exact=False) == ["outer", "start"]


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        (0x94000010, [Branch(0x1000, True, 0x1040)]),
        (0x97FFFFFF, [Branch(0x1000, True, 0xFFC)]),
        (0x17FFFFFE, [Branch(0x1000, False, 0xFF8)]),
        (0xD63F0060, [Branch(0x1000, True, None)]),
        (0xD73F0822, [Branch(0x1000, True, None)]),
        (0xD65F03C0, []),
        (0xD61F0220, []),
        (0xD4000001, []),
    ],
    ids=["bl", "bl back", "b", "blr", "blraa", "ret", "br", "svc"],
)
def test_branches(word, expected):
    assert list(aarch64.branches(struct.pack("<I", word), 0x1000)) == expected


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ((0xF00000F0, 0xF9400611, 0x91002210, 0xD61F0220), 0xABC0),
        ((0xD503245F, 0xF00000F0, 0xF9400611, 0x91002210), 0xABC0),
        ((0xF0FFFFF0, 0x91004210, 0xD61F0200, 0), 0x10),
        ((0xF00000E0, 0xF9400400, 0xD65F03C0, 0), None),
    ],
    ids=["linkage table", "with a landing pad", "veneer", "a function that loads a global"],
)
def test_stubs(words, expected):
    assert aarch64.stub_target(struct.pack("<4I", *words), 0x1100, {0x20008: 0xABC0}.get) == expected


@pytest.mark.parametrize(
    ("processor", "values", "expected"),
    [(aarch64, (1, 2, 3, 4), Registers(3, 4, 1, b"top", lr=2)), (x86_64, (1, 3, 4), Registers(3, 4, 1, b"top"))],
)
@pytest.mark.parametrize("page", [4 << 10, 64 << 10])
def test_perfs_sample(monkeypatch, tmp_path, processor, values, expected, page):
    """A file stands for the event. The kernel takes only a page and then a power of two of them."""
    record = struct.pack(f"<I4x{len(values) + 2}Q16384sQ", 9, 2, *values, 16384, b"top", 3)
    (ring := tmp_path / "ring").write_bytes((bytes(page) + record).ljust(2 * page + (32 << 10), b"\0"))
    sizes, real = [], mmap.mmap
    monkeypatch.setattr(mmap, "PAGESIZE", page)
    monkeypatch.setattr(mmap, "mmap", lambda fd, size: sizes.append(size) or real(fd, size))
    monkeypatch.setattr(perf.LIBC, "syscall", lambda *_: perf.os.open(ring, perf.os.O_RDWR))
    assert perf.sample_registers(1, processor.PROCESSOR.unwinding) == expected
    pages, rest = divmod(sizes[0] - page, page)
    assert (pages.bit_count(), rest) == (1, 0)
