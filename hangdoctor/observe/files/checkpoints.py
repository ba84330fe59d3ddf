"""Finds the checkpoint that a job wrote last, in its working folder and in the folders that its arguments name."""

import contextlib
import heapq
import itertools
import os
import re
import stat
import time
from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.model import Checkpoint, Process
from hangdoctor.observe.files import job_files
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Operation

OPERATION = "the last checkpoint"

_WEIGHTS = re.compile(r"\.(pt|pth|ckpt|safetensors|distcp|keras)$")
_CHECKPOINT_NAME = re.compile(r"ckpt|checkpoint", re.I)
_NOT_SAVED_STATE = re.compile(r"\.(log|out|err|py|pyc|sh|lock|tmp|part|zip)$|tfevents")
_SKIPPED_FOLDERS = re.compile(r"\..*|__pycache__|(site|dist)-packages|node_modules|wandb")
_SYSTEM_FOLDERS = re.compile(r"/$|/(proc|sys|dev)(/|$)")
# As in transformers' --output_dir, fairseq's --save-dir, Lightning's --trainer.default_root_dir and Hydra's work_dir=.
_OUTPUT_OPTION = re.compile(r"[-+]*(\w+\.)*(out|output|save|checkpoint|ckpt|work|default_root)[-_]?(dir|folder)")
# A dataset's folder has millions of files, and the search must not hold up the verdict.
_MOST_ENTRIES, _MOST_DEPTH, _MOST_ROOTS, _MOST_S = 2000, 5, 8, 0.2


class Search(NamedTuple):
    pids: tuple[int, ...]
    """The Python processes. Their age gives the job's start, and the folders are read as the last sees them."""
    arguments: tuple[str, ...]
    being_written: frozenset[str]
    outputs: tuple[str, ...]
    """The folders that the job was told to save in. Other runs often save beside them, so nothing else is searched."""


def _outputs(command: tuple[str, ...]) -> Iterator[str]:
    for word, following in itertools.pairwise((*command, "")):
        name, _, value = word.partition("=")
        folder = value or (following if word.startswith("--") else "")
        if folder and _OUTPUT_OPTION.fullmatch(name):
            yield folder


def search_for(job: list[Process]) -> Search | None:
    """Return what to search, or None if a thread waits in a file system, where the search would be stuck too."""
    pythons = [process for process in job if process.python]
    last_samples = [thread.samples[-1] for process in job for thread in process.threads if thread.samples]
    if not pythons or any(sample.state == "D" or "request_wait" in (sample.wchan or "") for sample in last_samples):
        return None
    arguments = dict.fromkeys(word.rpartition("=")[2] for process in pythons for word in process.command[1:])
    being_written = frozenset(file.path for process in job for file in process.files if file.writable)
    outputs = dict.fromkeys(folder for process in pythons for folder in _outputs(process.command))
    return Search(tuple(process.pid or 0 for process in pythons), tuple(arguments), being_written, tuple(outputs))


def _roots(pid: int, search: Search) -> list[tuple[str, int]]:
    """Return each folder with its depth. The working folder has 0, since its own name says nothing of its files."""
    here = procfs.link(f"/proc/{pid}/cwd")
    paths = (word for word in search.arguments if word.startswith(("/", "../")) and not word.endswith(".py"))
    roots = dict.fromkeys(os.path.normpath(os.path.join(here, path)) for path in search.outputs or (".", *paths))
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


def find_newest(search: Search) -> Iterator[Checkpoint | Operation]:
    """Yield the newest checkpoint that the job's user has written since the job began, if there is one."""
    yield Operation(OPERATION)
    pid = search.pids[-1]
    age_s = max((process.age_s for process in map(procfs.stat, search.pids) if process), default=0)
    began, owner, until = time.time() - age_s, procfs.owner(pid), time.monotonic() + _MOST_S
    # The folders that changed last come first, so that a search that is cut short has seen the likeliest.
    pending = [(float("-inf"), root, depth) for root, depth in _roots(pid, search)]
    written = []
    while pending and time.monotonic() < until:
        _, folder, depth = heapq.heappop(pending)
        for path, info in _entries(pid, folder, depth):
            if stat.S_ISDIR(info.st_mode):
                heapq.heappush(pending, (-info.st_mtime, path, depth + 1))
            elif stat.S_ISREG(info.st_mode) and info.st_uid == owner and path not in search.being_written:
                written.append((info.st_mtime, path))
    if written and max(written)[0] >= began:
        written_at, path = max(written)
        yield Checkpoint(path, max(0.0, time.time() - written_at))
