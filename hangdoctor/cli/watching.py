"""watch and run."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
from typer import Argument, Exit, Option

from hangdoctor.api.loading import read_rules
from hangdoctor.cli import options
from hangdoctor.errors import UsageError
from hangdoctor.phrases import duration
from hangdoctor.system.linux_only import require_linux
from hangdoctor.watch.policy.settings import Settings, is_auto, seconds, timeout_seconds


def _settings(
    timeout: Annotated[
        str,
        Option(
            metavar="DURATION",
            help="Write a bundle after this long with no progress: 90, 90s, 5m; or `auto`, to learn it from the job.",
        ),
    ] = "5m",
    grace: Annotated[
        str, Option(metavar="DURATION", help="Allow this long for start-up, before the job first makes progress.")
    ] = "0",
    heartbeat: Annotated[
        str | None, Option(metavar="FILE", help="Count it as progress when this file is touched.")
    ] = None,
    log: Annotated[
        str | None, Option(metavar="FILE", help="Count a new line in this file as progress, if it matches --progress.")
    ] = None,
    progress: Annotated[
        str | None,
        Option(metavar="REGEX", help="The pattern for --log. If it has a (group), that group's text must change."),
    ] = None,
    output_dir: Annotated[str, Option(metavar="FOLDER", help="The folder to write bundles to.")] = ".",
    exec: Annotated[
        str | None,
        Option(
            metavar="COMMAND",
            help="A shell command to run after each bundle. It gets $HANGDOCTOR_BUNDLE, $HANGDOCTOR_SUMMARY and more.",
        ),
    ] = None,
    exec_timeout: Annotated[str, Option(metavar="DURATION", help="End the --exec command after this long.")] = "60s",
    webhook: Annotated[
        str | None,
        Option(
            metavar="URL",
            envvar="HANGDOCTOR_WEBHOOK",
            help="Post each verdict to this URL: Slack, Discord, Google Chat, Teams or any that takes JSON.",
        ),
    ] = None,
    metrics: Annotated[
        str | None, Option(metavar="FILE", help="Keep each job's state in this file, in Prometheus's text format.")
    ] = None,
    kill: Annotated[bool, Option("--kill", help="End a hung job once its bundle is on disk, and exit 124.")] = False,
    kill_grace: Annotated[
        str, Option(metavar="DURATION", help="Give the job this long to save its work, between SIGTERM and SIGKILL.")
    ] = "30s",
    restarts: Annotated[
        int, Option(metavar="N", help="With --kill, start the job again after a hang, up to N times.")
    ] = 0,
    once: Annotated[bool, Option("--once", help="Stop watching after the first bundle.")] = False,
    keep: Annotated[
        int | None, Option(metavar="N", help="Keep only the newest N of the bundles that this watchdog writes.")
    ] = None,
    json: Annotated[bool, Option("--json", help="Print each verdict as one line of JSON.")] = False,
    rules: options.Rules = None,
    ask_nccl: options.AskNccl = False,
    full: options.Full = False,
    anonymize: options.Anonymize = False,
    no_logs: options.NoLogs = False,
    no_source: options.NoSource = False,
) -> Settings:
    """Return the watchdog's settings. The parameters are the options of both `watch` and `run`."""
    return Settings(
        timeout_s=timeout_seconds(timeout, "--timeout"),
        learns=is_auto(timeout),
        grace_s=seconds(grace, "--grace"),
        heartbeat=heartbeat,
        log=log,
        progress=progress,
        output_dir=output_dir,
        command=exec,
        command_limit_s=seconds(exec_timeout, "--exec-timeout"),
        webhook=(webhook or "").strip() or None,
        metrics=metrics,
        kill=kill,
        kill_grace_s=seconds(kill_grace, "--kill-grace"),
        restarts=restarts,
        once=once,
        keep=keep,
        json=json,
        rules=read_rules(rules or ()),
        ask_nccl=ask_nccl,
        full=full,
        anonymize=anonymize,
        logs=not no_logs,
        source=not no_source,
    )


def _with_settings(command: Callable[..., None], without: str) -> Callable[..., None]:
    """Return the command with the options of `_settings` in place of its `settings`. Typer cannot share options."""
    shared = {name: option for name, option in inspect.signature(_settings).parameters.items() if name != without}

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        require_linux(command.__name__)
        settings = _settings(**{name: arguments.pop(name) for name in shared})
        command(settings=settings, **arguments)

    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        parameters += shared.values() if name == "settings" else [parameter]
    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    wrapper.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    return wrapper


