"""Ephemeral containers, for `--debug-image`. A container cannot be removed from its pod, so it is used again."""

import json
import secrets

from hangdoctor.cluster.kubernetes.kubectl import Kubectl, Refused
from hangdoctor.cluster.kubernetes.pods import Pod

_PREFIX = "hangdoctor-"
# The profile's SYS_PTRACE does nothing for a user other than root, and the pod's own user is the default.
_AS_ROOT = json.dumps({"securityContext": {"runAsUser": 0, "runAsGroup": 0, "runAsNonRoot": False}})


def existing(pod: Pod, target: str, image: str) -> str | None:
    """Return the name of a debug container of ours that runs, or may yet run."""
    for container in reversed(pod.spec.ephemeral_containers):
        fits = (container.image, container.target_container_name) == (image, target)
        if fits and container.name.startswith(_PREFIX) and not pod.status_of(container.name).state.terminated:
            return container.name
    return None


def add(kubectl: Kubectl, pod: Pod, target: str, image: str, lifetime_s: int, limit_s: float) -> str:
    name = _PREFIX + secrets.token_hex(3)
    options = "debug", pod.name, "--quiet", "--profile=general", f"--image={image}", f"--target={target}", f"-c={name}"
    command = "--", "sleep", str(lifetime_s)
    try:
        kubectl.run(*options, "--custom=/dev/stdin", *command, limit_s=limit_s, given=_AS_ROOT)
    except Refused:
        # kubectl has --custom from 1.31 on, and a cluster's policy may forbid root.
        kubectl.run(*options, *command, limit_s=limit_s)
    return name
