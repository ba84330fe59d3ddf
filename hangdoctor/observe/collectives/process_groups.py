"""A rank's process groups, from the tables of torch.distributed."""

from collections.abc import Sequence
from typing import NamedTuple

from hangdoctor.formats.collectives.flight_entries import group_name
from hangdoctor.model import Runs, as_runs
from hangdoctor.observe.collectives.backends import GroupReader, NativeGroup
from hangdoctor.observe.cpython import modules
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.memory.reader import Unreadable

_MODULE = "torch.distributed.distributed_c10d"
_MOST_GROUPS = 4096
_MEMBERS_SAMPLED = 128


class Tables(NamedTuple):
    """The module's globals that matter. torch clears these dicts, and never replaces them."""

    names: int
    ranks: int
    world: int


class Group(NamedTuple):
    name: str
    members: Runs | None
    native: NativeGroup
    is_default: bool


def find_tables(objects: Objects, sys_modules: int) -> Tables | None:
    """Return the tables, or None until the module has been imported."""
    try:
        (module,) = modules.look_up(objects, sys_modules, _MODULE)
        variables = modules.globals_of(objects, module)
        return Tables(*modules.look_up(objects, variables, "_pg_names", "_pg_group_ranks", "_world"))
    except KeyError:
        return None


class Groups:
    """Reads the groups of one process, and remembers their members, which never change."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._native = GroupReader()
        self._members: dict[tuple[int, int, str], Runs] = {}

    def read(self, objects: Objects) -> list[Group]:
        rows = zip(*modules.columns(objects, self._tables.names), strict=True)
        named = [(group, text) for group, text in rows if group]
        if len(named) > _MOST_GROUPS:
            raise Unreadable(self._tables.names)
        ranks = dict(zip(*modules.columns(objects, self._tables.ranks), strict=True))
        default = objects.follow(self._tables.world, "_default_pg")
        groups = []
        for group, text in named:
            if not (name := objects.text(text)):
                raise Unreadable(text)
            # A pybind11 object begins with the pointer to its C++ object.
            native = self._native.read(objects.memory, objects.memory.word(group + objects.header), name)
            # The members are entered last, when the group has been set up.
            key = group, ranks.get(group, 0), name
            if group in ranks and key not in self._members and (runs := _members(objects, ranks[group], native.size)):
                self._members[key] = runs
            groups.append(Group(group_name(name), self._members.get(key), native, group == default))
        return groups


def _members(objects: Objects, table: int, size: int) -> Runs | None:
    """Return a group's global ranks: the keys of its table, whose values are the ranks in the group, in order."""
    try:
        keys, values = modules.columns(objects, table)
        if len(keys) != size or modules.integers(objects, values[-1:]) != [size - 1]:
            return None
        # The default group's is {i: i}, in which each key is the same object as its value.
        if keys == values:
            return ((0, size, 1),)
        if size > _MEMBERS_SAMPLED and (first := _start_of_block(objects, keys)) is not None:
            return ((first, first + size, 1),)
        ranks = modules.integers(objects, keys)
    except Unreadable:
        return None
    stride = ranks[1] - ranks[0] if size > 1 else 1
    may_be_a_range = stride > 0 and ranks[-1] == ranks[0] + stride * (size - 1)
    if may_be_a_range and ranks == list(range(ranks[0], ranks[-1] + 1, stride)):
        return ((ranks[0], ranks[-1] + 1, stride),)
    return as_runs(ranks) if len(set(ranks)) == size else None


def _start_of_block(objects: Objects, keys: Sequence[int]) -> int | None:
    """Return the first rank, if a sample shows none skipped. Members are distinct, and by default sorted."""
    indexes = [*range(0, len(keys), len(keys) // _MEMBERS_SAMPLED), len(keys) - 1]
    ranks = modules.integers(objects, [keys[index] for index in indexes])
    return ranks[0] if ranks == [ranks[0] + index for index in indexes] else None


def global_rank(groups: list[Group]) -> int | None:
    default = next((group for group in groups if group.is_default), None)
    return default.native.rank if default and default.members == ((0, default.native.size, 1),) else None
