"""Works out a release's row of layouts.toml, by looking for what the job is known to have done. It needs no DWARF."""

import contextlib
import struct

import msgspec
from msgspec.structs import replace

from hangdoctor.model import LaunchedCall
from hangdoctor.observe.collectives.nccl import finding, searching
from hangdoctor.observe.collectives.nccl.last_calls import read_last_calls
from hangdoctor.observe.collectives.nccl.layout import PlanLayout, TransferLayout, release_numbers
from hangdoctor.observe.collectives.nccl.library import loaded_libraries
from hangdoctor.observe.memory.reader import Memory, Unreadable, maps_of
from tests.nccl_releases import running

_MOST_PLAN_BYTES = 512
_STATE_WORDS, _OPERATION_WORDS = 256, 8192
# A part's `channelId`, `peer` and `base`, before and since it grew to this size in 2.24.
_LARGE_PART, _SMALL_PARTS, _LARGE_PARTS = 432, (64, 80, 88), (72, 96, 120)


def _only(what, found):
    found = list(found)
    assert len(found) == 1, f"{what} should be in one place, and is in {len(found)}"
    return found[0]


def address_of_world(memory, maps):
    """Return the address and size of rank 0's one communicator."""
    (library,) = loaded_libraries(maps)
    list_at = finding.find_list(memory, maps, library)
    address = (finding.listed(memory, library.start + list_at) if list_at else finding.in_heap(memory, maps))[0]
    return address, searching.size_of(memory, maps, address)


def _launches(memory, address, layout):
    counts = struct.pack("<5Q", *running.launches_of(0).values())
    offsets = range(layout.rank, layout.size - len(counts), 8)
    return _only("seqNumber", (offset for offset in offsets if memory.read(address + offset, len(counts)) == counts))


def _plans(memory, maps, address, layout):
    def holds_last_call(plans):
        with contextlib.suppress(Unreadable):
            return read_last_calls(memory, address, plans)[-1:] == (LaunchedCall(*running.UNMATCHED[-1]),)

    offsets = range(layout.rank, layout.size, 8)
    queues = [at for at in offsets if searching.words_at(memory, maps, memory.word(address + at), 3)[2] == address]
    candidates = (PlanLayout(queue, tasks) for queue in queues for tasks in range(0, _MOST_PLAN_BYTES, 8))
    return _only("the queue of plans", filter(holds_last_call, candidates))


def _is_nccl_code(maps, word):
    mapping = maps.at(word) if word else None
    return mapping is not None and "x" in mapping.permissions and "libnccl" in mapping.path


def _operation(memory, maps, address):
    """Return where an operation has `progress`, `opCount` and `next`, or None if there is no operation there.

    It is 32 or 64 parts, a function of libnccl, and near its end a pointer that its connection has too.
    """
    words = searching.words_at(memory, maps, address, _OPERATION_WORDS)
    progress = next((at for at in range(32 * 32, len(words) - 64, 32) if _is_nccl_code(maps, words[at])), None)
    if progress is None:
        return None
    of_connection = set(searching.words_at(memory, maps, words[0], 8)[6:]) - {0}
    appends = [at for at in range(progress + 20, progress + 40) if words[at] in of_connection]
    slices = [at for at in (progress + 3, progress + 4) if all(1 <= half <= 8 for half in divmod(words[at], 1 << 32))]
    return (8 * progress, 8 * (slices[0] - 1), 8 * (appends[-1] - 2)) if appends and slices else None


def _transfers(memory, maps, address, layout, numbers):
    """The proxy's state has the open operations, the free ones, and the pool that they are in, one after another."""
    state = searching.words_at(memory, maps, memory.word(address + layout.proxy.state), _STATE_WORDS)
    pools = (at for at in range(len(state) - 2) if 0 < state[at + 2] < state[at] < state[at + 2] + (128 << 20))
    found = {8 * at: fields for at in pools if (fields := _operation(memory, maps, state[at]))}
    active = _only("the list of operations", found)
    progress = found[active][0]
    part_size = progress // (64 if progress >= 64 * _LARGE_PART else 32)
    in_part = _LARGE_PARTS if part_size >= _LARGE_PART else _SMALL_PARTS
    return TransferLayout(active, *found[active], part_size, *in_part, numbers >= (2, 23))


def learn(pid, release):
    """Return the layout, from rank 0 of the job. It is a guess until the comparison has passed with it."""
    maps, memory, numbers = maps_of(pid), Memory(pid), release_numbers(release)
    address, size = address_of_world(memory, maps)
    layout = searching.search_layout(memory, maps, address, size)
    assert layout and layout.proxy, f"the search found only {layout}"
    return replace(
        layout,
        launches=_launches(memory, address, layout) if numbers >= (2, 26) else None,
        unnamed_launches=None,
        transfers=_transfers(memory, maps, address, layout, numbers),
        # Earlier releases free a plan at once, and the search would find it among the free ones.
        plans=_plans(memory, maps, address, layout) if numbers >= (2, 27) else None,
        releases=(release,),
    )


def as_toml(layout):
    def value(field):
        if not isinstance(field, dict):
            return msgspec.json.encode(field).decode().replace(",", ", ")
        items = (f"{key} = {value(inner)}" for key, inner in field.items() if inner is not True)
        return f"{{ {', '.join(items)} }}"

    fields = {"releases": None} | msgspec.to_builtins(layout)
    return "[[layout]]\n" + "".join(f"{key} = {value(field)}\n" for key, field in fields.items() if field is not None)
