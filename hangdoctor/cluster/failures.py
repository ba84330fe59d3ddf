"""Why a host gave no capture."""

import re
from collections.abc import Sequence

from hangdoctor.cluster.protocol import Reply
from hangdoctor.model import Gap
from hangdoctor.version import __version__

_CANNOT_RUN = re.compile(r"not found|no such file|permission denied|exec format error", re.I)
_BROKEN_INSTALLATION = re.compile(r"No module named|ImportError|Fatal Python error")
_SHELL_CANNOT_RUN = (126, 127)


def is_missing(reply: Reply, words: Sequence[str]) -> bool:
    """Return whether the host was reached and could not run this command.

    A launcher also says "not found" of a pod, and "no such file" of a key, so the line has to name the program.
    """
    if reply.hello or reply.error or reply.status is None:
        return False
    if not reply.other_lines:
        return reply.status in _SHELL_CANNOT_RUN
    # The host's shell has put its own home in the place of ~.
    programs = "|".join(re.escape(word).replace(r"\~/", r"\S*/") for word in words if not word.startswith("-"))
    naming = [line for line in reply.other_lines if re.search(rf"(?<![\w.-])({programs})(?![\w./-])", line)]
    cannot_run = any(reply.status in _SHELL_CANNOT_RUN or _CANNOT_RUN.search(line) for line in naming)
    return cannot_run or any(map(_BROKEN_INSTALLATION.search, reply.other_lines))


def ending(reply: Reply) -> str:
    silence = "no answer by the deadline" if reply.status is None else f"its launcher ended with status {reply.status}"
    return silence + (f" ({reply.other_output})" if reply.other_output else "")


def whole_host(host: str | None) -> str:
    """Return the `what` of a gap for a host that gave nothing."""
    return f"host {host}"


def gap(host: str, reply: Reply, words: Sequence[str]) -> Gap:
    what = whole_host(host)
    if reply.hello and not reply.compatible:
        why = f"it has hangdoctor {reply.hello.version}, and this is {__version__}"
        return Gap("mismatch", what, why, host, remedy="install the same version everywhere")
    if reply.error:
        return Gap("failed", what, reply.error, host, remedy=None if reply.hello else "install hangdoctor there")
    if is_missing(reply, words):
        why = f"hangdoctor was not found there ({reply.other_output or f'status {reply.status}'})"
        return Gap("unreachable", what, why, host, remedy="give its path with --remote-command")
    if reply.hello:
        why = "its reply stopped half-way" if reply.pieces else "it started to answer, but sent no data"
        return Gap("stalled", what, f"{why}: {ending(reply)}" if reply.status else why, host)
    return Gap("unreachable", what, ending(reply), host)
