"""watch and run."""

import contextlib
import os
from typing import Annotated

import msgspec
from typer import Argument, Exit, Option

from hangdoctor.api.loading import read_rules
from hangdoctor.cli import options
from hangdoctor.errors import UsageError
from hangdoctor.phrases import duration
from hangdoctor.system.linux_only import require_linux
from hangdoctor.watch.policy.settings import Settings, is_auto, seconds, timeout_seconds


def _settings(given: dict[str, object], json: bool = False) -> Settings:
    """From the options that both commands have."""
    chosen = {
        name: given[name]
        for name in ("heartbeat", "log", "progress", "output_dir", "kill", "once", "keep", "ask_nccl", "anonymize")
    }
    timeout, webhook, metrics = str(given["timeout"]), str(given["webhook"] or "").strip(), given["metrics"]
    chosen |= {"timeout_s": timeout_seconds(timeout, "--timeout"), "learns": is_auto(timeout)}
    chosen |= {"webhook": webhook or None, "metrics": metrics, "restarts": given.get("restarts", 0)}
    durations = {"grace_s": "grace", "command_limit_s": "exec_timeout", "kill_grace_s": "kill_grace"}
    chosen |= {key: seconds(str(given[name]), f"--{name.replace('_', '-')}") for key, name in durations.items()}
    chosen |= {"command": given["exec"], "logs": not given["no_logs"], "source": not given["no_source"], "json": json}
    chosen |= {"full": given["full"]}
    return msgspec.convert(chosen | {"rules": read_rules(msgspec.convert(given["rules"] or [], list[str]))}, Settings)


def watch(
    pids: Annotated[list[int] | None, Argument(metavar="PID", help="Any of the job's processes.")] = None,
    gpus: Annotated[bool, Option("--gpus", help="Watch every GPU job on this machine, new ones included.")] = False,
    slurm: options.Slurm = None,
    pods: options.Pods = None,
    namespace: options.Namespace = None,
    container: options.Container = None,
    context: options.Context = None,
    debug_image: options.DebugImage = None,
    match: options.Match = None,
    timeout: options.Timeout = "5m",
    grace: options.Grace = "0",
    heartbeat: options.Heartbeat = None,
    log: options.Log = None,
    progress: options.Progress = None,
    output_dir: options.OutputDir = ".",
    exec: options.Exec = None,
    exec_timeout: options.ExecTimeout = "60s",
    webhook: options.Webhook = None,
    metrics: options.Metrics = None,
    kill: options.Kill = False,
    kill_grace: options.KillGrace = "30s",
    once: options.Once = False,
    keep: options.Keep = None,
    json: Annotated[bool, Option("--json", help="Print each verdict as one line of JSON.")] = False,
    rules: options.Rules = None,
    ask_nccl: options.AskNccl = False,
    full: options.Full = False,
    anonymize: options.Anonymize = False,
    no_logs: options.NoLogs = False,
    no_source: options.NoSource = False,
    remote_command: options.RemoteCommand = None,
) -> None:
    """Follow a running job, and write a bundle when it hangs.

    Example: hangdoctor watch 21090 --timeout 5m --output-dir hangs
    """
    require_linux("watch")
    settings = _settings(locals(), json)
    from hangdoctor.cli import remote
    from hangdoctor.cluster.kubernetes.watched import WatchedPods
    from hangdoctor.cluster.watched_job import WatchedSlurmJob
    from hangdoctor.system.libc import name_process
    from hangdoctor.watch import all_gpus, follower
    from hangdoctor.watch.actions import response
    from hangdoctor.watch.jobs import heartbeats, local_job, watched_job

    if sum(map(bool, (pids, gpus, slurm is not None, pods))) != 1:
        raise UsageError(
            "watch needs one of a PID, --gpus, --slurm and --pods.", "For example: hangdoctor watch 21090."
        )
    if match is not None and not pods:
        raise UsageError("For watch, --match goes with --pods.", "Leave it out.")
    where = remote.pods_of(pods, namespace, container, context, debug_image, match, remote_command)
    if gpus and (heartbeat or log):
        raise UsageError("--heartbeat and --log speak for one job, and --gpus watches many.", "Name that job's PID.")
    name_process("hangdoctor-dog")
    with contextlib.closing(response.Responder(settings)) as responder:
        if gpus:
            raise Exit(all_gpus.follow_gpus(settings, responder))
        if where:
            job: watched_job.Job = WatchedPods(where, settings.timeout_s, response.say)
        elif pids:
            job = local_job.LocalJob(pids, settings.kill_grace_s)
        else:
            job = WatchedSlurmJob(slurm or "", remote_command, settings.timeout_s, settings.kill_grace_s)
        signs = heartbeats.signs(settings, follower.tick_s(settings), job.began)
        following = follower.Follower(job, settings, responder, signs)
        until = " until its rhythm is known" if settings.learns else ""
        response.say(f"watching {job.name}, with a timeout of {duration(settings.timeout_s)}{until}")
        if (status := follower.follow(following, settings)) is None:
            response.say(f"{job.name} has ended")
            status = following.ended()
    raise Exit(status)


def run(
    command: Annotated[list[str], Argument(metavar="COMMAND", help="The job.")],
    timeout: options.Timeout = "5m",
    grace: options.Grace = "0",
    heartbeat: options.Heartbeat = None,
    log: options.Log = None,
    progress: options.Progress = None,
    output_dir: options.OutputDir = ".",
    exec: options.Exec = None,
    exec_timeout: options.ExecTimeout = "60s",
    webhook: options.Webhook = None,
    metrics: options.Metrics = None,
    kill: options.Kill = False,
    kill_grace: options.KillGrace = "30s",
    restarts: Annotated[
        int, Option("--restarts", metavar="N", help="With --kill, start the job again after a hang, up to N times.")
    ] = 0,
    once: options.Once = False,
    keep: options.Keep = None,
    rules: options.Rules = None,
    ask_nccl: options.AskNccl = False,
    full: options.Full = False,
    anonymize: options.Anonymize = False,
    no_logs: options.NoLogs = False,
    no_source: options.NoSource = False,
    no_prepare: Annotated[
        bool,
        Option(
            "--no-prepare",
            help="Leave the job's environment alone: set up neither the Flight Recorder nor the right to read it.",
        ),
    ] = False,
) -> None:
    """Start a job, and write a bundle when it hangs. Its input, output, signals and exit code stay its own.

    Example: hangdoctor run --timeout 5m --kill -- torchrun --nproc-per-node 8 train.py
    """
    require_linux("run")
    settings = msgspec.json.encode(_settings(locals()))
    from hangdoctor.system.own_environment import original_environment
    from hangdoctor.watch import spawning
    from hangdoctor.watch.launch import recorder_switch

    environment, preparation = original_environment(), "none"
    if not no_prepare:
        environment = environment | recorder_switch.variables_for(command[0], environment)
        preparation = "ask-nccl" if ask_nccl else "plain"
    # A fresh interpreter, so that this one's libraries do not stay in memory for the length of the job.
    os.set_inheritable(fd := spawning.shared_file(settings), True)
    words = spawning.python_command("hangdoctor.watch.launch.supervisor_main", str(fd), preparation, *command)
    os.execve(words[0], words, environment)
