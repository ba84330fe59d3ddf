"""What torch's analyser of Flight Recorder dumps prints: `fr_trace`, also called `torchfrtrace` (2.6 to 2.13).

It prints one rank's entry, and then which ranks lack that call or how theirs differ. torch 2.5 gives too little for a
record, and rows in torch.toml read its lines.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from hangdoctor.formats.collectives.flight_entries import call_site, group_name
from hangdoctor.model import Collective, FlightRecord, ProcessGroup
from hangdoctor.model.collectives import as_runs

SIGN = re.compile(r"group\sinfo:")
_HEADING = re.compile(
    r"Not all ranks joining collective[,:]? (?:sequence number: )?(\d{1,18})"
    r"|Collective (?:sequence number: )?(\d{1,18}) (?:has|at entry \d+) errors"
    r"|Input/output mismatch in the collective"
)
_RECORD_ID = re.compile(r"(?:internal record id:|at entry) (\d{1,18})")
_GROUP = re.compile(r"group info: ([\w-]{1,100})(?::(\S{1,100}))?")
_OPERATION = re.compile(r"collective: (\w{1,20}):(\w{1,60})")
_SHAPES = r"\[(?:\[[\d, ]{0,400}\](?:, )?){0,5000}\]"
_SIZES = re.compile(rf"input sizes: ({_SHAPES})")
_STATE = re.compile(r"collective state: (\w+)")
_MISSING = re.compile(r"missing ranks: \{([\d,\s]+)\}")
_EXPECTED = re.compile(r"expected ranks: (?:\{([\d,\s]+)\}|(\d{1,7}))")
_STACK = "collective stack trace:"
# "f at file:1", which the repair of pasted lines may have turned into py-spy's "f (file:1)".
_FRAME = re.compile(r"(?<!\S)(\S{1,200}) (?:at |\()([^\n()]{1,1000}?):(\d{1,7})\)?(?!\S)")
_CULPRIT = re.compile(r"Culprit rank (\d{1,7}); ")
_OTHER_TYPE = re.compile(r"found collective type: '(\w{1,60})'")
_OTHER_SIZES = re.compile(rf"found input sizes: '({_SHAPES})'")
_OTHER_STATE = re.compile(r"found state: '(\w+)'")
# The other rank's inputs are the second of the three sets that were found.
_DTYPES = re.compile(r"Expected dtypes: '\{([\w', ]{1,200})\}'[^{]{0,60}(?:\{[^{}]*\}|set\(\))/\{([\w', ]{1,200})\}")
_WORLD = "default_pg"
_MOST_TENSORS = 4
_MOST_RANKS = 1 << 17


def _ranks(text: str) -> list[int]:
    return sorted({int(number) for number in re.findall(r"\d{1,7}", text)})


def _with_sizes(call: Collective, text: str) -> Collective:
    shapes = [list(map(int, re.findall(r"\d{1,18}", shape))) for shape in re.findall(r"\[[\d, ]*\]", text[1:-1])]
    elements = min(sum(map(math.prod, shapes)), 1 << 62)
    return replace(call, sizes=str(shapes[:_MOST_TENSORS])[1:-1], elements=(elements, 0))


def _with_state(call: Collective, state: str) -> Collective:
    return replace(call, finished=state == "completed", started=state == "started")


def _stack(block: str) -> tuple[tuple[str, str, int], ...]:
    rest = block.partition(_STACK)[2].strip().splitlines()
    frames = [frame for found in itertools.takewhile(bool, map(_FRAME.findall, rest)) for frame in found]
    kept = (frames[index] for index in call_site([file for _, file, _ in frames]))
    return tuple((function, file, int(line)) for function, file, line in kept)


def _printed_call(block: str, sequence: int, group: str) -> Collective | None:
    operation, sizes, state = _OPERATION.search(block), _SIZES.search(block), _STATE.search(block)
    # For a send or a receive, the analyser expects the whole group.
    if operation is None or operation[2] in ("send", "recv", "coalesced"):
        return None
    record_id, dtypes = _RECORD_ID.search(block), _DTYPES.search(block)
    call = Collective(
        group,
        sequence,
        operation[2],
        dtypes=dtypes[1].replace("'", "") if dtypes else "",
        stack=_stack(block),
        backend=operation[1],
        order=int(record_id[1]) if record_id else None,
    )
    call = _with_sizes(call, sizes[1]) if sizes else call
    return _with_state(call, state[1]) if state else call


def _other_call(printed: Collective, error: str) -> Collective | None:
    """Return the call of a rank that differs from the printed one, or None if the error does not say how."""
    call = replace(printed, stack=())
    if operation := _OTHER_TYPE.search(error):
        return replace(call, operation=operation[1], sizes="", dtypes="", elements=None)
    if sizes := _OTHER_SIZES.search(error):
        return _with_sizes(call, sizes[1])
    if dtypes := _DTYPES.search(error):
        return replace(call, dtypes=dtypes[2].replace("'", ""))
    state = _OTHER_STATE.search(error)
    return _with_state(call, state[1]) if state else None


def _members(block: str, description: str) -> list[int]:
    """Return the group's ranks. torch 2.6 at first printed only their number, which tells them for the whole job."""
    if not (expected := _EXPECTED.search(block)):
        return []
    if expected[1]:
        return _ranks(expected[1])
    return list(range(min(int(expected[2]), _MOST_RANKS))) if description == _WORLD else []


