"""Starts the collectors over ssh, through ClusterShell."""

import logging
import shlex
import time
from collections.abc import Mapping
from typing import Any

from hangdoctor.cluster.launchers import CHUNK_BYTES, MOST_LINE_BYTES, POLL_S, Command, Listener, allow_many_files


class _SshInput:
    """Hands ClusterShell a piece at a time. It would copy all that is left after each write, for each host (1.9)."""

    def __init__(self, worker: Any, data: bytes) -> None:
        self._worker, self._rest, self._unwritten = worker, memoryview(data), 0

    def written(self, size: int) -> None:
        self._unwritten -= size
        if not self._unwritten and self._rest:
            piece, self._rest = self._rest[:CHUNK_BYTES], self._rest[CHUNK_BYTES:]
            self._unwritten, is_last = len(piece), not self._rest
            # This may call `written` before it returns.
            self._worker.write(bytes(piece))
            if is_last:
                self._worker.set_write_eof()


def launch(commands: Mapping[str, Command], listener: Listener, until: float) -> None:
    from ClusterShell.Event import EventHandler
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet
    from ClusterShell.Task import task_self, task_terminate

    def on_read(worker: Any, node: str, stream: str, line: bytes) -> None:
        listener.line(node, line[:MOST_LINE_BYTES].decode(errors="replace"))

    inputs: dict[str, _SshInput] = {}
    handler = EventHandler()
    handler.ev_read, handler.ev_hup = on_read, lambda worker, node, status: listener.ended(node, status)
    handler.ev_written = lambda worker, node, stream, size: inputs[node].written(size)
    handler.ev_timer = lambda timer: task_self().abort() if listener.given_up else None
    # ClusterShell warns of each ssh that ends before its input does, which the gap explains better.
    logging.getLogger("ClusterShell").setLevel(logging.ERROR)
    allow_many_files()
    task, left_s = task_self(), max(0.1, until - time.monotonic())
    try:
        # All hosts sample the same window, so all are started at once.
        task.set_info("fanout", len(commands))
        task.set_info("connect_timeout", max(1, min(10, int(left_s) - 1)))
        task.set_default("stdout_msgtree", False)
        task.set_default("auto_tree", False)
        for host, (words, stdin) in commands.items():
            line, node = " ".join(map(_for_shell, words)), NodeSet(host, resolver=RESOLVER_NOGROUP)
            worker = task.shell(line, nodes=node, handler=handler, timeout=left_s, stdin=bool(stdin))
            inputs[host] = _SshInput(worker, stdin)
            inputs[host].written(0)
        task.timer(POLL_S, handler, interval=POLL_S, autoclose=True)
        task.resume()
    finally:
        task_terminate()


def _for_shell(word: str) -> str:
    """Return the word in quotes, but for a leading ~/, which means the home on that host."""
    return "~/" + shlex.quote(word[2:]) if word.startswith("~/") else shlex.quote(word)
