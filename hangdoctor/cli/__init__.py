"""The commands, and the one place where errors become messages."""

import contextlib
import os
import sys
from typing import Annotated

import typer

from hangdoctor.cli.diagnosing import analyze, attach, check, collect, demo, scan
from hangdoctor.cli.output import warn
from hangdoctor.cli.watching import run, watch
from hangdoctor.errors import HangdoctorError, UsageError
from hangdoctor.version import __version__

app = typer.Typer(
    help="Find out why a GPU job is stuck, without disturbing it.",
    epilog=(
        "Example: hangdoctor attach 21090\n\n"
        "Exit codes: 0 progressing or idle, 3 hung, 4 slow, 5 unknown, 1 hangdoctor failed, 2 wrong usage."
    ),
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (attach, analyze, scan, watch, demo, check):
    app.command()(command)
app.command(context_settings={"allow_interspersed_args": False})(run)
app.command(hidden=True)(collect)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"hangdoctor {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def _fix_streams() -> None:
    """Open each standard stream that is closed, since the next file to be opened would take its descriptor."""
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.open(os.devnull, os.O_RDWR), "w" if fd else "r"))  # noqa: SIM115
        elif fd:
            with contextlib.suppress(AttributeError):
                getattr(sys, name).reconfigure(errors="backslashreplace")


def main() -> None:
    _fix_streams()
    try:
        app(prog_name="hangdoctor")
    except HangdoctorError as error:
        warn(str(error))
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except MemoryError:
        warn("There is not enough memory for this input. Give fewer or smaller files, or use a larger machine.")
        sys.exit(1)
    except Exception as error:
        if os.environ.get("HANGDOCTOR_DEBUG"):
            raise
        warn(f"An unexpected error: {error!r}. Please run again with HANGDOCTOR_DEBUG=1 and report the traceback.")
        sys.exit(1)
