"""The child that runs probes. It announces each operation, so that the parent knows which one never came back."""

import gc
import os
import pickle
from typing import NamedTuple

from hangdoctor.system.libc import die_with_parent, name_process


class Operation(NamedTuple):
    """Announces an operation that may block."""

    name: str
    patience: float = 1.0
    """A multiple of the usual time limit."""


class Done(NamedTuple):
    error: str | None = None


def serve(parent: int, name: str, module: str) -> None:
    die_with_parent()
    if os.getppid() != parent:
        return
    name_process(name)
    # What is imported stays to the end, so the collector need never look at it.
    gc.disable()
    __import__(module)
    gc.freeze()
    gc.enable()
    # A driver library may print, so the replies move off standard output.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def send(message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        replies.write(len(data).to_bytes(4, "little") + data)
        replies.flush()

    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        probe, arguments = pickle.load(requests)
        try:
            for message in probe(*arguments):
                send(message)
        except Exception as error:  # whatever a sick process provokes costs this probe alone
            send(Done(f"{type(error).__name__}: {error}"))
        else:
            send(Done())
