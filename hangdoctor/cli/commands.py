"""The list of commands, for typer."""

from typing import Annotated

import typer

from hangdoctor.cli.attach_command import attach
from hangdoctor.cli.diagnosing import analyze, check, collect, demo, scan
from hangdoctor.cli.watching import run, watch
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
