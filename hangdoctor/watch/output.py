"""The watchdog's own output. Its streams are the job's, so one may be a full pipe or a file on a hung mount."""

import atexit
import collections
import contextlib
import fcntl
import functools
import os
import stat
import termios
import threading
import time

STDOUT, STDERR = 1, 2

_PATIENCE_S = 1.0
_MOST_WAITING_BYTES = 16 << 20
# A program reads the verdicts on stdout, and may be busy for a while.
_LAST_WAIT_S = {STDOUT: 30.0, STDERR: 2.0}


class _Stream:
    """Writes on a thread of its own. O_NONBLOCK is no option, since the job's descriptor would get it too."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._waiting: collections.deque[bytes] = collections.deque()
        self._changed = threading.Condition()
        threading.Thread(target=self._write_all, daemon=True).start()
        atexit.register(self.flush, _LAST_WAIT_S[fd])

    def _write_all(self) -> None:
        while True:
            with self._changed:
                data = self._changed.wait_for(lambda: self._waiting)[0]
            with contextlib.suppress(OSError):  # a full disk or a closed pipe must not end the watch
                while data:
                    data = data[os.write(self._fd, data) :]
            with self._changed:
                self._waiting.popleft()
                self._changed.notify_all()

    def flush(self, limit_s: float) -> bool:
        """Return whether all has been written within the limit."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._waiting, limit_s)

    def write(self, data: bytes) -> None:
        with self._changed:
            is_blocked = bool(self._waiting)
            if sum(map(len, self._waiting)) < _MOST_WAITING_BYTES:
                self._waiting.append(data)
                self._changed.notify_all()
        if not is_blocked:
            self.flush(_PATIENCE_S)


_stream = functools.cache(_Stream)


def write(fd: int, text: str) -> None:
    """Write the text, waiting a second at most. What a blocked stream does not take is written later, in order."""
    _stream(fd).write(text.encode(errors="backslashreplace"))


def log(sentence: str) -> None:
    write(STDERR, f"hangdoctor {time.strftime('%H:%M:%S')}: {sentence}\n")


def _has_unread_bytes(fd: int) -> bool:
    with contextlib.suppress(OSError):
        return stat.S_ISFIFO(os.fstat(fd).st_mode) and any(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)))
    return False


def is_flowing(fd: int) -> bool:
    """Return whether all that was written to the stream has been taken from it, now or within a second."""
    until = time.monotonic() + _PATIENCE_S
    if not _stream(fd).flush(_PATIENCE_S):
        return False
    while _has_unread_bytes(fd):
        if time.monotonic() > until:
            return False
        time.sleep(0.02)
    return True
