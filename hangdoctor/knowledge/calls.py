"""What calls into the standard library do. A call that is not here may do anything, and so never makes a job hung."""

import re
from typing import Literal

Effect = Literal["pause", "message", "party", "outside", "clock", "chance", "pure", "unknown"]
"""A `party` call asks whether a thread, process or result is finished; an `outside` call asks the file system."""

_PURE_BUILTINS = (
    "abs all any bool bytes dict divmod enumerate float format frozenset getattr hasattr int isinstance len list max "
    "min pow range repr reversed round set sorted str sum tuple type zip"
)
# mpi4py's calls that ask whether a message has come. Its `test` is left out, since too much else has that name.
POLLS_MESSAGE = re.compile(r".*\.(Test(all|any)?|[Ii]probe)")
# torch.distributed's sends and receives. A socket has a `send` and a `recv` too, so those need the module's name.
TRANSFERS = re.compile(
    r"(.*\.)?((dist|distributed)\.(send|recv)|isend|irecv|batch_isend_irecv|(send|recv)_object_list)"
)
# The calls that draw a random value: any method of what is named as a generator, and the usual samplers' names.
DRAWS = re.compile(r"(.*\.)?(\w*(random|rng)\w*\.\w+|rand(n|int|range|perm|om)?|uniform|choices?|sample|integers)")
LISTS_FILES = re.compile(r"(.*\.)?(listdir|i?glob|iterdir)")
# The first match decides. Each pattern is matched against the whole dotted name.
_EFFECTS: tuple[tuple[Effect, str], ...] = (
    ("pause", r"(.*\.)?sleep|.*\.(wait|join)|(select\.)?select|os\.sched_yield"),
    # These calls only set the timer of the wait that follows.
    ("pure", r".*\.settimeout|(signal\.)?(alarm|setitimer)"),
    (
        "message",
        r"p?print|.*std(out|err)\.(write|flush)|.*\.(debug|info|warn|warning|error|exception|critical)"
        r"|traceback\.\w+|tqdm\.write|.*\.(refresh|set_description|set_postfix\w*)",
    ),
    ("party", rf".*\.(is_alive|poll|ready|done|running|exitcode|returncode)|{POLLS_MESSAGE.pattern}"),
    (
        "outside",
        r"(.*\.)?(exists|lexists|isfile|isdir|is_file|is_dir|getsize|read_text|read_bytes)"
        rf"|os\.(access|stat)|{LISTS_FILES.pattern}",
    ),
    ("clock", r"(.*\.)?(time|monotonic|perf_counter|process_time|thread_time)(_ns)?|.*\.(utc)?now"),
    ("chance", r"(random\.)?(random|uniform)"),
    (
        "pure",
        rf"{'|'.join(_PURE_BUILTINS.split())}|(math|itertools)\.\w+|(pathlib\.)?Path|count|cycle|.*\.(is_set|empty|full"
        r"|qsize|locked|format|strip|startswith|endswith|keys|values|items|strftime|ctime)",
    ),
)
_MATCHERS = [(effect, re.compile(names)) for effect, names in _EFFECTS]


def effect_of(call: str) -> Effect:
    return next((effect for effect, names in _MATCHERS if names.fullmatch(call)), "unknown")
