"""The pods of a job, as the watchdog sees them."""

import contextlib
import shlex
from collections.abc import Callable, Collection

from hangdoctor.api.watched_job import RemoteJob
from hangdoctor.cluster.kubernetes import pods
from hangdoctor.cluster.kubernetes.job import PodJob, Where
from hangdoctor.errors import TargetError
from hangdoctor.model import Capture
from hangdoctor.observe.recorder import Options

# A controller that restarts a job deletes all of its pods before it makes the new ones.
_ASKS_UNTIL_ENDED = 3
# The most that every `sleep` takes.
_FOR_EVER_S = 2**31 - 1


class WatchedPods(RemoteJob):
    is_ended_on_every_host = False

    def __init__(self, where: Where, timeout_s: float, say: Callable[[str], None]) -> None:
        self._job = PodJob(where, say, _FOR_EVER_S)
        self._job.require_pods()
        super().__init__(f"pods {where.choice}", timeout_s)
        self._times_seen_ended, self._known, self._captured = 0, self._runs(), dict[str, tuple[str, int]]()

    def _runs(self) -> dict[str, tuple[str, int]]:
        """Return each pod's uid and restart count. A pod's name outlives a restart, and so do the PIDs in it."""
        job = self._job
        return {
            pod.name: (pod.metadata.uid, pod.status_of(job.container_of(pod)).restart_count) for pod in job.open_pods()
        }

    def is_alive(self) -> bool:
        if self._takes_turn_to_ask():
            with contextlib.suppress(TargetError):
                self._job.refresh()
                has_ended = all(pod.has_ended for pod in self._job.pods)
                self._times_seen_ended = self._times_seen_ended + 1 if has_ended else 0
        return self._times_seen_ended < _ASKS_UNTIL_ENDED

    def is_suspended(self) -> bool:
        """Return whether no pod runs, or a pod has just started or restarted and so needs a whole timeout."""
        before, self._known = self._known, self._runs()
        return not self._known or not self._known.items() <= before.items()

    def capture(self, options: Options) -> Capture:
        self.outline = self._job.gather(options)
        self._captured = self._runs()
        return self.outline

    def kill(self, say: Callable[[str], None], hosts: Collection[str | None]) -> None:
        """Delete the hung pods, since no signal from within ends a container's first process. Other replicas stay."""
        self._job.refresh()
        if names := [name for name, run in self._runs().items() if name in hosts and self._captured.get(name) == run]:
            say(f"kubectl delete pod {shlex.join(names)}")
            pods.delete(self._job.where.kubectl, names)