def _calls(block: str, printed: Collective, members: list[int]) -> dict[int, Collective]:
    """Return each member's call, and for a missing rank the one before. Empty unless all of them are known."""
    missing, (_, *errors) = _MISSING.search(block), _CULPRIT.split(block)
    if not missing and not errors:
        return {}
    calls = dict.fromkeys(members, printed)
    before = Collective(printed.group, printed.sequence - 1, "", finished=True, backend=printed.backend)
    calls |= dict.fromkeys(_ranks(missing[1]) if missing else (), before)
    for rank, error in zip(errors[::2], errors[1::2], strict=True):
        if (call := _other_call(printed, error)) is None:
            return {}
        calls[int(rank)] = call
    return calls


def _groups(text: str) -> Iterator[tuple[ProcessGroup, dict[int, Collective]]]:
    """Yield each group with its first collective that is pending. The later errors follow from that one."""
    headings, seen = list(_HEADING.finditer(text)), set()
    ends = [*(heading.start() for heading in headings[1:]), len(text)]
    for heading, end in zip(headings, ends, strict=False):
        block, sequence = text[heading.start() : end], heading[1] or heading[2]
        if not sequence or not (named := _GROUP.search(block)):
            continue
        name, description = group_name(named[1]), named[2] or ""
        members, printed = _members(block, description), _printed_call(block, int(sequence), name)
        if not members or printed is None:
            continue
        group = ProcessGroup(name, printed.backend, description, as_runs(members))
        calls = {} if group in seen else _calls(block, printed, members)
        if not all(call.finished for call in calls.values()):
            seen.add(group)
            yield group, calls


def stack_lines(lines: Sequence[str]) -> set[int]:
    """Return the indexes of the frames from which the calls were made. They are no dump of a thread."""
    indexes: set[int] = set()
    for index, line in enumerate(lines[1:], 1):
        is_in_a_stack = index - 1 in indexes or _STACK in lines[index - 1]
        if is_in_a_stack and _FRAME.fullmatch(line.strip()):
            indexes.add(index)
    return indexes


def parse_printout(name: str, text: str) -> list[FlightRecord]:
    """Return a record for each rank of the collectives that the analyser found fault with."""
    entries: dict[int, list[Collective]] = defaultdict(list)
    groups: dict[int, list[ProcessGroup]] = defaultdict(list)
    for group, calls in _groups(text):
        for rank, call in calls.items():
            entries[rank].append(call)
            groups[rank].append(group)
    return [
        FlightRecord(name, rank, tuple(entries[rank]), process_groups=tuple(groups[rank]), form="fr_trace")
        for rank in sorted(entries)
    ]
