"""One TOML file for each library, and what such a file may hold. CONTRIBUTING.md walks through adding one."""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Literal, TypeVar

import msgspec

from hangdoctor.knowledge import toml
from hangdoctor.knowledge.rows import FrameRow, Row, Rules
from hangdoctor.model import Cause, Frame

R = TypeVar("R", bound=Row)
F = TypeVar("F", bound=FrameRow)
T = TypeVar("T")
Texts = tuple[str, ...]


class RankRow(Row, frozen=True, kw_only=True):
    """The environment variables in which a launcher numbers its processes."""

    rank: str
    size: str
    local_rank: str | None = None
    set_for_single_tasks: bool = False
    """The launcher sets these variables for any program, so they mark a rank only if the size is above 1."""


class RankStateRow(Row, frozen=True, kw_only=True):
    """A module's global object, and its attributes that number the process."""

    mapped_file: str
    """Part of a path. Only a process that has mapped such a file is searched."""
    module: str
    object: str
    rank: str
    size: str
    address: str


class StandardRanks(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The variables that torch reads. They are trusted before any launcher's own."""

    rank: str
    size: str
    local_rank: str
    local_size: str
    node_rank: str
    address: str
    port: str


class RankArguments(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The functions of torch whose arguments number a rank, and the names of those arguments."""

    init_function: str
    rank: str
    size: str
    spawn_function: str
    spawn_index: str


class GpuDriver(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How the GPUs' driver shows on a host. cuda.toml explains each key."""

    device_prefix: str
    control_device: str
    sharing_server: str
    reboot_action: int


class AttributeRow(FrameRow, frozen=True, kw_only=True):
    """An attribute of `self` to store from a matching frame: whom it waits for, or a counter."""

    attribute: str
    sum_of: Texts = ()
    """For a property or a nested value: dotted paths from `self`, whose numbers or lengths are added up."""
    counts: Literal["steps", "items"] | None = None
    """Both kinds show progress. A step counter's name is taken for a step in any code, so it must be distinctive."""
    counts_requests: bool = False
    """The attribute counts a server's requests, health probes included, and so shows no progress by itself."""
    is_compile_backlog: bool = False
    """The attribute counts the compiles that the process has sent to its workers and not got back."""


class WakerRow(FrameRow, frozen=True, kw_only=True):
    """A method that waits, and the methods of the same object that wake it."""

    calls: Texts


class LockFileRow(FrameRow, frozen=True, kw_only=True):
    """A frame that polls for a lock file, and the attributes of `self` that may hold its path."""

    attributes: Texts


class WorkerRow(FrameRow, frozen=True, kw_only=True):
    """A frame in which a worker process begins. Each text is a variable, perhaps with attributes."""

    name: str | None = None
    number: str | None = None


class CacheRow(Row, frozen=True, kw_only=True):
    """A folder of compiled code."""

    name: str
    paths: Texts
    """The folder is the first of these paths whose $VARIABLES the job has."""


class WorkRow(FrameRow, frozen=True, kw_only=True):
    """A frame that waits for a scheduler or works for it. Each text is a variable, perhaps with attributes."""

    awaits: str | None = None
    """A list of references to results."""
    serves: bool = False
    """The frame's thread runs the scheduler's tasks."""
    taken: str | None = None
    slots: str | None = None
    """`taken` counts the tasks that the worker has been given so far, and `slots` those it can run at once."""
    actors: str | None = None
    """A dict whose key is the id of the actor that the process is."""


class Pool(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A scheduler and its workers. These patterns decide only what is read, and never what `--kill` ends."""

    name: str
    ask: str
    """For people: how to see the scheduler's own view."""
    match: str
    """For people: the `--match` that finds the workers on another host."""
    folder: str | None = None
    """The start of a path that every process of one cluster has open."""
    status_file: str | None = None
    node_command: str | None = None
    daemon_command: str | None = None
    client_file: str | None = None
    worker_file: str | None = None
    job_file: str | None = None
    """An open file's path, with a group named `job`."""
    work: tuple[WorkRow, ...] = ()


class LibraryRemedy(Row, frozen=True, kw_only=True):
    """Advice that replaces a cause's own `now` or `fix`, where a frame of the library's packages is on the chain."""

    now: str | None = None
    fix: str | None = None
    on_amd: bool = False
    """The advice applies to every job on AMD's GPUs, whatever its frames."""
    frames: str | None = None
    """Instead of the packages, a pattern for a frame at the chain's end: "function file" or "function [library]"."""


class Processes(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Patterns for processes. `--kill` relies on them, so keep them narrow."""

    python: Texts = ()
    """The start of a Python process's name or title."""
    launchers: Texts = ()
    """The whole name, script or module of a program whose only children are the ranks of one job."""
    services: Texts = ()
    """The whole name of a program that starts or adopts processes for anybody."""
    consoles: Texts = ()
    """The whole script or module of an interactive Python."""
    worker_titles: Texts = ()
    """The start of the name of a process that is part of its parent's program."""
    worker_commands: Texts = ()
    """Any part of the command line of such a process."""
    numbered_names: Texts = ()
    """The name that a library gives to a process by default, up to the number in which it ends."""
    rank_titles: Texts = ()
    """The start of a title that goes on with numbers such as _TP0_PP1."""
    communicator_threads: Texts = ()
    """Part of the name of a thread that only a rank has."""


class DeathRow(Row, frozen=True, kw_only=True):
    """Lines that say how a process ended. `formats/logs/deaths.py` lists the groups that are read."""

    pattern: str
    out_of_memory: bool = False
    stops: bool = False
    """A launcher ends the process with that `pid`, or else all that are left, so that their signals are its own."""
    starts_ranks: bool = False
    """The job's own launcher wrote the line. Slurm's tasks are then launchers, and not ranks."""


class Logs(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Patterns for part of a line."""

    ended: Texts = ()
    """The job is over."""
    launcher_exits: Texts = ()
    """Of the `ended` lines, those that a launcher writes as it exits, when none of its ranks is left."""
    started: Texts = ()
    """What a launcher or a server writes once, as it starts."""
    echoes: Texts = ()
    """What a process raises or logs because another has failed, besides the `log` rows that wait in a collective."""
    chatter: Texts = ()
    """Lines that keep coming whether or not the job advances."""
    folded: Texts = ()
    """A line that stands for similar lines of other ranks, so that a rank's silence shows nothing."""
    of_ranks: Texts = ()
    of_gpus: Texts = ()
    """`of_ranks` and `of_gpus` give the subject of a line that no row matches. Letter case does not count."""
    amd: Texts = ()
    """Lines that only a job on AMD's GPUs, or their driver, writes."""
    worker_errors: Texts = ()
    """An exception that a live worker logs and goes on from, with groups named `title`, `pid` and `error`."""
    kept: Texts = ()
    """Lines that make no finding but stay in a postable bundle, because a row or a maintainer looks for them."""


class Library(Rules, frozen=True):
    packages: Texts = ()
    """Top-level packages, whose frames are not the user's code."""
    native_packages: Texts = ()
    """Patterns for distributions that are loaded without an import. Their versions are stored where installed."""
    variables: Texts = ()
    """Patterns for environment variables to store, besides those that are named elsewhere in the file."""
    job_ids: Texts = ()
    """Variables that are the same for all ranks of a job, on every host."""
    launch_ids: Texts = ()
    """Variables that are the same for the ranks that one command started."""
    thread_starts: Texts = ()
    """Patterns for the native frames, as "function [library]", that lie below a thread's own first function."""
    not_steps: Texts = ()
    """Attributes, as Class.name, that are named like a step counter and are not one."""
    generated: Texts = ()
    """Patterns for the end of the path of code that the library generates, which is not the user's either."""
    mapped_files: Texts = ()
    """Parts of paths. The capture records which such files a process has mapped."""
    spinning_files: Texts = ()
    """Parts of the paths of libraries that wait by spinning. Such a spin is found even without perf events."""
    message_segments: Texts = ()
    """Parts of the paths of shared memory that changes only when ranks pass messages."""
    amd_code: Texts = ()
    """Patterns for part of a frame or a mapped file that only a job on AMD's GPUs has."""
    network_filesystems: Texts = ()
    """Patterns for the types of network file systems."""
    processes: Processes = Processes()
    logs: Logs = Logs()
    death: tuple[DeathRow, ...] = ()
    collective_kernels: Texts = ()
    """Patterns for part of the name of a GPU kernel that waits for other ranks."""
    unrecorded_calls: Texts = ()
    """Patterns for frames, as "function file", of code whose collectives torch's Flight Recorder does not see."""
    pool: Pool | None = None
    gpu_driver: GpuDriver | None = None
    standard_ranks: StandardRanks | None = None
    rank_arguments: RankArguments | None = None
    ranks: tuple[RankRow, ...] = ()
    rank_state: tuple[RankStateRow, ...] = ()
    attribute: tuple[AttributeRow, ...] = ()
    waker: tuple[WakerRow, ...] = ()
    lock_file: tuple[LockFileRow, ...] = ()
    worker: tuple[WorkerRow, ...] = ()
    cache: tuple[CacheRow, ...] = ()
    landmark: tuple[FrameRow, ...] = ()
    """Frames that say where in the library's own loop a thread is. The chain shows them below the user's line."""
    every_rank: tuple[FrameRow, ...] = ()
    """Calls that hide a collective, so that every rank must make them."""
    calls_test: tuple[FrameRow, ...] = ()
    """The frames in which a test runner calls a test or a fixture."""
    advice: dict[Cause, LibraryRemedy | tuple[LibraryRemedy, ...]] = {}


@functools.cache
def built_in() -> list[Library]:
    return toml.own_folder("knowledge/libraries", Library)


def texts(of: Callable[[Library], Iterable[str]]) -> Texts:
    return tuple(text for library in built_in() for text in of(library))


def by_priority(unsorted: Iterable[R]) -> tuple[R, ...]:
    return tuple(sorted(unsorted, key=lambda row: -row.priority))


def rows(of: Callable[[Library], Iterable[R]]) -> tuple[R, ...]:
    return by_priority(row for library in built_in() for row in of(library))


def rows_for(frame: Frame, of: Callable[[Library], Iterable[F]]) -> tuple[F, ...]:
    return rows(lambda library: (row for row in of(library) if row.matches(frame)))


def only(of: Callable[[Library], T | None]) -> T:
    """Return a table that exactly one library has."""
    (table,) = filter(None, map(of, built_in()))
    return table


class AnyOf:
    """A pattern that matches what any library lists. It is built on first use, so that importing reads no file."""

    def __init__(self, of: Callable[[Library], Iterable[str]], around: str = "{}", flags: int = 0) -> None:
        self._of, self._around, self._flags = of, around, flags

    @functools.cached_property
    def alternatives(self) -> str:
        return "|".join(texts(self._of)) or "(?!)"

    @functools.cached_property
    def compiled(self) -> re.Pattern[str]:
        return re.compile(self._around.replace("{}", f"(?:{self.alternatives})"), self._flags)

    def search(self, text: str) -> re.Match[str] | None:
        return self.compiled.search(text)

    def match(self, text: str) -> re.Match[str] | None:
        return self.compiled.match(text)

    def fullmatch(self, text: str) -> re.Match[str] | None:
        return self.compiled.fullmatch(text)
