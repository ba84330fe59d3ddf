"""The git commit that a script is checked out at. git is not run, since a repository can make it run anything."""

import os
import re
from collections.abc import Iterator

from hangdoctor.observe.files.job_files import contents
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Operation

_COMMIT = re.compile(r"[0-9a-f]{40,64}")
# Enough to name a commit. All forty digits would be taken for a key, and removed.
_DIGITS = 12
_MOST_BYTES = 4 << 20


def _text(pid: int, path: str) -> str:
    return procfs.decode(contents(pid, path, _MOST_BYTES)).strip()


def _git_folder(pid: int, script: str) -> str | None:
    """Return the nearest git folder above the script. In a worktree or a submodule, a file says where that is."""
    folder = os.path.normpath(os.path.join(procfs.link(f"/proc/{procfs.live_task(pid)}/cwd") or "/", script))
    while folder != (folder := os.path.dirname(folder)):
        if _text(pid, f"{folder}/.git/HEAD"):
            return f"{folder}/.git"
        if (pointer := _text(pid, f"{folder}/.git")).startswith("gitdir: "):
            return os.path.join(folder, pointer.removeprefix("gitdir: "))
    return None


def _head(pid: int, git_folder: str) -> str:
    head = _text(pid, f"{git_folder}/HEAD")
    if not head.startswith("ref: "):
        return head
    branch = head.removeprefix("ref: ")
    common = os.path.join(git_folder, _text(pid, f"{git_folder}/commondir"))
    if commit := _text(pid, f"{common}/{branch}"):
        return commit
    packed = (line.partition(" ") for line in _text(pid, f"{common}/packed-refs").splitlines())
    return next((commit for commit, _, name in packed if name == branch), "")


def read_commit(pid: int, script: str) -> Iterator[str | Operation]:
    yield Operation("the script's git commit")
    git_folder = _git_folder(pid, script)
    if git_folder and _COMMIT.fullmatch(commit := _head(pid, git_folder)):
        yield commit[:_DIGITS]
