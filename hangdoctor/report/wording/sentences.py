"""Words a fact with its template from templates/, where common.toml says what a template may hold."""

import functools
import re
import shlex
import string
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hangdoctor.analysis.facts import Fact
from hangdoctor.analysis.job import ProcessNode, RecordedGroup, ThreadNode
from hangdoctor.knowledge import toml
from hangdoctor.model import Collective, Frame, Gpu
from hangdoctor.phrases import counted, duration, ending, listed, numbered, shortened, size
from hangdoctor.report.wording.calls import call_name, collective_name, group_name
from hangdoctor.report.wording.names import gpu_readings, label, labels
from hangdoctor.report.wording.places import short_place
from hangdoctor.report.wording.wait_labels import in_or_for, inside, is_a_thing, predicate

# A number that rises faster than this is a sum, and not a count of steps.
_MOST_PER_SECOND = 100_000
# The tables of templates that advise, and so may hold a command.
_ADVICE_TABLES = ("now", "next", "command")


def _rate(per_second: float) -> str:
    if per_second > _MOST_PER_SECOND:
        return ""
    if per_second < 1:
        return f"(one in {duration(1 / per_second)})"
    return f"({per_second:,.{0 if per_second >= 10 else 1}f}/s)"


def gpu_address(gpu: Gpu | None) -> str:
    """Return a word for `nvidia-smi -i`. An index would not do: a container and a Slurm job count their GPUs from 0."""
    address = gpu and (gpu.bus_id or gpu.uuid)
    return shlex.quote(address or "BUS_ID")


_FORMS: dict[str, Callable[[Any], str]] = {
    "waiting": lambda thread: f"{label(thread)} {predicate(thread.wait.label)}",
    "waits": lambda thread: predicate(thread.wait.label),
    "wait": lambda thread: thread.wait.label,
    "in": lambda thread: in_or_for(thread.wait.label),
    "inside": lambda thread: inside(thread.wait.label),
    "lock": lambda name: name if is_a_thing(name) else f"the lock `{name}`",
    "variable": lambda name: name if " " in name else f"`{name}`",
    # The kernel calls a pipe pipe:[641866].
    "file": lambda path: re.sub(r"^(pipe|socket):\[(\d+)\]$", r"a \1 (inode \2)", say(path)),
    "who_waits": lambda procs: f"{labels(procs)} {'waits' if len(procs) == 1 else 'wait'}",
    "is": lambda items: "is" if len(items) == 1 else "are",
    "has": lambda items: "has" if len(items) == 1 else "have",
    "group": group_name,
    "ranks": functools.partial(numbered, "rank"),
    "gpus": functools.partial(numbered, "GPU"),
    "listed": lambda items: listed(map(say, items)),
    "clauses": lambda items: "; ".join(map(say, items)),
    "words": lambda items: shlex.join(map(say, items)),
    "address": gpu_address,
    "own": str,
    "duration": duration,
    "size": size,
    "rate": _rate,
    "ending": lambda status: "has ended" if status is None else ending(status),
}


@dataclass
class _Formatter(string.Formatter):
    is_advice: bool
    """In advice every text is quoted for the shell, unless the template marks it as hangdoctor's `own`."""

    def format_field(self, value: Any, format_spec: str) -> str:
        if self.is_advice and isinstance(value, str) and format_spec != "own":
            value = shlex.quote(value)
        form, optional, before = format_spec.partition("?")
        name, _, argument = form.partition(" ")
        if optional and value is None:
            return ""
        if name == "count":
            return before + counted(value, argument)
        if name == "first":
            return before + shortened(value, int(argument))
        text = _FORMS[name](value) if name else say(value)
        return text and before + text


@functools.cache
def templates() -> dict[str, str]:
    """Return every template by its key, such as end.cycle."""
    files = toml.own_folder("report/wording/templates", dict[str, dict[str, str]])
    return {f"{table}.{key}": text for file in files for table, rows in file.items() for key, text in rows.items()}


def say(value: object) -> str:
    """Return the words for a fact, or for any value in one."""
    match value:
        case Fact(key, values):
            return _Formatter(is_advice=key.partition(".")[0] in _ADVICE_TABLES).vformat(templates()[key], (), values)
        case ThreadNode() | ProcessNode():
            return label(value)
        case RecordedGroup():
            return collective_name(group_name(value), value.sequence, value.source)
        case Collective():
            return call_name(value)
        case Frame():
            return short_place(value)
        case Gpu():
            return gpu_readings(value)
        case float():
            return f"{value:g}"
    return "" if value is None else str(value)
