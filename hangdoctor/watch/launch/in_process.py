"""The watchdog, started from the job's own code."""

import contextlib
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator

import msgspec

from hangdoctor.errors import UsageError
from hangdoctor.system.linux_only import require_linux
from hangdoctor.watch import spawning
from hangdoctor.watch.policy.settings import DEFAULT_KILL_GRACE_S, Settings, is_auto, seconds, timeout_seconds
from hangdoctor.watch.spawning import BEATS, ENDING, FAILED, JOB, OUTCOME, PAUSES, PHASE, WAITED_FOR, Phase

# Python starts in a hundredth of a second, unless its files are on a slow mount.
_MOST_START_S = 10.0


def _await_name(watcher: "subprocess.Popen[bytes]") -> None:
    """Wait until the watcher has its name. A capture would take it for a process of the job until then."""
    from hangdoctor.system import procfs

    until = time.monotonic() + _MOST_START_S
    while watcher.poll() is None and time.monotonic() < until:
        stat = procfs.stat(watcher.pid)
        if stat is None or stat.name == spawning.WATCHER_NAME:
            return
        time.sleep(0.002)


class Watchdog:
    """Watches this job from a process of its own, and writes a bundle if it makes no progress for `timeout`.

    Until the first `beat()`, progress is judged as `hangdoctor attach` does; from then on, by the beats.
    `timeout="auto"` learns the job's rhythm.
    """

    def __init__(
        self,
        timeout: float | str = 300,
        *,
        grace: float | str = 0,
        output_dir: str | os.PathLike[str] = ".",
        kill: bool = False,
        kill_grace: float | str = DEFAULT_KILL_GRACE_S,
        exec: str | None = None,
        keep: int | None = None,
    ) -> None:
        given = {
            "timeout_s": timeout_seconds(timeout, "timeout"),
            "learns": is_auto(timeout),
            "grace_s": seconds(grace, "grace"),
            "output_dir": os.path.abspath(output_dir),
            "kill": kill,
            "kill_grace_s": seconds(kill_grace, "kill_grace"),
            "command": exec,
            "keep": keep,
        }
        # A wrong argument would otherwise end the watcher, in its own process, and the job would run unwatched.
        try:
            self._settings = msgspec.convert(given, Settings, strict=False)
        except msgspec.ValidationError as error:
            problem = str(error).replace("$.command", "exec").replace("$.", "")
            remedy = "kill is True or False, exec a string and keep a number."
            raise UsageError(f"Watchdog has a wrong argument: {problem}.", remedy) from None
        self._reset()

    def _reset(self) -> None:
        self._cells = memoryview(bytearray(spawning.CELL_BYTES)).cast("q")
        self._watcher: subprocess.Popen[bytes] | None = None
        self._pausing = threading.Lock()

    # Trainers pickle their callbacks to send them to other ranks. A copy is a watchdog that has not been started.
    def __getstate__(self) -> Settings:
        return self._settings

    def __setstate__(self, settings: Settings) -> None:
        self._settings = settings
        self._reset()

    def start(self) -> None:
        require_linux("Watchdog")
        if self._watcher:
            raise UsageError("This Watchdog has been started already.", "Call stop() first, or make another.")
        fd = spawning.shared_file(msgspec.json.encode(self._settings))
        cells, _ = spawning.open_cells(fd)
        cells[JOB], cells[PAUSES] = os.getpid(), self._cells[PAUSES]
        command = spawning.python_command("hangdoctor.watch.launch.watcher_main", str(fd))
        try:
            self._watcher = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, pass_fds=[fd], start_new_session=True
            )
        finally:
            os.close(fd)
        self._cells = cells
        _await_name(self._watcher)
        if spawning.must_allow_ptrace():
            from hangdoctor.watch.launch.job_site.sitecustomize import allow_reading_by

            allow_reading_by(self._watcher.pid)

    def stop(self) -> None:
        watcher, self._watcher = self._watcher, None
        # A forked worker has a copy of this object.
        if watcher is None or self._cells[JOB] != os.getpid():
            return
        if self._cells[PHASE] != Phase.WATCHING:
            # The watcher must finish its bundle, its command or its kill.
            self._leave(watcher, ENDING)
        elif watcher.poll():
            print(
                f"hangdoctor: the watchdog's process had died early, with status {watcher.returncode}", file=sys.stderr
            )
        else:
            watcher.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                watcher.wait(2)

    def _leave(self, watcher: "subprocess.Popen[bytes]", outcome: int) -> None:
        """Tell the watcher to stop watching, and to end by itself."""
        self._cells[OUTCOME] = outcome
        threading.Thread(target=watcher.wait, daemon=True).start()
        self._reset()

    def __enter__(self) -> "Watchdog":
        self.start()
        return self

    def __exit__(self, kind: type[BaseException] | None = None, *_: object) -> None:
        has_failed = kind is not None and issubclass(kind, Exception)
        is_watched = self._cells[JOB] == os.getpid() and self._cells[WAITED_FOR]
        if has_failed and is_watched and self._watcher:
            # The error may be a collective's timeout, so the watcher reads the logs if the job now ends.
            self._leave(self._watcher, FAILED)
        self.stop()

    def beat(self) -> None:
        """Say that the job has advanced. It makes no system call."""
        self._cells[BEATS] += 1

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Pause the watch, for a long phase with no beats. The timeout starts anew after the block."""
        with self._pausing:
            self._cells[PAUSES] += 1
        try:
            yield
        finally:
            with self._pausing:
                self._cells[PAUSES] -= 1
