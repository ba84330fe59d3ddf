"""Ends processes on this host. Each is named in the log before it gets a signal."""

import os
import signal
import time
from collections.abc import Callable

from hangdoctor.errors import TargetError
from hangdoctor.observe.job.discovery import Member
from hangdoctor.system.procfs import Stat
from hangdoctor.watch.membership import is_alive

# The last round is for what was forked during the one before.
_ROUNDS = ((signal.SIGTERM, 5), (signal.SIGKILL, 1), (signal.SIGKILL, 1))


def end(processes: Callable[[], list[Stat]], say: Callable[[str], None]) -> None:
    refused = set[int]()

    def left() -> list[Stat]:
        # `hangdoctor run` ends with its job, and has an exit status to give.
        found = (each for each in processes() if each.name != "hangdoctor-run" and each.pid not in refused)
        # Parents come first, so that a script does not go on to its next line.
        return sorted(found, key=lambda each: (each.started, each.pid))

    for number, wait_s in _ROUNDS:
        victims = left()
        for each in victims:
            say(f"{number.name} to pid {each.pid} ({each.name})")
        for each in victims:
            try:
                if is_alive(Member(each.pid, each.started)):
                    os.kill(each.pid, number)
            except ProcessLookupError:
                pass
            except PermissionError:
                refused.add(each.pid)
        until = time.monotonic() + wait_s
        while left() and time.monotonic() < until:
            time.sleep(0.05)
    if refused:
        pids = ", ".join(map(str, sorted(refused)))
        raise TargetError(f"There is no right to end pid {pids}.", "Run the watchdog as the job's owner.")
