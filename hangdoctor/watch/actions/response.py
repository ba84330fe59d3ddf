"""What is done about a hang: the bundle, the summary and the user's command."""

import contextlib
import os
import signal
import sys
import threading
import urllib.parse
from collections.abc import Callable
from typing import TYPE_CHECKING

from hangdoctor.api import saving
from hangdoctor.model import Capture, Verdict
from hangdoctor.report.render import screen, shared_lines, terminal
from hangdoctor.watch import output
from hangdoctor.watch.actions import command
from hangdoctor.watch.policy.decisions import Status
from hangdoctor.watch.policy.settings import Settings

if TYPE_CHECKING:
    from hangdoctor.watch.actions.metrics import MetricsFile

_LEAST_SECRET_PATH = 16


def say(text: str) -> None:
    output.log(shared_lines.visible(text))


def _secrets_in(url: str) -> tuple[str, ...]:
    """Return the URL, and its path if that is long: a script may build the URL from a host and a secret path."""
    path = urllib.parse.urlsplit(url).path
    return (url, path) if len(path) >= _LEAST_SECRET_PATH else (url,)


class Responder:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._written: list[str] = []
        self._retries: list[threading.Thread] = []
        self._metrics: MetricsFile | None = None
        if settings.metrics:
            # prometheus_client takes 5 MB.
            from hangdoctor.watch.actions import metrics

            self._metrics = metrics.MetricsFile(settings.metrics, settings.timeout_s / 4, say)

    def show(self, job: str, status: Status | None) -> None:
        """Update a job's metrics. The status is None for a job that is no longer watched."""
        if self._metrics:
            self._metrics.show(job, status)

    def close(self) -> None:
        if any(retry.is_alive() for retry in self._retries):
            self._await_last_retries()
        if self._metrics:
            self._metrics.close()

    def report(self, capture: Capture) -> Verdict:
        settings = self._settings
        secrets = _secrets_in(settings.webhook) if settings.webhook else ()
        privacy = saving.Privacy(settings.anonymize, settings.logs, settings.source, secrets, settings.full)
        saved = saving.diagnose_and_save(capture, privacy, os.path.join(settings.output_dir, ""), say)
        owners, verdict = saved.owners, saved.bundled.verdict
        report = screen.report(owners.verdict, owners.capture, terminal.width(sys.stderr))
        output.write(output.STDERR, "\n" + screen.plain(report))
        if settings.json:
            output.write(output.STDOUT, shared_lines.as_json(verdict) + "\n")
        if verdict.bundle:
            self._written.append(verdict.bundle)
        # Only bundles that this watchdog wrote are ever deleted.
        while settings.keep and len(self._written) > settings.keep:
            with contextlib.suppress(OSError):
                os.unlink(self._written.pop(0))
        return verdict

    def post(self, verdict: Verdict, job: str) -> None:
        if url := self._settings.webhook:
            # urllib and ssl take 5 MB.
            from hangdoctor.watch.actions import webhook

            retry = webhook.post(url, webhook.payload(verdict, job), lambda why: say(f"--webhook failed: {why}"))
            self._retries += filter(None, [retry])

    def await_retries(self, is_called_off: Callable[[], bool] = lambda: False) -> None:
        while self._retries and not is_called_off():
            self._retries[0].join(0.1)
            self._retries = [retry for retry in self._retries if retry.is_alive()]

    def _await_last_retries(self) -> None:
        """Wait until SIGTERM at most. A batch script that sends it after a kill must still get the status 124."""
        signals: list[int] = []
        signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))
        say("the watchdog exits once it has retried the webhook")
        self.await_retries(lambda: bool(signals))

    def tell(self, verdict: Verdict, job: str) -> None:
        settings = self._settings
        self.post(verdict, job)
        if settings.command and (failure := command.run(settings.command, verdict, settings.command_limit_s)):
            say(f"--exec {failure}")
