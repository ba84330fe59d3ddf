"""Whether a job wrote a checkpoint. A file has no record of its writer, and runs often share a working folder."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from hangdoctor.observe.linux.environment import command_of
from hangdoctor.system import procfs

# The folders between a run's own folder and its files: checkpoints, checkpoint-500, global_step500, iter_0000500.
_OF_CHECKPOINTS = re.compile(r"ckpts?|checkpoints?|(ckpt|checkpoint|(global_)?step|iter(ation)?|epoch)[-_=]?\d+", re.I)
# Options that name what a run reads, which another run may still be writing.
_INPUT_OPTION = re.compile(r"resume|load|init|pretrained|restore|teacher|from|name_or_path|data", re.I)
_WORD = re.compile(r"[^\s'\",;:()\[\]<>]+")


class Traces(NamedTuple):
    """The paths that a job is seen to use. All are absolute."""

    folder: str
    """The working folder. It ties no file to the job, and nor does a folder above it."""
    arguments: frozenset[str]
    logged: frozenset[str] = frozenset()
    being_written: frozenset[str] = frozenset()

    def _is_its_own(self, place: str) -> bool:
        return not f"{self.folder}/".startswith(f"{place.rstrip('/')}/")

    def lead_to(self, path: str) -> bool:
        """Return whether the job names the file or its run's folder, or writes another file in that folder."""
        places = list(filter(self._is_its_own, _places(path)))
        if not self.arguments.isdisjoint(places) or not self.logged.isdisjoint(places):
            return True
        is_in_run_folder = places and places[-1] != path and not _OF_CHECKPOINTS.fullmatch(os.path.basename(places[-1]))
        return bool(is_in_run_folder) and any(file.startswith(f"{places[-1]}/") for file in self.being_written)


def _places(path: str) -> list[str]:
    """Return the file and the folders above it, up to its run's. A folder above that one may hold many runs."""
    places = [path, os.path.dirname(path)]
    while _OF_CHECKPOINTS.fullmatch(os.path.basename(places[-1])):
        places.append(os.path.dirname(places[-1]))
    return places


def paths_in(texts: Iterable[str], folder: str) -> frozenset[str]:
    """Return every word as a path from the folder. Of `--out=runs/a`, the value counts too."""
    words = {word.rstrip(".") or word for text in texts for word in _WORD.findall(text)}
    values = {word.partition("=")[2] for word in words}
    return frozenset(os.path.normpath(os.path.join(folder, word)) for word in words | values if word)


def without_inputs(command: Sequence[str]) -> Iterator[str]:
    """Yield the command's arguments, but for the values of options such as `--resume`."""
    for before, word in itertools.pairwise(command):
        name, equals, _ = word.partition("=")
        follows_an_option = before.startswith("-") and "=" not in before
        option = name if equals else before
        is_an_input = (equals or follows_an_option) and _INPUT_OPTION.search(option)
        if not is_an_input:
            yield word


def _written_bytes(pid: int) -> float:
    """Return how much the process and its ended children have written, or infinity where the kernel does not tell."""
    counts = procfs.fields(f"/proc/{pid}/io")
    return max(int(counts["wchar"]), int(counts.get("write_bytes", 0))) if "wchar" in counts else float("inf")


def could_have_written(pids: Iterable[int], size: int) -> bool:
    return sum(map(_written_bytes, pids)) >= size


def traces_of_others(job: Iterable[int], owner: int | None) -> dict[int, Traces]:
    """Return the arguments of the user's other Python programs on this host. The job's own ancestors are left out."""
    table, traces = procfs.Table(), {}
    related = set(table.family(job))
    for pid in list(related):
        while pid in table.stats and (pid := table.stats[pid].parent) not in related:
            related.add(pid)
    for pid, stat in table.stats.items():
        is_a_program = stat.name.startswith(("python", "pt_main_thread")) and not stat.forked
        if is_a_program and pid not in related and procfs.owner(pid) == owner:
            folder = procfs.link(f"/proc/{pid}/cwd")
            traces[pid] = Traces(folder, paths_in(without_inputs(command_of(pid)), folder))
    return traces
