"""The rank that a library keeps in a global object of its own, where no environment variable need give it."""

import contextlib

from hangdoctor.knowledge import libraries
from hangdoctor.knowledge.libraries import RankStateRow
from hangdoctor.model import RankState
from hangdoctor.observe.cpython import modules
from hangdoctor.observe.cpython.interpreter import Runtime
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.memory.reader import Maps, Unreadable


def _read(objects: Objects, loaded: int, row: RankStateRow) -> RankState | None:
    state = objects.attributes(modules.global_of(objects, loaded, row.module, row.object))
    rank, size = objects.number(state[row.rank]), objects.number(state[row.size])
    if not (isinstance(rank, int) and isinstance(size, int) and 0 <= rank < size):
        return None
    return RankState(row.module, rank, size, objects.text(state.get(row.address, 0)) or None)


def read_rank_state(objects: Objects, runtime: Runtime, maps: Maps) -> RankState | None:
    """Return the rank that a library keeps, or None until the library has been told its rank."""
    for row in libraries.rows(lambda library: library.rank_state):
        with contextlib.suppress(Unreadable, KeyError):
            if maps.containing(row.mapped_file) and (loaded := modules.sys_modules(objects, runtime)):
                return _read(objects, loaded, row)
    return None
