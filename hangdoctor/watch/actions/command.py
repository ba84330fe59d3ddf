"""Runs the user's `--exec` command. The job's text reaches it in variables alone."""

import contextlib
import os
import signal
import subprocess
import threading
from typing import IO

from msgspec.structs import replace

from hangdoctor.model import Verdict
from hangdoctor.phrases import shortened
from hangdoctor.report.render import shared_lines
from hangdoctor.watch import output
from hangdoctor.watch.guard import signalled_if_we_die

# Linux takes at most 128 KiB in one variable.
_MOST_BYTES = 100_000


def variables(verdict: Verdict) -> dict[str, str]:
    summary, culprit, whole = shortened(verdict.summary, 1000), verdict.culprit, shared_lines.as_json(verdict)
    if len(whole) > _MOST_BYTES:
        lists = {name: () for name in verdict.__struct_fields__ if isinstance(getattr(verdict, name), tuple)}
        whole = shared_lines.as_json(replace(verdict, summary=summary, lateness=None, **lists))
    facts = {
        "BUNDLE": verdict.bundle and os.path.abspath(verdict.bundle),
        "STATE": verdict.state,
        "CAUSE": verdict.cause,
        "CONFIDENCE": verdict.confidence,
        "FINGERPRINT": verdict.fingerprint,
        "SUMMARY": summary,
        "HOST": culprit.host,
        "RANK": culprit.rank,
        "PID": culprit.pid,
        "VERDICT": whole,
    }
    return {
        f"HANGDOCTOR_{name}": "" if value is None else shared_lines.visible(str(value)) for name, value in facts.items()
    }


def _relay(pipe: IO[bytes]) -> None:
    with pipe:
        while data := os.read(pipe.fileno(), 1 << 16):
            output.write(output.STDERR, data.decode(errors="backslashreplace"))


def run(command: str, verdict: Verdict, limit_s: float) -> str | None:
    """Run the command, and return how it failed, if it did. It does not outlive a watchdog that dies meanwhile."""
    # On a stderr that nobody drains, the command would block at its first `echo`.
    target = output.STDERR if output.is_flowing(output.STDERR) else subprocess.PIPE
    try:
        child = subprocess.Popen(
            command,
            shell=True,
            stdin=subprocess.DEVNULL,
            stdout=target,
            stderr=subprocess.STDOUT,
            env=os.environ | variables(verdict),
            start_new_session=True,
        )
    except OSError as error:
        return f"did not start: {error.strerror}"
    if child.stdout:
        threading.Thread(target=_relay, args=(child.stdout,), daemon=True).start()
    with signalled_if_we_die(-child.pid, signal.SIGKILL):
        try:
            return f"exited with status {status}" if (status := child.wait(limit_s)) else None
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(1)
            return f"was killed after {limit_s:g} s (--exec-timeout)"
