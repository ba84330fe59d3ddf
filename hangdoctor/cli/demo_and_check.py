"""demo and check."""

import json as json_module
import sys

from typer import Exit

from hangdoctor.cli import options
from hangdoctor.cli.output import Form, show, show_text, warn
from hangdoctor.report.render import screen, terminal
from hangdoctor.system.linux_only import require_linux


def demo() -> None:
    """Diagnose a small job that really hangs. Its bundle is left in this folder.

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
    """Test what attach needs, and say how to get what is missing. Exits 1 if stacks cannot be read.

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
