"""The commands that report once and end: all but watch and run."""

import contextlib
import json as json_module
import math
import os
import sys
import time
from typing import Annotated

from msgspec.structs import replace
from typer import Argument, Exit, Option

from hangdoctor.api import loading
from hangdoctor.cli import options
from hangdoctor.cli.output import Form, show, show_text, warn
from hangdoctor.errors import UsageError
from hangdoctor.model import EXIT_CODES
from hangdoctor.report.render import screen, shared_lines, terminal
from hangdoctor.system.linux_only import require_linux

_WORST_FIRST = ("hung", "slow", "unknown", "progressing", "idle")


def attach(
    pids: Annotated[
        list[int] | None,
        Argument(metavar="PID", help="Any process of the job. Default: your GPU job, if you have only one."),
    ] = None,
    timeout: Annotated[
        str,
        Option(
            metavar="DURATION",
            help="The longest time to watch. A wait for a peer, a disk or a GPU counts as hung after this long.",
        ),
    ] = "60s",
    window: Annotated[
        float | None,
        Option(
            metavar="SECONDS", help="Watch for just this long; 0 takes one sample. Default: until there is a verdict."
        ),
    ] = None,
    deadline: Annotated[
        float | None,
        Option(metavar="SECONDS", help="Report within this time, even if some of the job could not be read."),
    ] = None,
    output: Annotated[
        str, Option("--output", "-o", metavar="FILE", help="The file or folder to write the bundle to.")
    ] = ".",
    json: options.Json = False,
    markdown: options.Markdown = False,
    all: options.All = False,
    explain: options.Explain = False,
    with_locals: Annotated[
        bool, Option("--locals", help="Also show the culprit's local variables. They are saved only with --full.")
    ] = False,
    rules: options.Rules = None,
    pause: Annotated[
        bool, Option("--pause", help="Also run py-spy --native, which stops each process for a moment.")
    ] = False,
    ask_nccl: options.AskNccl = False,
    full: options.Full = False,
    anonymize: options.Anonymize = False,
    no_logs: options.NoLogs = False,
    no_source: options.NoSource = False,
    slurm: options.Slurm = None,
    host_list: Annotated[
        list[str] | None,
        Option("--hosts", metavar="HOSTS", help="Read the job on these hosts, over ssh: gpu01,gpu02 or 'gpu[01-16]'."),
    ] = None,
    hostfile: Annotated[
        str | None, Option(metavar="FILE", help="Like --hosts, from a file with one host on each line.")
    ] = None,
    match: options.Match = None,
    via: Annotated[
        str | None, Option(metavar="TEMPLATE", help="A command to use in place of ssh: 'docker exec -i {host}'.")
    ] = None,
    pods: options.Pods = None,
    namespace: options.Namespace = None,
    container: options.Container = None,
    context: options.Context = None,
    debug_image: options.DebugImage = None,
    remote_command: options.RemoteCommand = None,
) -> None:
    """Diagnose a running job, and save a bundle for a bug report.

    Example: hangdoctor attach 21090
    """
    require_linux("attach")
    from hangdoctor.api import observing, patience
    from hangdoctor.cli import remote, watching_on
    from hangdoctor.cluster import hosts
    from hangdoctor.watch.policy import settings

    waiting = patience.Patience(settings.seconds(timeout, "--timeout"), watches_on=window is None)
    sampling = observing.Options(patience.DEFAULT_WINDOW_S if window is None else window, deadline, pause, ask_nccl)
    form = Form(json, markdown, all, explain, full)
    own_rules = loading.read_rules(rules or ())
    names = list(host_list or ())
    if hostfile:
        names += hosts.read_hostfile(hostfile) or [""]  # an empty file is refused later, as naming no host
    if sum(map(bool, (pids, slurm is not None, names, pods))) > 1:
        raise UsageError(
            "The job is named in more than one way.", "Give one of these: a PID, --slurm, --hosts, --pods."
        )
    elsewhere = remote.Remote(pods, namespace, container, context, debug_image, match, remote_command)
    gather = elsewhere.gatherer(slurm, names, via, sampling.limit_s)
    if pause:
        warn("--pause stops each process for a moment, which can make a blocked system call return early.")
    with terminal.progress_bar("hosts" if gather else "sampling") as on_progress:
        if gather:
            capture = replace(gather(sampling, on_progress, time.monotonic() - waiting.began), rules=own_rules)
        else:
            capture = observing.observe(pids or observing.only_gpu_job(), sampling, own_rules, on_progress)
    from hangdoctor.api import inquiring, saving

    privacy = saving.Privacy(anonymize, not no_logs, not no_source, full=full)
    source = patience.Source(gather) if gather else patience.LocalSource(capture)
    with contextlib.ExitStack() as cleanup:
        capture = patience.watch_until_known(capture, source, sampling, waiting, watching_on.Terminal(cleanup, privacy))
    inquirer = inquiring.Inquirer(gather, with_locals, waiting.began + (deadline or math.inf))
    saved = saving.diagnose_and_save(capture, privacy, output, warn, inquirer.completed)
    if with_locals and not saved.owners.verdict.locals:
        warn("--locals has nothing to show: there is no culprit, or none of its variables could be read.")
    form.print(saved.bundled if markdown else saved.owners)
    raise Exit(EXIT_CODES[saved.owners.verdict.state])


