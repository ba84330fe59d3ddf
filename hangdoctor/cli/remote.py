"""The options that name a job on other hosts."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from hangdoctor.cli.output import warn
from hangdoctor.errors import UsageError
from hangdoctor.model import Capture

if TYPE_CHECKING:
    from hangdoctor.cluster.kubernetes.job import Where

Gather = Callable[..., Capture]


class Remote(NamedTuple):
    """The options for other hosts that attach and watch share."""

    pods: list[str] | None
    namespace: str | None
    container: str | None
    context: str | None
    debug_image: str | None
    match: str | None
    command: str | None

    def where(self) -> "Where | None":
        """Return where the job's pods are, or None without --pods."""
        if not self.pods:
            if (self.namespace, self.container, self.context, self.debug_image) != (None,) * 4:
                problem = "--namespace, --container, --context and --debug-image need --pods."
                raise UsageError(problem, "For example: --pods app=trainer --namespace research.")
            return None
        # Every attach pays for what is imported at the top.
        from hangdoctor.cluster import gathering
        from hangdoctor.cluster.kubernetes import job, kubectl, pods

        gathering.check_pattern(self.match or "")
        choice, client = pods.choice_of(self.pods), kubectl.Kubectl(self.namespace, self.context)
        return job.Where(choice, client, self.container, self.debug_image, self.match, self.command)

    def gatherer(self, slurm: str | None, names: list[str], via: str | None, limit_s: float) -> Gather | None:
        """Return the function that captures a job on other hosts, or None for a job on this host."""
        where = self.where()
        is_unpaired = not where and bool(names) != (self.match is not None)
        if is_unpaired or (via is not None and not names):
            problem = "--hosts (or --hostfile) and --match need each other, and --via needs both."
            raise UsageError(problem, "For example: --hosts 'gpu[01-16]' --match train.py.")
        if where:
            from hangdoctor.cluster.kubernetes.job import PodJob

            return PodJob(where, warn).gather
        if slurm is None and self.match is None:
            return None
        from hangdoctor.cluster import gathering, hosts

        if slurm is not None:
            target = gathering.in_slurm(slurm, self.command, min(10, limit_s / 2))
        else:
            target = gathering.on_hosts(hosts.expand(names), self.match or "", via, self.command)
        return functools.partial(gathering.gather, target, say=warn)
