"""Which of the standard library's objects and functions hide no state. All others are opaque, and never show a spin."""

import functools
import re
from collections.abc import Iterable

from hangdoctor.model import PartyKind

# For each class: the kind of party that an instance stands for, and the attribute with its id (CPython 3.8 to 3.15).
PARTIES: dict[str, tuple[PartyKind, str | None]] = {
    "threading.Thread": ("thread", "_ident"),
    "subprocess.Popen": ("process", "pid"),
    "multiprocessing.process.BaseProcess": ("process", "_popen.pid"),
    "multiprocessing.pool.ApplyResult": ("pool", None),
    "concurrent.futures._base.Future": ("future", None),
}
# Of these modules, only the functions below are stateless.
PARTLY_STATELESS_MODULES = frozenset({"asyncio", "os", "time", "select"})
# What these methods of a Path do shows neither in the job's memory nor in the bytes that it writes.
UNSEEN_EFFECTS = frozenset({"touch", "mkdir", "rmdir", "unlink", "rename", "replace", "symlink_to", "hardlink_to"})
# With these names, code reaches variables and attributes that it does not name.
LOOKUPS = frozenset(
    {"getattr", "setattr", "vars", "globals", "locals", "eval", "exec", "__dict__", "attrgetter", "methodcaller"}
)

# These functions keep nothing between calls, and change nothing but their arguments and the job's log.
_STATELESS = re.compile(
    r"_?(bisect|builtins|collections|contextlib|copy|functools|genericpath|glob|heapq|itertools|json|logging|math"
    r"|operator|pathlib|posixpath|queue|re|string|struct|sys|textwrap|traceback|typing)\..*"
    r"|(time|asyncio\.tasks)\.sleep|select\.select|posix\.(sched_yield|getpid|listdir|access|stat)"
)
# Types in C, all of whose state is in their structure or in objects that it points to.
_TRANSPARENT_BASES = re.compile(
    r"object|list|tuple|dict|(frozen)?set|bytearray|memoryview|int|float|range|slice|cell|method|enumerate|zip|map"
    r"|filter|reversed|property|(static|class)method|builtin_(function_or_)?method|(async_)?generator|coroutine"
    r"|\w*iterator|dict_(keys|values|items)|itertools\.\w+|_?collections\.\w+|functools\.partial|array\.array"
    r"|types\.SimpleNamespace|_queue\.SimpleQueue|_io\.(FileIO|Buffered\w+|TextIOWrapper|BytesIO)|mmap\.mmap"
    r"|_socket\.socket|numpy\.(ndarray|u?int\d+|float\d+|bool_?)"
)
_MIXINS = re.compile(r"abc\.ABC|typing\.\w+|threading\.Thread|multiprocessing\.(process|context)\.\w*Process")
_TRANSPARENT_CLASSES = re.compile(
    rf"{_MIXINS.pattern}|(argparse|collections|enum|pathlib|queue)\..*|socket\.socket|threading\.(Event|\w*Semaphore)"
)
# The bytes of these objects change as threads wait and log, which is no work.
_NO_STATE = re.compile(
    r"_thread\.(lock|RLock)|_multiprocessing\.SemLock|threading\.Condition|asyncio\.locks\.(Event|Lock|Condition)"
    r"|logging\..*|re\.Pattern|weakref(\.\w+)?|code|\w+_descriptor"
    r"|\w*(Exception|Error)|StopIteration|(codecs|encodings)\..*|_io\.IncrementalNewlineDecoder"
)


def is_stateless(module: str, name: str) -> bool:
    return bool(_STATELESS.fullmatch(f"{module}.{name}"))


def counts_its_items(iterator: str) -> bool:
    """Return whether an iterator of this type is different after each item."""
    walks_a_container = iterator.endswith("iterator") and "callable" not in iterator
    return walks_a_container or iterator in ("enumerate", "itertools.count")


@functools.cache
def has_no_state(base: str, inherited: tuple[str, ...]) -> bool:
    return any(map(_NO_STATE.fullmatch, (base, *inherited)))


@functools.cache
def is_transparent(base: str, inherited: tuple[str, ...]) -> bool:
    return bool(_TRANSPARENT_BASES.fullmatch(base)) and all(map(_TRANSPARENT_CLASSES.fullmatch, inherited))


def adds_no_state(base: str, inherited: Iterable[str]) -> bool:
    """Return whether a class of the job's own with these bases has only the attributes that the job gives it."""
    return base in ("object", "typing.Generic") and all(map(_MIXINS.fullmatch, inherited))
