"""Pods as the API server describes them, and the requests that look them up, debug them and delete them."""

import contextlib
import json
import re
import secrets
import shlex
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from hangdoctor.cluster import hosts
from hangdoctor.cluster.kubernetes.kubectl import ASKING_S, Kubectl, Refused, run_in_batches
from hangdoctor.errors import TargetError, UsageError
from hangdoctor.phrases import listed

_DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"
# As `kubectl get --output name` prints them.
_KIND = re.compile(r"(?<![^\s,])pods?/")
# No pod's name has any of these. A label's key alone is a selector too, and the well-known keys have a slash.
_SELECTOR = re.compile(r"[=!(/]")
_GET = "get", "pods", "--ignore-not-found", "--output=json"
# With no --grace-period, each pod gets its own terminationGracePeriodSeconds.
_DELETE = "delete", "pod", "--wait=false", "--ignore-not-found"
# A list is one request, but of a whole namespace, which may be far larger than the job.
_MOST_ASKED_BY_NAME = 40
_DELETING_S, _DELETING_ONE_S = 30.0, 0.25
_DEBUG_PREFIX = "hangdoctor-"
# The profile's SYS_PTRACE does nothing for a user other than root, and the pod's own user is the default.
_AS_ROOT = json.dumps({"securityContext": {"runAsUser": 0, "runAsGroup": 0, "runAsNonRoot": False}})


class _Part(msgspec.Struct, rename="camel", frozen=True):
    """Only what is used of the API's objects (v1)."""


class _Metadata(_Part, frozen=True):
    name: str = ""
    uid: str = ""
    annotations: dict[str, str] = {}


class _Resources(_Part, frozen=True):
    limits: dict[str, object] = {}


class Container(_Part, frozen=True):
    name: str
    image: str = ""
    target_container_name: str | None = None
    resources: _Resources = _Resources()


class _Spec(_Part, frozen=True):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    ephemeral_containers: tuple[Container, ...] = ()
    host_pid: bool = msgspec.field(default=False, name="hostPID")


class _Reason(_Part, frozen=True):
    reason: str = ""
    message: str = ""
    exit_code: int | None = None

    def __str__(self) -> str:
        status = "" if self.exit_code is None else f"status {self.exit_code}"
        return ", ".join(filter(None, (self.reason, status, " ".join(self.message.split())[:300].rstrip("."))))


class _State(_Part, frozen=True):
    running: _Part | None = None
    waiting: _Reason | None = None
    terminated: _Reason | None = None


class ContainerStatus(_Part, frozen=True):
    name: str = ""
    state: _State = _State()
    last_state: _State = _State()
    restart_count: int = 0

    @property
    def why_not_running(self) -> str | None:
        if self.state.running:
            return None
        if self.state.terminated:
            return f"has ended ({self.state.terminated})"
        if self.last_state.terminated:
            return f"has ended ({self.last_state.terminated}), and waits to be restarted"
        return f"has not started ({self.state.waiting})" if self.state.waiting else "has not started"

    @property
    def may_yet_start(self) -> bool:
        if self.state.running or self.state.terminated or self.last_state.terminated:
            return False
        return not re.search("Err|BackOff|Invalid", str(self.state.waiting or ""))


