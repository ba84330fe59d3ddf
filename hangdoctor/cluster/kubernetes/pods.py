"""What the API server says of a pod: which container has the job, and why it cannot be entered, if it cannot."""

import contextlib
import re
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
        with_gpus = (each.name for each in self.spec.containers if any("gpu" in key for key in each.resources.limits))
        return next(with_gpus, self.metadata.annotations.get(_DEFAULT_CONTAINER) or self.spec.containers[0].name)

    def status_of(self, container: str) -> ContainerStatus:
        status = self.status
        every = (*status.container_statuses, *status.init_container_statuses, *status.ephemeral_container_statuses)
        return next((each for each in every if each.name == container), ContainerStatus(container))

    def why_closed(self, container: str) -> str | None:
        """None if a command can be run in that container."""
        names, status = [each.name for each in (*self.spec.containers, *self.spec.init_containers)], self.status
        if container not in names:
            return f"it has no container {container}, only {listed(names, 5)}"
        if (why := self.status_of(container).why_not_running) is None and not self.has_ended:
            return None
        if status.reason:
            return f"its phase is {status.phase} ({status})"
        if status.phase != "Pending":
            return f"its container {container} {why or 'has ended'}"
        if unfinished := next((each for each in status.init_container_statuses if not each.state.terminated), None):
            return f"it is pending: its init container {unfinished.name} {unfinished.why_not_running or 'still runs'}"
        if not status.container_statuses and (
            refusal := next((each for each in status.conditions if each.reason), None)
        ):
            return f"it is pending ({refusal})"
        return f"it is pending: its container {container} {why}"


class Choice(NamedTuple):
    """What `--pods` says: one or the other."""

    names: tuple[str, ...] = ()
    selector: str | None = None

    def __str__(self) -> str:
        return self.selector or listed(self.names, 3)


def choice_of(texts: list[str]) -> Choice:
    plain = [_KIND.sub("", each).strip() for each in texts]
    if not all(plain):
        raise UsageError("--pods is empty.", "Give names such as 'trainer-[0-3]', or a selector such as app=trainer.")
    if not any(map(_SELECTOR.search, plain)):
        return Choice(tuple(hosts.expand(plain)))
    if len(plain) > 1:
        raise UsageError("--pods takes names, or one selector.", "Join a selector's parts with commas: app=a,run=7.")
    return Choice(selector=plain[0])


def _decoded(printed: str) -> list[Pod]:
    try:
        found = msgspec.json.decode(printed.strip() or '{"items": []}', type=Pod)
    except msgspec.DecodeError as error:
        raise TargetError(
            f"kubectl did not print pods: {error}.", "Check what `kubectl get pods --output json` prints."
        ) from None
    return [found] if found.items is None else list(found.items)


def _by_name(kubectl: Kubectl, names: Sequence[str], limit_s: float) -> list[Pod]:
    if len(names) > _MOST_ASKED_BY_NAME:
        # A user may have the right to get these pods, and none to list all.
        with contextlib.suppress(Refused):
            everyones = {pod.name: pod for pod in _decoded(kubectl.run(*_GET, limit_s=limit_s))}
            return [everyones[name] for name in names if name in everyones]
    found: list[Pod] = []
    for batch in run_in_batches(kubectl, _GET, names, limit_s):
        if batch.error:
            raise batch.error
        found += _decoded(batch.printed)
    return found


def look_up(kubectl: Kubectl, choice: Choice, limit_s: float = ASKING_S) -> list[Pod]:
    if choice.selector:
        return _decoded(kubectl.run(*_GET, f"--selector={choice.selector}", limit_s=limit_s))
    return _by_name(kubectl, choice.names, limit_s)


def delete(kubectl: Kubectl, names: Sequence[str]) -> None:
    """Deletes all that can be deleted. If any may be left, the error's remedy is the command that deletes them."""
    batches = run_in_batches(kubectl, _DELETE, names, _DELETING_S + _DELETING_ONE_S * len(names))
    if error := next((batch.error for batch in batches if batch.error), None):
        left = [name for batch in batches if batch.error for name in batch.names]
        command = kubectl.words(*_DELETE, *left)
        raise TargetError(
            f"Up to {len(left)} of {len(names)} pods are left. {error.problem}",
            f"To delete them: {shlex.join(command)}",
        )
