"""Reading a live job needs Linux. Reading bundles and pastes does not, so import Linux's modules after this check."""

import sys

from hangdoctor.errors import TargetError

_NAMES = {"darwin": "macOS", "win32": "Windows"}


def on_linux() -> bool:
    return sys.platform == "linux"


def require_linux(what: str) -> None:
    if not on_linux():
        raise TargetError(
            f"{what} needs Linux, and this is {_NAMES.get(sys.platform, sys.platform)}.",
            "Run it on the job's machine. `hangdoctor analyze` works here, on a bundle or on pasted dumps and logs.",
        )
