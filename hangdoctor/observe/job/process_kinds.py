"""What kind of process each one is, as far as that bears on which job it belongs to. These reads can block."""

import functools
import os
import re
from collections.abc import Sequence

from hangdoctor.model import Socket
from hangdoctor.observe.linux.environment import allowed_environment, command_of, maps_of
from hangdoctor.observe.linux.sockets import sockets_of
from hangdoctor.system import procfs

_RANK_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_RANK",
    "PMI_RANK",
    "MV2_COMM_WORLD_RANK",
    "JSM_NAMESPACE_RANK",
)
_WORLD_VARIABLES = (
    "WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "PMIX_NAMESPACE",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
)
_PYTHON = re.compile(r"python|pt_|ray::|VLLM|sglang")
_SHELL = re.compile(r"-?(a|ba|da|z|k|mk|c|tc|fi)?sh")
_SERVICE = re.compile(
    r"sshd.*|tmux.*|screen|SCREEN|systemd|init|tini|docker-init|dumb-init|su|sudo|cron|slurmd|slurmstepd.*|raylet"
    r"|containerd.*|supervisord|jupyter.*|node|code.*|hangdoctor(?!-run).*"
)
_CONSOLE = re.compile(r"|ipykernel.*|ipython3?|IPython")
_LAUNCHER = re.compile(
    r"torchrun|pt_elastic|torch\.distributed\.(run|launch)|accelerate(-launch|\.commands\.launch)?"
    r"|deepspeed(\.launcher\.(launch|runner))?|horovodrun"
    r"|mpirun(\..*)?|mpiexec(\..*)?|orterun|orted|prterun|prted|hydra_pmi_proxy"
)
_OPTIONS_WITH_A_VALUE = ("-o", "+o", "-O", "+O", "--rcfile", "--init-file", "-W", "-X")


def _options_and_operand(command: Sequence[str]) -> tuple[str, str]:
    """An interpreter's one-letter options, and the script, module or code that it was given."""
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
    """The answers are cached, so make a new one for each look at the processes."""

    def __init__(self) -> None:
        self.table = procfs.Table()
        self.command = functools.cache(command_of)
        self.environment = functools.cache(self._environment)
        self.connections = functools.cache(self._connections)

    def _environment(self, pid: int) -> dict[str, str]:
        task = procfs.live_task(pid)
        return allowed_environment(task, maps_of(task) if self.is_python(pid) else None) or {}

    def _connections(self, pid: int) -> dict[int, Socket]:
        """Its TCP connections, by inode."""
        inodes = [int(link[8:-1]) for link in procfs.open_paths(pid) if link.startswith("socket:")]
        known = sockets_of(pid) if inodes else {}
        found = {inode: known[inode] for inode in inodes if inode in known}
        return {inode: each for inode, each in found.items() if (each.protocol, each.state) == ("tcp", "connected")}

    def _executable(self, pid: int) -> str:
        """A script with a `#!` line gives the process its own name, and the interpreter's stays here."""
        return os.path.basename(next(iter(self.command(pid)), ""))

    def program(self, pid: int) -> str:
        if not self._executable(pid).startswith("python"):
            # A title may hold the rank's number.
            return re.sub(r"\d+", "", self._executable(pid))
        letters, operand = _options_and_operand(self.command(pid))
        return operand if "c" in letters else os.path.basename(operand)

    def is_python(self, pid: int) -> bool:
        return bool(_PYTHON.match(self.table.stats[pid].name) or _PYTHON.match(self._executable(pid)))

    def is_shell(self, pid: int) -> bool:
        return bool(_SHELL.fullmatch(self.table.stats[pid].name) or _SHELL.fullmatch(self._executable(pid)))

    def is_service(self, pid: int) -> bool:
        """It starts or adopts processes for anybody."""
        return bool(_SERVICE.fullmatch(self.table.stats[pid].name)) or (pid == 1 and not self.is_python(pid))

    def is_interactive(self, pid: int) -> bool:
        """It runs whatever it is told next, so its children need have nothing in common."""
        if self.table.stats[pid].forked:
            return False
        if self.is_shell(pid):
            letters, operand = _options_and_operand(self.command(pid))
            return not operand or "i" in letters or "s" in letters
        return self.is_python(pid) and bool(_CONSOLE.fullmatch(self.program(pid)))

    def is_known_launcher(self, pid: int) -> bool:
        """A program whose only children are the ranks of one job."""
        return bool(_LAUNCHER.fullmatch(self.program(pid)) or _LAUNCHER.fullmatch(self.table.stats[pid].name))

    def rank(self, pid: int) -> tuple[tuple[str, str], ...]:
        """The variables that number it, if any. They may be merely inherited."""
        variables = self.environment(pid)
        in_a_step = variables.get("SLURM_STEP_NUM_TASKS", "1") != "1"
        names = (*_RANK_VARIABLES, "SLURM_PROCID") if in_a_step else _RANK_VARIABLES
        return tuple((name, variables[name]) for name in names if name in variables)

    def job_identity(self, pid: int) -> tuple[str | None, ...] | None:
        """The variables that all ranks of a job share; None if it is no rank. Equal values do not prove one job."""
        variables = self.environment(pid)
        if not self.rank(pid) or variables.get("WORLD_SIZE") == "1":
            return None
        return tuple(variables.get(name) for name in _WORLD_VARIABLES)

    def is_connected_to_store(self, pid: int) -> bool:
        port = self.environment(pid).get("MASTER_PORT")
        ends = (end for each in self.connections(pid).values() for end in (each.local, each.peer))
        return port is not None and any(end and end.endswith(f":{port}") for end in ends)
