"""The commands, and the one place where errors become messages. Each command imports only what it needs."""

import contextlib
import os
import sys

from hangdoctor.cli.attach_request import AttachRequest
from hangdoctor.cli.early_parser import EarlyParser
from hangdoctor.errors import HangdoctorError, UsageError
from hangdoctor.system.linux_only import on_linux, require_linux


def _fix_streams() -> None:
    """Open each standard stream that is closed, since the next file to be opened would take its descriptor."""
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.open(os.devnull, os.O_RDWR), "w" if fd else "r"))  # noqa: SIM115
        elif fd:
            with contextlib.suppress(AttributeError):
                getattr(sys, name).reconfigure(errors="backslashreplace")


def _attach(request: AttachRequest) -> None:
    require_linux("attach")
    from hangdoctor.cli import attaching

    attaching.attach(request)


def _attach_early(arguments: list[str]) -> None:
    """Run `attach` and exit, with no import of typer in this process. Return if typer has something to print."""
    try:
        parser = EarlyParser(arguments)
    except OSError:
        return
    from hangdoctor.api import observing
    from hangdoctor.cli import attaching

    with observing.workers_forked():
        if request := parser.request():
            attaching.attach(request)


def _run_command() -> None:
    if sys.argv[1:2] == ["attach"] and on_linux():
        _attach_early(sys.argv[2:])
    from hangdoctor.cli.commands import app

    app(prog_name="hangdoctor", obj=_attach)


def _fail(message: str, code: int = 1) -> None:
    from hangdoctor.cli.output import warn

    warn(message)
    sys.exit(code)


def main() -> None:
    _fix_streams()
    try:
        _run_command()
    except HangdoctorError as error:
        _fail(str(error), 2 if isinstance(error, UsageError) else 1)
    except MemoryError:
        _fail("There is not enough memory for this input. Give fewer or smaller files, or use a larger machine.")
    except Exception as error:
        if os.environ.get("HANGDOCTOR_DEBUG"):
            raise
        _fail(f"An unexpected error: {error!r}. Please run again with HANGDOCTOR_DEBUG=1 and report the traceback.")
