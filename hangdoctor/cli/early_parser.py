"""Parses the arguments of `attach` in a forked child, while the main process imports the readers.

typer 0.31 loads pydantic to parse anything, which takes as long as reading a dozen processes.
"""

import contextlib
import os
import pickle
import sys

from hangdoctor.cli.attach_request import AttachRequest


def _parse_into(pipe: int, arguments: list[str]) -> None:
    # Help and usage errors are printed by the main process, which parses again if it gets no request.
    silence = os.open(os.devnull, os.O_WRONLY)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(silence, stream.fileno())

    import typer

    from hangdoctor.cli.attach_command import attach

    def send(request: AttachRequest) -> None:
        with open(pipe, "wb") as file:
            pickle.dump(request, file)

    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.command()(attach)
    app(arguments, obj=send)


class EarlyParser:
    def __init__(self, arguments: list[str]) -> None:
        self._answer, pipe = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                _parse_into(pipe, arguments)
            finally:
                os._exit(0)
        os.close(pipe)

    def request(self) -> AttachRequest | None:
        """Wait for the child, and return its request. Return None if the arguments are wrong, or ask for help."""
        with open(self._answer, "rb") as file:
            data = file.read()
        with contextlib.suppress(ChildProcessError):  # SIGCHLD is ignored, so the kernel collects the child
            os.waitpid(self._pid, 0)
        return pickle.loads(data) if data else None