class _Status(_Reason, frozen=True):
    phase: str = "Unknown"
    conditions: tuple[_Reason, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    ephemeral_container_statuses: tuple[ContainerStatus, ...] = ()


class Pod(_Part, frozen=True):
    metadata: _Metadata = _Metadata()
    spec: _Spec = _Spec()
    status: _Status = _Status()
    items: "tuple[Pod, ...] | None" = None
    """kubectl prints one pod by itself, and any other number as a list."""

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def has_ended(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    def jobs_container(self) -> str:
        for container in self.spec.containers:
            if any("gpu" in key for key in container.resources.limits):
                return container.name
        return self.metadata.annotations.get(_DEFAULT_CONTAINER) or self.spec.containers[0].name

    def status_of(self, name: str) -> ContainerStatus:
        status = self.status
        every = (*status.container_statuses, *status.init_container_statuses, *status.ephemeral_container_statuses)
        return next((container for container in every if container.name == name), ContainerStatus(name))

    def debug_container(self, target: str, image: str) -> str | None:
        """Return the name of a debug container of ours that runs, or may yet run. None can be removed from a pod."""
        ours = (container for container in self.spec.ephemeral_containers if container.name.startswith(_DEBUG_PREFIX))
        for container in reversed(list(ours)):
            fits = (container.image, container.target_container_name) == (image, target)
            if fits and not self.status_of(container.name).state.terminated:
                return container.name
        return None

    def why_closed(self, name: str) -> str | None:
        """Return why no command can be run in that container, or None if a command can."""
        names = [container.name for container in (*self.spec.containers, *self.spec.init_containers)]
        if name not in names:
            return f"it has no container {name}, only {listed(names, 5)}"
        status, why = self.status, self.status_of(name).why_not_running
        if why is None and not self.has_ended:
            return None
        if status.reason:
            return f"its phase is {status.phase} ({status})"
        if status.phase != "Pending":
            return f"its container {name} {why or 'has ended'}"
        for init in status.init_container_statuses:
            if not init.state.terminated:
                return f"it is pending: its init container {init.name} {init.why_not_running or 'still runs'}"
        refusals = [condition for condition in status.conditions if condition.reason]
        if refusals and not status.container_statuses:
            return f"it is pending ({refusals[0]})"
        return f"it is pending: its container {name} {why}"


class Choice(NamedTuple):
    """What `--pods` gives: names or a selector, never both."""

    names: tuple[str, ...] = ()
    selector: str | None = None

    def __str__(self) -> str:
        return self.selector or listed(self.names, 3)


def choice_of(texts: list[str]) -> Choice:
    plain = [_KIND.sub("", text).strip() for text in texts]
    if not all(plain):
        raise UsageError("--pods is empty.", "Give names such as 'trainer-[0-3]', or a selector such as app=trainer.")
    if not any(map(_SELECTOR.search, plain)):
        return Choice(tuple(hosts.expand(plain)))
    if len(plain) > 1:
        raise UsageError("--pods takes names, or one selector.", "Join a selector's parts with commas: app=a,run=7.")
    return Choice(selector=plain[0])


def _decoded(printed: str) -> list[Pod]:
    try:
        pod = msgspec.json.decode(printed.strip() or '{"items": []}', type=Pod)
    except msgspec.DecodeError as error:
        remedy = "Check what `kubectl get pods --output json` prints."
        raise TargetError(f"kubectl did not print pods: {error}.", remedy) from None
    return [pod] if pod.items is None else list(pod.items)


def look_up(kubectl: Kubectl, choice: Choice, limit_s: float = ASKING_S) -> list[Pod]:
    if choice.selector:
        return _decoded(kubectl.run(*_GET, f"--selector={choice.selector}", limit_s=limit_s))
    if len(choice.names) > _MOST_ASKED_BY_NAME:
        # A user may have the right to get these pods, and none to list all.
        with contextlib.suppress(Refused):
            all_pods = {pod.name: pod for pod in _decoded(kubectl.run(*_GET, limit_s=limit_s))}
            return [all_pods[name] for name in choice.names if name in all_pods]
    pods: list[Pod] = []
    for _, outcome in run_in_batches(kubectl, _GET, choice.names, limit_s):
        if isinstance(outcome, TargetError):
            raise outcome
        pods += _decoded(outcome)
    return pods


def add_debug_container(kubectl: Kubectl, pod: Pod, target: str, image: str, lifetime_s: int, limit_s: float) -> str:
    name = _DEBUG_PREFIX + secrets.token_hex(3)
    options = "debug", pod.name, "--quiet", "--profile=general", f"--image={image}", f"--target={target}", f"-c={name}"
    command = "--", "sleep", str(lifetime_s)
    try:
        kubectl.run(*options, "--custom=/dev/stdin", *command, limit_s=limit_s, given=_AS_ROOT)
    except Refused:
        # kubectl has --custom from 1.31 on, and a cluster's policy may forbid root.
        kubectl.run(*options, *command, limit_s=limit_s)
    return name


def delete(kubectl: Kubectl, names: Sequence[str]) -> None:
    """Delete all the pods that can be deleted. If any may be left, the error's remedy is the command for them."""
    batches = run_in_batches(kubectl, _DELETE, names, _DELETING_S + _DELETING_ONE_S * len(names))
    if errors := [outcome for _, outcome in batches if isinstance(outcome, TargetError)]:
        left = [name for batch, outcome in batches if isinstance(outcome, TargetError) for name in batch]
        remedy = f"To delete them: {shlex.join(kubectl.words(*_DELETE, *left))}"
        raise TargetError(f"Up to {len(left)} of {len(names)} pods are left. {errors[0].problem}", remedy)