def analyze(
    paths: Annotated[list[str], Argument(metavar="FILE|FOLDER|-", help="Files or folders; - reads standard input.")],
    output: Annotated[str | None, Option("--output", "-o", metavar="FILE", help="Also write a new bundle.")] = None,
    json: options.Json = False,
    markdown: options.Markdown = False,
    all: options.All = False,
    explain: options.Explain = False,
    rules: options.Rules = None,
    full: options.Full = False,
    anonymize: options.Anonymize = False,
    no_logs: options.NoLogs = False,
    no_source: options.NoSource = False,
) -> None:
    """Diagnose a job from its bundles, stack dumps or logs.

    Example: hangdoctor analyze rank0.txt rank1.txt nvidia-smi.txt
    """
    from hangdoctor.api import saving

    form = Form(json, markdown, all, explain, full)
    runs = loading.gather(paths, loading.read_rules(rules or ()))
    privacy = saving.Privacy(anonymize, not no_logs, not no_source, full=full)
    diagnoses = []
    for number, run in enumerate(runs, 1):
        if output is None:
            owners = saving.diagnose_redacted(run, privacy)
            diagnoses.append(saving.to_pass_on(owners, privacy) if markdown else owners)
        else:
            saved = saving.diagnose_and_save(run, privacy, _numbered(output, number), warn)
            diagnoses.append(saved.bundled if markdown else saved.owners)
    diagnoses.sort(key=lambda diagnosis: _WORST_FIRST.index(diagnosis.verdict.state))
    form.print(*diagnoses)
    raise Exit(EXIT_CODES[diagnoses[0].verdict.state])


def _numbered(output: str, number: int) -> str:
    """Return where a run's bundle goes. From the second on, NEW.zip becomes NEW-2.zip, and a folder stays."""
    if number == 1 or os.path.isdir(output) or output.endswith(("/", os.sep)):
        return output
    stem, ending = os.path.splitext(output)
    return f"{stem}-{number}{ending}"


def scan(json: options.Json = False) -> None:
    """List the processes that hold each GPU, and how to free it. It kills nothing.

    Example: sudo hangdoctor scan
    """
    require_linux("scan")
    from hangdoctor.api import observing

    holders = observing.scan()
    if json:
        show_text(shared_lines.as_json(holders))
    else:
        show(screen.scan_report(holders, terminal.width(sys.stdout)))


def demo() -> None:
    """Start a small job that deadlocks, and diagnose it. The bundle goes to the current folder.

    Example: hangdoctor demo
    """
    require_linux("demo")
    from hangdoctor.api import observing, saving
    from hangdoctor.demo import hung_job

    with hung_job() as pid, terminal.progress_bar("sampling") as on_progress:
        warn(f"Started a job that hangs. Running: hangdoctor attach {pid}\n")
        capture = observing.observe([pid], observing.Options(deadline_s=240), on_progress=on_progress)
    Form().print(saving.diagnose_and_save(capture, saving.Privacy(), ".", warn).owners)


def check(json: options.Json = False) -> None:
    """Test whether attach can work here, and show how to fix what is missing. Exits 1 if stacks cannot be read.

    Example: hangdoctor check
    """
    require_linux("check")
    from hangdoctor.api import observing

    results = observing.check()
    ready = all(result.passed for result in results if result.needed)
    if json:
        show_text(json_module.dumps({"ready": ready, "checks": [result._asdict() for result in results]}))
    else:
        for result in results:
            failed = ("MISSING", "bold red") if result.needed else ("limited", "yellow")
            label, style = ("ok", "green") if result.passed else failed
            show(screen.labelled(label, f"{result.name}: {result.detail}", terminal.width(sys.stdout), style))
            if result.remedy:
                show([[(" " * 10 + result.remedy, "cyan")]])
    raise Exit(0 if ready else 1)


def collect(request: str) -> None:
    """The part of `attach --slurm`, `--hosts` and `--pods` that runs on each host."""
    require_linux("collect")
    from hangdoctor.cluster import collector

    collector.collect(request)
