"""Joins a running Slurm job with overlapping steps (Slurm 22.05)."""

import contextlib
import re
import time
from collections.abc import Mapping
from typing import NamedTuple

from hangdoctor.cluster import hosts, launchers, slurm
from hangdoctor.cluster.launchers import Command
from hangdoctor.cluster.protocol import MARKED_LINE, Reply
from hangdoctor.cluster.slurm import SlurmJob
from hangdoctor.errors import TargetError, UsageError

_MOST_SINGLE_STEPS = 32


def gpus_by_node(description: str, number: str) -> dict[str, int]:
    """Return the job's GPUs on each node, from `scontrol --details show job`; nothing if a step gets all anyway.

    A step inherits the job's request (stepmgr.c, 22.05 to 26.11). For one task a node, a request for job task or for
    the whole job comes to only some of the GPUs, and a device control group then hides the others.
    """
    # The id of an array shows all its tasks.
    jobs = re.split(r"^(?=JobId=)", description, flags=re.M)
    own = next((job for job in jobs if job.startswith(f"JobId={number} ")), "")
    gpus: dict[str, int] = {}
    if re.search(r"\bTresPer(?:Task|Job|Socket)=\S*gpu", own):
        for nodes, resources in re.findall(r"^ +Nodes=(\S+) .*\bGRES=(\S+)", own, re.M):
            # Without their type, which Slurm 22.05 refuses unless the job named it too.
            if counts := re.findall(r"(?:^|,)gpu(?::[\w.+-]+)?:([1-9]\d*)(?=[(,]|$)", resources):
                gpus |= dict.fromkeys(hosts.expand([nodes]), sum(map(int, counts)))
    return gpus


class _Step(NamedTuple):
    nodes: list[str]
    request: str | None = None


def _steps(job: SlurmJob, nodes: list[str], limit_s: float) -> list[_Step]:
    """Return steps that get all GPUs.

    Slurm 22.05 refuses a --gres above the job's smallest node, and grants all of --gpus only on a single node.
    """
    gpus: dict[str, int] = {}
    with contextlib.suppress(TargetError, UsageError):
        described = slurm.ask("scontrol", "--details", "show", "job", job.number, limit_s=limit_s)
        gpus = gpus_by_node(described.stdout, job.number)
    least = min(gpus.get(node, 0) for node in (*job.nodes, *nodes))
    larger = [node for node in nodes if gpus.get(node, 0) > least][:_MOST_SINGLE_STEPS]
    rest = [node for node in nodes if node not in larger]
    steps = [_Step([node], f"--gpus={gpus[node]}") for node in larger]
    if rest:
        steps.append(_Step(rest, f"--gres=gpu:{least}" if least else None))
    return steps


def _srun(job: SlurmJob, step: _Step, words: tuple[str, ...]) -> Command:
    count = str(len(step.nodes))
    # Without both -N and -n it runs on one node only. The shell hides a missing program's status from Slurm.
    return Command((
        "srun", f"--jobid={job.number}", "--overlap", "--immediate=10", "--job-name=hangdoctor",
        "-N", count, "-n", count, "--ntasks-per-node=1", "--nodelist", ",".join(step.nodes),
        *filter(None, [step.request]),
        "--mpi=none", "-K0", "-W0", "--label", "--chdir=/", "--input=none",
        "/bin/sh", "-c", '"$@"; exit 0', "sh", *words,
    ))  # fmt: skip


class _LinesByNode:
    """Sorts the sruns' lines. srun marks each line with its task's number, and the task's first line names its node."""

    given_up = False
    """A step is never cut short to begin again, since Slurm could make its status the job's own."""

    def __init__(self, listener: launchers.Listener, steps: Mapping[str, _Step]) -> None:
        self._listener, self._steps = listener, steps
        self._nodes_by_task: dict[str, dict[str, str]] = {source: {} for source in steps}
        self.step_numbers: dict[str, str | None] = dict.fromkeys(steps)
        self.refused: list[str] = []

    @property
    def done(self) -> bool:
        return self._listener.done

    def line(self, source: str, text: str) -> None:
        nodes, node_of = self._steps[source].nodes, self._nodes_by_task[source]
        label, _, rest = text.lstrip().partition(": ")
        if label.isdecimal() and "hangdoctor:hello" in rest:
            greeting = Reply()
            greeting.feed(rest)
            if greeting.hello and greeting.hello.slurm_node in nodes:
                node_of[label], self.step_numbers[source] = greeting.hello.slurm_node or "", greeting.hello.slurm_step
        if label in node_of:
            self._listener.line(node_of[label], rest)
        elif not MARKED_LINE.search(text):
            for node in set(nodes) - set(node_of.values()):
                self._listener.line(node, rest if label.isdecimal() else text)

    def ended(self, source: str, status: int) -> None:
        step = self._steps[source]
        if step.request and status and not self._nodes_by_task[source]:
            self.refused += step.nodes
        else:
            for node in step.nodes:
                self._listener.ended(node, status)


def _run_steps(
    job: SlurmJob, steps: list[_Step], commands: Mapping[str, Command], listener: launchers.Listener, until: float
) -> list[str]:
    """Run the steps, and return the nodes on which no step started with their GPUs."""
    by_first_node = {part.nodes[0]: part for step in steps for part in _split_by_command(step, commands)}
    lines = _LinesByNode(listener, by_first_node)
    try:
        sruns = {node: _srun(job, step, commands[node].words) for node, step in by_first_node.items()}
        launchers.run_commands(sruns, lines, until, slurm.environment())
    finally:
        # Never without the step's number, which would cancel the job.
        names = [f"{job.number}.{number}" for number in lines.step_numbers.values() if number and number.isdecimal()]
        if not listener.done and names:
            with contextlib.suppress(TargetError):
                slurm.ask("scancel", *names, limit_s=0.5)
    return lines.refused


def _split_by_command(step: _Step, commands: Mapping[str, Command]) -> list[_Step]:
    """Return a step for each different command, since all the tasks of a step run the same command."""
    nodes: dict[Command, list[str]] = {}
    for node in step.nodes:
        nodes.setdefault(commands[node], []).append(node)
    return [_Step(group, step.request) for group in nodes.values()]


def launch_in(job: SlurmJob) -> launchers.Launch:
    def launch(commands: Mapping[str, Command], listener: launchers.Listener, until: float) -> None:
        steps = _steps(job, list(commands), min(slurm.ASKING_S, max(0.1, (until - time.monotonic()) / 8)))
        # A site may refuse the request. Stacks with some of the GPUs are worth more than nothing.
        if refused := _run_steps(job, steps, commands, listener, until):
            _run_steps(job, [_Step(refused)], commands, listener, until)

    return launch
