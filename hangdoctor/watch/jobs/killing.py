"""Ends processes on this host, and gives them time to save. Each is named in the log before it gets a signal."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence

from hangdoctor.errors import TargetError
from hangdoctor.knowledge.thresholds import MOST_SAVING_S
from hangdoctor.observe.job.discovery import Member
from hangdoctor.observe.job.process_kinds import Launcher
from hangdoctor.phrases import duration
from hangdoctor.system import procfs
from hangdoctor.system.procfs import Stat
from hangdoctor.watch.guard import signalled_if_we_die
from hangdoctor.watch.jobs.membership import is_alive
from hangdoctor.watch.jobs.writes import Writes

_POLL_S = 0.05
_AFTER_SIGKILL_S = 1.0
# A launcher sends its own SIGKILL once it is told to end or a rank has ended: torchrun (2.13) after 30 s, and Open
# MPI's (4.1) after 1 s. torchrun also serves the ranks' store, which a save may need, so it is paused only late.
_PAUSE_PYTHON_LAUNCHER_AFTER_S = 25.0
_LOADER_WORKER = "pt_data_worker"


def _catches_sigterm(pid: int) -> bool:
    caught = int(procfs.fields(f"/proc/{pid}/status").get("SigCgt", "0"), 16)
    return bool(caught >> (signal.SIGTERM - 1) & 1)


class _Victims:
    def __init__(self, processes: Callable[[], list[Stat]], say: Callable[[str], None]) -> None:
        self._processes, self._say = processes, say
        self.refused = set[int]()

    def left(self) -> list[Stat]:
        # `hangdoctor run` is spared: it ends with its job, and has an exit status to give.
        victims = (stat for stat in self._processes() if stat.name != "hangdoctor-run" and stat.pid not in self.refused)
        # Parents come first, so that a script does not go on to its next line.
        return sorted(victims, key=lambda stat: (stat.started, stat.pid))

    def send(self, number: signal.Signals, victims: list[Stat]) -> None:
        for victim in victims:
            self._say(f"{number.name} to pid {victim.pid} ({victim.name})")
        for victim in victims:
            try:
                if is_alive(Member(victim.pid, victim.started)):
                    os.kill(victim.pid, number)
            except ProcessLookupError:
                pass
            except PermissionError:
                self.refused.add(victim.pid)


@contextlib.contextmanager
def _paused(pid: int) -> Iterator[None]:
    with signalled_if_we_die(pid, signal.SIGCONT):
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGSTOP)
        yield
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGCONT)


class _LauncherPauser(contextlib.ExitStack):
    """Keeps launchers from killing the ranks that are still saving."""

    def __init__(self, launchers: Sequence[Launcher], say: Callable[[str], None]) -> None:
        super().__init__()
        self._say, self._began = say, time.monotonic()
        self._pids = {launcher.pid for launcher in launchers}
        self._running = list(launchers)

    def update(self, left: list[Stat]) -> None:
        with_ranks = {stat.parent for stat in left if stat.pid not in self._pids} & self._pids
        if not with_ranks:
            self.close()
        is_late = time.monotonic() - self._began >= _PAUSE_PYTHON_LAUNCHER_AFTER_S
        for launcher in list(self._running):
            if launcher.pid in with_ranks and (is_late or not launcher.is_python):
                self._say(f"pausing the launcher, pid {launcher.pid}, so that it does not kill ranks that are saving")
                self._running.remove(launcher)
                self.enter_context(_paused(launcher.pid))


def _needed_for_saving(victims: list[Stat]) -> list[Stat]:
    """Return the DataLoader workers of processes that handle SIGTERM. Their death would interrupt the handler."""
    pids = {victim.pid for victim in victims}
    workers = (victim for victim in victims if victim.name == _LOADER_WORKER and victim.parent in pids)
    return [worker for worker in workers if _catches_sigterm(worker.parent)]


def _ask_to_end(victims: _Victims, launchers: _LauncherPauser, grace_s: float, say: Callable[[str], None]) -> None:
    """Send SIGTERM, and return when the processes have ended or their time is up."""
    left = victims.left()
    writes, workers = Writes([stat.pid for stat in left]), _needed_for_saving(left)
    launchers.update(left)
    victims.send(signal.SIGTERM, [stat for stat in left if stat not in workers])
    grace_ends, is_extended = time.monotonic() + grace_s, False
    while grace_s and (left := victims.left()):
        pids = {stat.pid for stat in left}
        victims.send(signal.SIGTERM, [worker for worker in workers if worker.pid in pids and worker.parent not in pids])
        workers = [worker for worker in workers if worker.parent in pids]
        launchers.update(left)
        is_writing, overtime_s = writes.is_saving(pids), time.monotonic() - grace_ends
        if overtime_s >= (MOST_SAVING_S if is_writing else 0):
            return
        if overtime_s >= 0 and not is_extended:
            say(f"the job is still writing, so it gets up to {duration(MOST_SAVING_S)} more")
            is_extended = True
        time.sleep(_POLL_S)


def end(
    processes: Callable[[], list[Stat]], launchers: Sequence[Launcher], grace_s: float, say: Callable[[str], None]
) -> None:
    victims = _Victims(processes, say)
    with _LauncherPauser(launchers, say) as held:
        _ask_to_end(victims, held, grace_s, say)
        # The second pass is for what was forked during the first.
        for _ in range(2):
            victims.send(signal.SIGKILL, victims.left())
            until = time.monotonic() + _AFTER_SIGKILL_S
            while victims.left() and time.monotonic() < until:
                time.sleep(_POLL_S)
    if victims.refused:
        pids = ", ".join(map(str, sorted(victims.refused)))
        raise TargetError(f"You do not have permission to end pid {pids}.", "Run the watchdog as the job's owner.")
