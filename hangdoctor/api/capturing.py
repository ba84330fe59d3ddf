"""The public `capture`, which can be imported where it cannot run."""

import contextlib
import math

from hangdoctor.errors import UsageError
from hangdoctor.model import DEFAULT_TIMEOUT_S, Capture
from hangdoctor.redact import Privacy, redacted
from hangdoctor.system.linux_only import require_linux


def capture(
    *pids: int,
    window: float | None = None,
    timeout: float = DEFAULT_TIMEOUT_S,
    deadline: float | None = None,
    pause: bool = False,
    ask_nccl: bool = False,
) -> Capture:
    """Watch the job that these processes belong to. Secrets of known forms are removed.

    With no `window`, it returns after 3 s if it knows by then, and otherwise watches on for up to `timeout` seconds.
    """
    require_linux("capture()")
    from hangdoctor.api.inquiring import Inquirer
    from hangdoctor.api.observing import KeptWorkers, Options, observe, within_memory
    from hangdoctor.api.patience import DEFAULT_WINDOW_S, LocalSource, Patience, watch_until_known

    if not pids or not all(isinstance(pid, int) for pid in pids):
        raise UsageError("capture() needs the PID of at least one of the job's processes.", "Call it as capture(1234).")
    patience = Patience(timeout, watches_on=window is None)
    options = within_memory(Options(DEFAULT_WINDOW_S if window is None else window, deadline, pause, ask_nccl), pids)
    with contextlib.closing(KeptWorkers()) as kept:
        first = observe(pids, patience.first_options(options), kept=kept)
        watched = watch_until_known(first, LocalSource(first, kept), options, patience)
    return redacted(Inquirer(until=patience.began + (deadline or math.inf)).completed(watched), Privacy())
