"""Reads the variables of a host's ranks, and lists each once, with the processes that have each value."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from hangdoctor.knowledge.paths import is_library, package_of
from hangdoctor.model.variables import Holding, Inspection, Variable
from hangdoctor.observe.cpython import modules
from hangdoctor.observe.cpython.interpreter import PythonFrame
from hangdoctor.observe.cpython.variables import own_modules
from hangdoctor.observe.cpython.variables.comparable import Starts, Walk
from hangdoctor.observe.cpython.variables.members import Measured, Members
from hangdoctor.observe.files.flows import Flows
from hangdoctor.observe.files.sources import parsed
from hangdoctor.observe.memory.reader import Unreadable
from hangdoctor.observe.probe.inspected import Inspected, inspected
from hangdoctor.observe.probe.origins import current_source
from hangdoctor.system.child_main import Operation

OPERATION = "the ranks' variables"
_MOST_THREADS = 64
_MOST_FRAMES = 12
_MOST_FRAMEWORK_FRAMES = 4


def _is_a_frameworks(frame: PythonFrame) -> bool:
    return is_library(frame.file) and package_of(frame.file) not in (None, "torch")


def _own_frames(stacks: list[list[PythonFrame]]) -> list[PythonFrame]:
    """Return the frames of the job's own code, the main thread's first. A server may have only a framework's."""
    frames = [frame for stack in stacks for frame in stack if not is_library(frame.file)]
    if stacks and not frames:
        frames = list(filter(_is_a_frameworks, stacks[0]))[-_MOST_FRAMEWORK_FRAMES:]
    # Of a function that runs twice, it is not known which call matches which of another rank's.
    calls = Counter(frame.code for frame in frames)
    return [frame for frame in frames if calls[frame.code] == 1][:_MOST_FRAMES]


def _starts(process: Inspected, members: Members) -> Starts:
    objects, stacks = members.objects, list(itertools.islice(process.stacks(members), _MOST_THREADS))
    frames = _own_frames(stacks)
    called = [frame for stack in stacks[:1] for frame in stack if _is_a_frameworks(frame) and frame not in frames]
    scopes = [objects.field(frame.address, "frame_globals") for frame in frames]
    # A rank whose script has ended has no frame, but still its globals.
    if not scopes and (loaded := modules.sys_modules(objects, process.runtime)):
        scopes = [modules.globals_of(objects, modules.look_up(objects, loaded, "__main__")[0])]
    return Starts(frames, called[:1], own_modules.with_imported(members, list(dict.fromkeys(scopes))))


def _files(process: Inspected) -> list[str]:
    members = process.members()
    frames, _, scopes = _starts(process, members)
    files = (*(frame.file for frame in frames), *(own_modules.file_of(members.objects, scope) for scope in scopes))
    return list(filter(None, files))


def _variables(process: Inspected, flows: Flows) -> dict[Variable, Measured]:
    return process.read_steadily(lambda members: Walk(members, flows).read(_starts(process, members)))


def _folded(by_pid: dict[int, dict[Variable, Measured]], most: int) -> tuple[Variable, ...]:
    """Return at most so many variables, those nearest to a decision first."""
    described: dict[object, Variable] = {}
    holders: dict[object, dict[Measured, list[int]]] = {}
    for pid, variables in by_pid.items():
        for variable, measured in variables.items():
            described[variable.key] = max(
                described.get(variable.key, variable), variable, key=lambda one: len(one.uses)
            )
            holders.setdefault(variable.key, {}).setdefault(measured, []).append(pid)
    nearest = sorted(described.values(), key=lambda variable: min((use.distance for use in variable.uses), default=9))
    return tuple(
        replace(variable, holdings=tuple(Holding(*value, tuple(pids)) for value, pids in holders[variable.key].items()))
        for variable in nearest[:most]
    )


def read_ranks(pids: list[int], most: int) -> Iterator[Inspection | Operation]:
    """Yield the ranks' variables, and the decisions in their source. Each file is parsed once for all of them."""
    processes: list[Inspected] = []
    files: dict[str, int] = {}
    for pid in pids:
        yield Operation(OPERATION)
        with contextlib.suppress(Unreadable, KeyError):
            if process := inspected(pid):
                files = dict.fromkeys(_files(process), pid) | files
                processes.append(process)
    yield Operation(OPERATION)
    trees = ((file, parsed(current_source(pid, file))) for file, pid in sorted(files.items()))
    flows, by_pid = Flows({file: tree for file, tree in trees if tree}), {}
    for process in processes:
        yield Operation(OPERATION)
        with contextlib.suppress(Unreadable, KeyError):
            by_pid[process.pid] = _variables(process, flows)
    yield Inspection(tuple(flows.decisions), _folded(by_pid, most))
