"""Keeps a file in Prometheus's text format, as node_exporter's textfile collector reads it."""

import operator
import os
import threading
import time
import typing
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, write_to_textfile
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hangdoctor.model import State
from hangdoctor.report.render import shared_lines
from hangdoctor.watch.policy.decisions import Status

_EVERY_S = 5.0
_LAST_WRITE_S = 2.0
# A change in these is written at once.
_urgent = operator.attrgetter("state", "cause", "bundles", "has_slowed")


class MetricsFile(Collector):
    """The file is written on a thread of its own, since its mount may be what hangs."""

    def __init__(self, path: str, every_s: float, say: Callable[[str], None]) -> None:
        self._path, self._every_s, self._say = path, min(_EVERY_S, every_s), say
        self._jobs: dict[str, Status] = {}
        self._changed, self._closing = threading.Event(), False
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._thread.start()

    def collect(self) -> Iterator[Metric]:
        """Yield every series with the file's name as a label.

        node_exporter 1.5 joins a folder's files and keeps one of two series with equal labels. Two watchdogs would
        otherwise hide each other's timestamp, and each other's jobs where those have the same name.
        """
        file = shared_lines.visible(os.path.basename(self._path))

        # Prometheus keeps the label `job` for itself.
        def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"hangdoctor_{name}", text, labels=["file", "target", *labels])

        state = gauge("state", "1 for the job's state, and 0 for the others.", "state")
        cause = gauge("cause", "1 for the cause of the job's stall, while it has one.", "cause")
        step = gauge("step", "The job's step, once it has been found.")
        since = gauge("seconds_since_progress", "Seconds since the job last made progress or was idle.")
        limit = gauge("timeout_seconds", "How long a stall may last before it is reported.")
        pace = gauge("steps_per_second", "The job's speed over its last few steps.")
        usual = gauge("usual_steps_per_second", "The job's usual speed, once it has been learned.")
        slowdown = gauge("slowdown", "1 while the job runs at half its usual speed or less.")
        bundles = CounterMetricFamily("hangdoctor_bundles", "Bundles written.", labels=["file", "target"])
        for name, job in dict(self._jobs).items():
            labels = [file, name]
            for state_name in typing.get_args(State):
                state.add_metric([*labels, state_name], state_name == job.state)
            if job.cause:
                cause.add_metric([*labels, job.cause], 1)
            for metric, value in ((step, job.step), (pace, job.steps_per_s), (usual, job.usual_steps_per_s)):
                if value is not None:
                    metric.add_metric(labels, value)
            slowdown.add_metric(labels, job.has_slowed)
            since.add_metric(labels, round(time.monotonic() - job.progress_at, 1))
            limit.add_metric(labels, round(job.timeout_s, 1))
            bundles.add_metric(labels, job.bundles)
        updated = GaugeMetricFamily(
            "hangdoctor_last_update_timestamp_seconds", "When this file was written.", labels=["file"]
        )
        updated.add_metric([file], int(time.time()))
        yield from (state, cause, step, since, limit, pace, usual, slowdown, bundles, updated)

    def show(self, name: str, status: Status | None) -> None:
        """Set a job's status. None takes out a job that has ended."""
        old = self._jobs.get(name)
        if status:
            self._jobs[name] = status
        else:
            self._jobs.pop(name, None)
        if not (old and status) or _urgent(old) != _urgent(status):
            self._changed.set()

    def _keep_writing(self) -> None:
        registry, last_error, is_last = CollectorRegistry(), None, False
        registry.register(self)
        while not is_last:
            self._changed.wait(self._every_s)
            self._changed.clear()
            is_last = self._closing
            try:
                write_to_textfile(self._path, registry)
                last_error = None
            except OSError as error:
                if error.strerror != last_error:
                    self._say(
                        f"--metrics cannot be written to {self._path}: {error.strerror}; the watchdog keeps trying"
                    )
                last_error = error.strerror

    def close(self) -> None:
        self._closing = True
        self._changed.set()
        self._thread.join(_LAST_WRITE_S)