@functools.partial(_with_settings, without="restarts")
def watch(
    *,
    pids: Annotated[list[int] | None, Argument(metavar="PID", help="Any of the job's processes.")] = None,
    gpus: Annotated[bool, Option("--gpus", help="Watch every GPU job on this machine, new ones included.")] = False,
    slurm: options.Slurm = None,
    pods: options.Pods = None,
    namespace: options.Namespace = None,
    container: options.Container = None,
    context: options.Context = None,
    debug_image: options.DebugImage = None,
    match: options.Match = None,
    settings: Settings,
    remote_command: options.RemoteCommand = None,
) -> None:
    """Watch a running job, and write a bundle when it hangs.

    Example: hangdoctor watch 21090 --timeout 5m --output-dir hangs
    """
    from hangdoctor.api.watched_job import Job
    from hangdoctor.cli import remote
    from hangdoctor.system.libc import name_process
    from hangdoctor.watch import all_gpus, follower, spawning
    from hangdoctor.watch.actions import response
    from hangdoctor.watch.jobs import heartbeats, local_job

    if sum(map(bool, (pids, gpus, slurm is not None, pods))) != 1:
        remedy = "For example: hangdoctor watch 21090."
        raise UsageError("watch needs exactly one of: a PID, --gpus, --slurm or --pods.", remedy)
    if match is not None and not pods:
        raise UsageError("With watch, --match works only together with --pods.", "Leave it out.")
    where = remote.Remote(pods, namespace, container, context, debug_image, match, remote_command).where()
    if gpus and settings.declares_progress:
        problem = "--heartbeat and --log show the progress of one job, but --gpus watches many."
        raise UsageError(problem, "Give that job's PID instead of --gpus.")
    name_process(spawning.WATCHER_NAME)
    with contextlib.closing(response.Responder(settings)) as responder:
        if gpus:
            raise Exit(all_gpus.follow_gpus(settings, responder))
        if where:
            from hangdoctor.cluster.kubernetes.watched import WatchedPods

            job: Job = WatchedPods(where, settings.timeout_s, response.say)
        elif pids:
            job = local_job.LocalJob(pids, settings.kill_grace_s)
        else:
            from hangdoctor.cluster.watched_job import WatchedSlurmJob

            job = WatchedSlurmJob(slurm or "", remote_command, settings.timeout_s, settings.kill_grace_s)
        following = follower.Follower(job, settings, responder, list(heartbeats.signs(settings, job.began)))
        until = " until its normal step time is known" if settings.learns else ""
        response.say(f"watching {job.name}, with a timeout of {duration(settings.timeout_s)}{until}")
        if (status := following.follow()) is None:
            response.say(f"{job.name} has ended")
            status = following.ended()
    raise Exit(status)


@functools.partial(_with_settings, without="json")
def run(
    command: Annotated[list[str], Argument(metavar="COMMAND", help="The command that starts the job.")],
    settings: Settings,
    no_prepare: Annotated[
        bool,
        Option(
            "--no-prepare",
            help="Add nothing to the job's environment, whether for the Flight Recorder or for ptrace permission.",
        ),
    ] = False,
) -> None:
    """Start a job, and write a bundle when it hangs. Its input, output, signals and exit code are unchanged.

    Example: hangdoctor run --timeout 5m --kill -- torchrun --nproc-per-node 8 train.py
    """
    from hangdoctor.system.own_environment import original_environment
    from hangdoctor.watch import spawning
    from hangdoctor.watch.launch import recorder_switch

    environment, preparation = original_environment(), "none"
    if not no_prepare:
        environment = environment | recorder_switch.variables_for(command[0], environment)
        preparation = "ask-nccl" if settings.ask_nccl else "plain"
    # A fresh interpreter, so that this one's libraries do not stay in memory for the length of the job.
    fd = spawning.shared_file(msgspec.json.encode(settings))
    os.set_inheritable(fd, True)
    words = spawning.python_command("hangdoctor.watch.launch.supervisor_main", str(fd), preparation, *command)
    os.execve(words[0], words, environment)
