"""The kinds of process, as far as they bear on which job a process belongs to. These reads can block."""

import functools
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hangdoctor.knowledge import ranks
from hangdoctor.knowledge.libraries import AnyOf
from hangdoctor.model import Socket
from hangdoctor.observe.linux.environment import allowed, command_of, full_environment
from hangdoctor.observe.linux.sockets import sockets_of
from hangdoctor.observe.memory.reader import maps_of
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Operation

_PYTHON = AnyOf(lambda library: library.processes.python)
_SHELL = re.compile(r"-?(a|ba|da|z|k|mk|c|tc|fi)?sh")
_SERVICE = AnyOf(lambda library: library.processes.services, "{}|hangdoctor(?!-run).*")
# A Python with no script is a console too.
_CONSOLE = AnyOf(lambda library: library.processes.consoles, "{}?")
_LAUNCHER = AnyOf(lambda library: library.processes.launchers)
_PLACEHOLDER = re.compile(r"((ba|da)?sh -c )?(pause|(busybox )?sleep \w+|tail -f /dev/null)")
_OPTIONS_WITH_A_VALUE = ("-o", "+o", "-O", "+O", "--rcfile", "--init-file", "-W", "-X")


def _options_and_operand(command: Sequence[str]) -> tuple[str, str]:
    """Return an interpreter's one-letter options, and the script, module or code that it was given."""
    letters, words = "", iter(command[1:])
    for word in words:
        if word in _OPTIONS_WITH_A_VALUE or re.fullmatch(r"-[a-z]+o", word):
            next(words, None)
        elif not word.startswith(("-", "+")):
            return letters, word
        elif not word.startswith("--"):
            letters += word[1:]
    return letters, ""


class ProcessKinds:
    """The answers are cached, so make a new instance for each check of the processes."""

    def __init__(self) -> None:
        self.table = procfs.Table()
        self.stats = self.table.stats
        self.command = functools.cache(command_of)
        self.environment = functools.cache(self._environment)
        self.connections = functools.cache(self._connections)

    def _environment(self, pid: int) -> dict[str, str]:
        task = procfs.live_task(pid)
        return allowed(full_environment(task, maps_of(task) if self.is_python(pid) else None)) or {}

    def _connections(self, pid: int) -> dict[int, Socket]:
        """Return the process's TCP connections, by inode."""
        inodes = [int(link[8:-1]) for link in procfs.open_paths(pid) if link.startswith("socket:")]
        known = sockets_of(pid) if inodes else {}
        tcp = [inode for inode in inodes if inode in known and known[inode].protocol == "tcp"]
        return {inode: known[inode] for inode in tcp if known[inode].state == "connected"}

    def _executable(self, pid: int) -> str:
        """Return the command's first word. For a script with a `#!` line, only this word names the interpreter."""
        return os.path.basename(next(iter(self.command(pid)), ""))

    def program(self, pid: int) -> str:
        if not self._executable(pid).startswith("python"):
            # A title may hold the rank's number.
            return re.sub(r"\d+", "", self._executable(pid))
        letters, operand = _options_and_operand(self.command(pid))
        return operand if "c" in letters else os.path.basename(operand)

    def is_python(self, pid: int) -> bool:
        return bool(_PYTHON.match(self.stats[pid].name) or _PYTHON.match(self._executable(pid)))

    def is_shell(self, pid: int) -> bool:
        return bool(_SHELL.fullmatch(self.stats[pid].name) or _SHELL.fullmatch(self._executable(pid)))

    def is_service(self, pid: int) -> bool:
        """Return whether the process starts or adopts processes for anybody."""
        return bool(_SERVICE.fullmatch(self.stats[pid].name)) or (pid == 1 and not self.is_python(pid))

    def is_interactive(self, pid: int) -> bool:
        """Return whether the process runs whatever it is told next, so that its children may be unrelated."""
        if self.stats[pid].forked:
            return False
        if self.is_shell(pid):
            letters, operand = _options_and_operand(self.command(pid))
            return not operand or "i" in letters or "s" in letters
        return self.is_python(pid) and bool(_CONSOLE.fullmatch(self.program(pid)))

    def only_keeps_a_pod_alive(self, pid: int) -> bool:
        return bool(_PLACEHOLDER.fullmatch(" ".join((self._executable(pid), *self.command(pid)[1:]))))

    def is_known_launcher(self, pid: int) -> bool:
        """Return whether the process runs a program whose only children are the ranks of one job."""
        return bool(_LAUNCHER.fullmatch(self.program(pid)) or _LAUNCHER.fullmatch(self.stats[pid].name))

    def rank(self, pid: int) -> tuple[tuple[str, str], ...]:
        """Return the variables that give the process a rank, if any. They may be merely inherited."""
        variables = self.environment(pid)
        names = [ranks.standard().rank, ranks.standard().local_rank]
        for row in ranks.by_launcher():
            if not row.set_for_single_tasks or variables.get(row.size, "1") != "1":
                names.append(row.rank)
        return tuple((name, variables[name]) for name in names if name in variables)

    def job_identity(self, pid: int) -> tuple[str | None, ...] | None:
        """Return the values that all ranks of a job share, or None for no rank. Equal values do not prove one job."""
        variables = self.environment(pid)
        if not self.rank(pid) or variables.get(ranks.standard().size) == "1":
            return None
        return tuple(variables.get(name) for name in ranks.launch_variables())

    def is_connected_to_store(self, pid: int) -> bool:
        port = self.environment(pid).get(ranks.standard().port)
        ends = (end for socket in self.connections(pid).values() for end in (socket.local, socket.peer))
        return port is not None and any(end and end.endswith(f":{port}") for end in ends)


class Launcher(NamedTuple):
    pid: int
    is_python: bool


def find_launchers(pids: list[int]) -> Iterator[Launcher | Operation]:
    yield Operation("the job's launchers")
    kinds = ProcessKinds()
    for pid in pids:
        if pid in kinds.stats and kinds.is_known_launcher(pid):
            yield Launcher(pid, kinds.is_python(pid))
