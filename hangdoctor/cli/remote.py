"""The options that name a job on other hosts."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from hangdoctor.cli.output import warn
from hangdoctor.errors import UsageError
from hangdoctor.model import Capture

if TYPE_CHECKING:
    from hangdoctor.cluster.kubernetes.job import Where


def pods_of(
    pods: list[str] | None,
    namespace: str | None,
    container: str | None,
    context: str | None,
    debug_image: str | None,
    match: str | None,
    remote_command: str | None,
) -> "Where | None":
    if not pods:
        if (namespace, container, context, debug_image) != (None,) * 4:
            raise UsageError(
                "--namespace, --container, --context and --debug-image go with --pods.",
                "For example: --pods app=trainer --namespace research.",
            )
        return None
    # Every attach pays for what is imported at the top.
    from hangdoctor.cluster import gathering
    from hangdoctor.cluster.kubernetes.job import Where
    from hangdoctor.cluster.kubernetes.kubectl import Kubectl
    from hangdoctor.cluster.kubernetes.pods import choice_of

    gathering.check_pattern(match or "")
    return Where(choice_of(pods), Kubectl(namespace, context), container, debug_image, match, remote_command)


def gatherer(
    where: "Where | None",
    slurm: str | None,
    names: list[str],
    match: str | None,
    via: str | None,
    remote_command: str | None,
    limit_s: float,
) -> Callable[..., Capture] | None:
    """Return the function that captures a job on other hosts, or None for a job on this host."""
    is_unpaired = not where and bool(names) != (match is not None)
    if is_unpaired or (via is not None and not names):
        raise UsageError(
            "--hosts (or --hostfile) and --match go together, and --via needs both.",
            "For example: --hosts 'gpu[01-16]' --match train.py.",
        )
    if where:
        from hangdoctor.cluster.kubernetes.job import PodJob

        return PodJob(where, warn).gather
    if slurm is None and match is None:
        return None
    from hangdoctor.cluster import gathering, hosts

    if slurm is not None:
        target = gathering.in_slurm(slurm, remote_command, min(10, limit_s / 2))
    else:
        target = gathering.on_hosts(hosts.expand(names), match or "", via, remote_command)
    return functools.partial(gathering.gather, target, say=warn)
