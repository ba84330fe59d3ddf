"""What the names of variables suggest about a difference between ranks, and the contents of variables.toml."""

import functools
import re

import msgspec

from hangdoctor.knowledge import toml

# What is meant to differ between ranks.
PER_RANK = re.compile(
    r"(?:^|_)(?:rank|pid|device|gpu|port|fd|uid|ident)(?:_id|_idx|_index)?$"
    r"|process_index|(?:^|_)is_(?:main|master|chief|first|last|root|leader|global_zero|local|world)|master_process",
    re.I,
)
# These are too, but a rank that draws its own task or drops its own layers parts from the others by them.
SEED = re.compile(r"(?:^|_)seed$", re.I)
IDENTIFIER = re.compile(r"(?:^|_)(?:id|stage(?:_idx|_index)?)$", re.I)
RANK_TEST = re.compile(
    r"rank|is_(main|master|chief|global_zero|local_main|(world|local)_process_zero)"
    r"|process_index|(main|master)_(process|only)",
    re.I,
)
# What a loop over batches calls its iterable or its item.
BATCHES = re.compile(r"loader|dataset|batch|datapipe|shard|stream|(?:^|[\W_])(?:dl|ds|data)(?:$|[\W_])", re.I)
COLLECTIVE = re.compile(
    r"all_?reduce|all_?gather|all_to_all|reduce_scatter|broadcast|^(?:gather|scatter|i?send|i?recv)$"
)
# Functions that run once, before the job's loop.
SETS_UP = re.compile(r"init|setup|set_up|configure|prepare|build|parse|load|main|<module>")


class LibraryObjects(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """variables.toml explains each key."""

    passages: frozenset[str]
    settings: frozenset[str]
    batch_counts: frozenset[str]
    member_tables: tuple[str, ...]
    labels: tuple[str, ...]
    wrappers: dict[str, str]
    lengths: dict[str, str]


@functools.cache
def library_objects() -> LibraryObjects:
    return msgspec.convert(toml.own_file("knowledge/variables.toml"), LibraryObjects)


def last_name(path: str) -> str:
    """Return the last attribute or key of a path such as `trainer.callbacks[0].every` or `config['every']`."""
    names = re.findall(r"[^\W\d]\w*", path)
    return str(names[-1]) if names else path
