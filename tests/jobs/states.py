"""One thread for each place where a loop may keep its state. With the argument 0 no round changes anything."""

import array
import collections
import dataclasses
import io
import mmap
import queue
import sys
import threading
import time
import types
from pathlib import Path

AMOUNT = int(sys.argv[1])
done = False
total = 0


@dataclasses.dataclass
class Plain:
    value: object = 0


class Slotted:
    __slots__ = ("__value",)
    shared = 0

    def __init__(self):
        self.__value = 0

    def bump(self):
        self.__value += AMOUNT

    @classmethod
    def bump_class(cls):
        cls.shared += AMOUNT


def closure():
    count = 0

    def bump():
        nonlocal count
        count += AMOUNT

    return bump


def in_global(_):
    global total
    total += AMOUNT


def in_function(_):
    in_function.calls += AMOUNT


def in_default(_, seen=[]):  # noqa: B006
    seen += [0] * AMOUNT


def in_attribute(box):
    box.value += AMOUNT


def in_nested(box):
    box.value["a"][1].value += AMOUNT


def in_item(items):
    items[-1] = (items[-1] + AMOUNT) % 251


def in_text(box):
    box.value = box.value[AMOUNT:] + box.value[:AMOUNT]


def in_queue(items):
    for _ in range(AMOUNT):
        items.put(0)


in_function.calls = 0
Path("data").write_bytes(bytes(10**6))
KINDS = {
    "global": (in_global, None),
    "function attribute": (in_function, None),
    "default": (in_default, None),
    "attribute": (in_attribute, Plain()),
    "float": (in_attribute, Plain(0.5)),
    "huge integer": (in_attribute, Plain(10**40)),
    "namespace": (in_attribute, types.SimpleNamespace(value=0)),
    "nested": (in_nested, Plain({"a": (0, Plain())})),
    "slot": (lambda each: each.bump(), Slotted()),
    "class attribute": (lambda each: each.bump_class(), Slotted),
    "closure": (lambda bump: bump(), closure()),
    "text": (in_text, Plain("".join(map(chr, range(300, 9000))))),
    "list": (in_item, [0] * 500),
    "dict": (in_item, {-1: 0}),
    "counter": (in_item, collections.Counter()),
    "deque": (in_item, collections.deque([0] * 100)),
    "set": (lambda seen: seen.add(len(seen) * AMOUNT), {0}),
    "bytearray": (in_item, bytearray(10**5)),
    "array": (in_item, array.array("d", bytes(8000))),
    "memoryview": (in_item, memoryview(bytearray(100))),
    "mmap": (in_item, mmap.mmap(-1, 8192)),
    "queue": (in_queue, queue.Queue()),
    "iterator": (lambda items: AMOUNT and next(items), iter(range(10**9))),
    "BytesIO": (lambda stream: stream.write(bytes(AMOUNT)), io.BytesIO()),
    "file offset": (lambda file: file.read(AMOUNT), open("data", "rb", buffering=0)),
    "buffered file": (lambda file: AMOUNT and file.write("x"), open("out", "w")),
}


def loop(change, state):
    while not done:
        change(state)
        time.sleep(0.05)


if __name__ == "__main__":
    for name, arguments in KINDS.items():
        threading.Thread(target=loop, args=arguments, name=name, daemon=True).start()
    Path("kinds").write_text("\n".join(KINDS))
    Path("ready.0").touch()
    threading.Event().wait()
