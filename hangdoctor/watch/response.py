"""What is done about a hang: the bundle, the summary and the user's command."""

import contextlib
import os
import signal
import subprocess
import sys
import time

from hangdoctor.api import saving
from hangdoctor.model import Capture, Verdict
from hangdoctor.report import screen, terminal, wording
from hangdoctor.watch.settings import Settings


def _write(fd: int, text: str) -> None:
    """A full disk or a closed pipe must not end the watch."""
    data = text.encode(errors="backslashreplace")
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(fd, data) :]


def say(text: str) -> None:
    _write(2, f"hangdoctor {time.strftime('%H:%M:%S')}: {wording.visible(text)}\n")


class Responder:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._written: list[str] = []

    def report(self, capture: Capture) -> Verdict:
        settings = self._settings
        privacy = saving.Privacy(settings.anonymize, settings.logs, settings.source)
        diagnosis = saving.diagnose_and_save(capture, privacy, os.path.join(settings.output_dir, ""), say)
        capture, verdict = diagnosis.capture, diagnosis.verdict
        _write(2, "\n" + screen.plain(screen.report(verdict, capture, terminal.width(sys.stderr))))
        if settings.json:
            _write(1, wording.as_json(verdict) + "\n")
        if verdict.bundle:
            self._written.append(verdict.bundle)
        # Only bundles that this watchdog wrote are ever deleted.
        while settings.keep and len(self._written) > settings.keep:
            with contextlib.suppress(OSError):
                os.unlink(self._written.pop(0))
        if settings.command:
            self._run(settings.command, verdict)
        return verdict

    def _run(self, command: str, verdict: Verdict) -> None:
        culprit = verdict.culprit
        brief = Verdict(
            state=verdict.state,
            summary=verdict.summary[:1000],
            cause=verdict.cause,
            culprit=culprit,
            confidence=verdict.confidence,
            waits_in=verdict.waits_in,
            proven=verdict.proven,
            stalled_s=verdict.stalled_s,
            bundle=verdict.bundle,
        )
        whole = wording.as_json(verdict)
        facts = {
            "BUNDLE": verdict.bundle and os.path.abspath(verdict.bundle),
            "STATE": verdict.state,
            "CAUSE": verdict.cause,
            "CONFIDENCE": verdict.confidence,
            "SUMMARY": brief.summary,
            "HOST": culprit.host,
            "RANK": culprit.rank,
            "PID": culprit.pid,
            # Linux takes at most 128 KiB in one variable.
            "VERDICT": whole if len(whole) < 100_000 else wording.as_json(brief),
        }
        variables = {
            f"HANGDOCTOR_{name}": "" if value is None else wording.visible(str(value)) for name, value in facts.items()
        }
        try:
            child = subprocess.Popen(
                command,
                shell=True,
                stdin=subprocess.DEVNULL,
                stdout=2,
                env=os.environ | variables,
                start_new_session=True,
            )
        except OSError as error:
            say(f"--exec did not start: {error.strerror}")
            return
        try:
            if status := child.wait(self._settings.command_limit_s):
                say(f"--exec ended with status {status}")
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)
            say(f"--exec was ended after {self._settings.command_limit_s:g} s")
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(1)
