"""Finds the checkpoint that a job wrote last, in its working folder and in the folders that its arguments name."""

import contextlib
import heapq
import itertools
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hangdoctor.model import Checkpoint, Log, Process
from hangdoctor.observe.files import job_files
from hangdoctor.observe.files.checkpoint_owners import (
    Traces,
    could_have_written,
    paths_in,
    traces_of_others,
    without_inputs,
)
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Operation

OPERATION = "the last checkpoint"

_WEIGHTS = re.compile(r"\.(pt|pth|ckpt|safetensors|distcp|keras)$")
_CHECKPOINT_NAME = re.compile(r"ckpt|checkpoint", re.I)
_SAVES = re.compile(r"\b(sav(e[ds]?|ing)|wr(ote|it(ing|ten)))\b", re.I)
_NOT_SAVED_STATE = re.compile(r"\.(log|out|err|py|pyc|sh|lock|tmp|part|zip)$|tfevents")
_SKIPPED_FOLDERS = re.compile(r"\..*|__pycache__|(site|dist)-packages|node_modules|wandb")
_SYSTEM_FOLDERS = re.compile(r"/$|/(proc|sys|dev)(/|$)")
# A dataset's folder has millions of files, and the search must not hold up the verdict.
_MOST_ENTRIES, _MOST_DEPTH, _MOST_ROOTS, _MOST_S = 2000, 5, 8, 0.2


class Search(NamedTuple):
    pids: tuple[int, ...]
    """The Python processes. Their age gives the job's start, and the folders are read as the last sees them."""
    arguments: tuple[str, ...]
    being_written: frozenset[str]
    logged: tuple[str, ...]
    """The lines of the job's logs that tell of saving something."""


class _File(NamedTuple):
    written_at: float
    path: str
    size: int


def _waits_in_a_file_system(job: list[Process]) -> bool:
    last_samples = [thread.samples[-1] for process in job for thread in process.threads if thread.samples]
    return any(sample.state == "D" or "request_wait" in (sample.wchan or "") for sample in last_samples)


def search_for(job: list[Process], logs: Iterable[Log]) -> Search | None:
    """Return what to search, or None if a thread waits in a file system, where the search would be stuck too."""
    pythons = [process for process in job if process.python]
    if not pythons or _waits_in_a_file_system(job):
        return None
    arguments = dict.fromkeys(word for process in pythons for word in without_inputs(process.command))
    being_written = frozenset(file.path for process in job for file in process.files if file.writable)
    logged = tuple(line for log in logs for line in log.lines if _SAVES.search(line))
    return Search(tuple(process.pid or 0 for process in pythons), tuple(arguments), being_written, logged)


def _roots(pid: int, arguments: tuple[str, ...]) -> list[tuple[str, int]]:
    """Return each folder with its depth. The working folder has 0, since its own name says nothing of its files."""
    here = procfs.link(f"/proc/{pid}/cwd")
    values = (word.rpartition("=")[2] for word in arguments)
    paths = (word for word in values if word.startswith(("/", "../")) and not word.endswith(".py"))
    roots = dict.fromkeys(os.path.normpath(os.path.join(here, path)) for path in (".", *paths))
    return [(root, int(root != here)) for root in roots if not _SYSTEM_FOLDERS.match(root)][:_MOST_ROOTS]


def _is_a_checkpoint(path: str, depth: int) -> bool:
    """Judge a file by its path from the search's root down, since the root may lie in a folder named `checkpoint`."""
    parts = path.split("/")
    is_named_as_one = _WEIGHTS.search(parts[-1]) or any(map(_CHECKPOINT_NAME.search, parts[-depth - 1 :]))
    return bool(is_named_as_one) and not _NOT_SAVED_STATE.search(parts[-1])


def _entries(pid: int, folder: str, depth: int) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the folder's subfolders and checkpoints. Links are not followed."""
    with (
        contextlib.suppress(OSError),
        job_files.opened(pid, folder, stat.S_IFDIR, os.O_RDONLY) as fd,
        os.scandir(fd) as entries,
    ):
        for entry in itertools.islice(entries, _MOST_ENTRIES):
            path = f"{folder}/{procfs.decode(os.fsencode(entry.name))}"
            if entry.is_dir(follow_symlinks=False):
                is_wanted = depth < _MOST_DEPTH and not _SKIPPED_FOLDERS.fullmatch(entry.name)
            else:
                is_wanted = _is_a_checkpoint(path, depth)
            if is_wanted:
                with contextlib.suppress(FileNotFoundError):
                    yield path, entry.stat(follow_symlinks=False)


def _newest_own(search: Search, newest_first: list[_File], owner: int | None) -> _File | None:
    """Return the first file that the job is tied to and could have written, unless the same holds for another run."""
    folder = procfs.link(f"/proc/{search.pids[-1]}/cwd")
    traces = Traces(folder, paths_in(search.arguments, folder), paths_in(search.logged, folder), search.being_written)
    tied = next((file for file in newest_first if traces.lead_to(file.path)), None)
    if tied is None or not could_have_written(search.pids, tied.size):
        return None
    rivals = [pid for pid, theirs in traces_of_others(search.pids, owner).items() if theirs.lead_to(tied.path)]
    return None if rivals and could_have_written(rivals, tied.size) else tied


def _checkpoint(file: _File, is_own: bool) -> Checkpoint:
    return Checkpoint(file.path, max(0.0, time.time() - file.written_at), is_own=is_own)


def find_newest(search: Search) -> Iterator[Checkpoint | Operation]:
    """Yield the newest checkpoint of the job's user since the job began, and then the newest of the job's own."""
    yield Operation(OPERATION)
    pid = search.pids[-1]
    age_s = max((process.age_s for process in map(procfs.stat, search.pids) if process), default=0)
    began, owner, until = time.time() - age_s, procfs.owner(pid), time.monotonic() + _MOST_S
    # The folders that changed last come first, so that a search that is cut short has seen the likeliest.
    pending = [(float("-inf"), root, depth) for root, depth in _roots(pid, search.arguments)]
    written = []
    while pending and time.monotonic() < until:
        _, folder, depth = heapq.heappop(pending)
        for path, info in _entries(pid, folder, depth):
            if stat.S_ISDIR(info.st_mode):
                heapq.heappush(pending, (-info.st_mtime, path, depth + 1))
            elif stat.S_ISREG(info.st_mode) and info.st_uid == owner and path not in search.being_written:
                written.append(_File(info.st_mtime, path, info.st_size))
    if newest_first := sorted((file for file in written if file.written_at >= began), reverse=True):
        # The search for other runs can block, and the file is then still worth a mention.
        yield _checkpoint(newest_first[0], is_own=False)
        if own := _newest_own(search, newest_first, owner):
            yield _checkpoint(own, is_own=True)
