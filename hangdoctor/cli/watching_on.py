"""What `attach` shows while it watches on, and how it is told to stop."""

import contextlib
import gc
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from hangdoctor.api.patience import Onlooker
from hangdoctor.cli.output import warn
from hangdoctor.errors import HangdoctorError
from hangdoctor.model import Capture
from hangdoctor.phrases import duration
from hangdoctor.report.render import screen, terminal

if TYPE_CHECKING:
    from hangdoctor.api.saving import Privacy


class Terminal(Onlooker):
    """Writes to standard error. What it sets up is undone by `cleanup`."""

    def __init__(self, cleanup: contextlib.ExitStack, privacy: "Privacy") -> None:
        self._cleanup, self._privacy = cleanup, privacy
        self._move_bar: Callable[[int, int], None] = lambda done, total: None

    def begins(self, so_far: Capture, longest_s: float) -> None:
        from hangdoctor.api import saving

        # __main__ turns the garbage collector off, for an attach that ends within seconds.
        gc.enable()
        # `timeout 30 hangdoctor attach`, or a connection that drops, must not cost the bundle.
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, signal.default_int_handler)
                self._cleanup.callback(signal.signal, number, signal.SIG_DFL)
        verdict = saving.diagnose_redacted(so_far, self._privacy).verdict
        with contextlib.suppress(OSError):
            terminal.show(screen.so_far(verdict, terminal.width(sys.stderr)), sys.stderr)
        warn(f"Watching for up to {duration(longest_s)} more to be sure. Press Ctrl-C to get the report now.")
        self._move_bar = self._cleanup.enter_context(terminal.progress_bar("seconds watched"))

    def goes_on(self, watched_s: float, longest_s: float) -> None:
        self._move_bar(int(watched_s), round(longest_s))

    def fails(self, error: HangdoctorError) -> None:
        warn(f"The job can no longer be read, so the report shows what was seen before. {error.problem}")
