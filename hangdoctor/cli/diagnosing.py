"""The commands that report once and end: all but attach, watch and run."""

import json as json_module
import os
import sys
from typing import Annotated

from typer import Argument, Exit, Option

from hangdoctor.api import loading
from hangdoctor.cli import options
from hangdoctor.cli.output import Form, show, show_text, warn
from hangdoctor.model import EXIT_CODES
from hangdoctor.report.render import screen, shared_lines, terminal
from hangdoctor.system.linux_only import require_linux

_WORST_FIRST = ("hung", "slow", "unknown", "progressing", "idle")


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
    """Test whether attach works here. It shows how to fix what is missing, and exits 1 if stacks cannot be read.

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
