"""Gathers one capture from the pods of a job."""

import concurrent.futures
import shlex
import time
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from hangdoctor.cluster import failures, gathering, launchers
from hangdoctor.cluster.kubernetes import pods
from hangdoctor.cluster.kubernetes.kubectl import ASKING_S, Kubectl
from hangdoctor.cluster.kubernetes.pods import Pod
from hangdoctor.cluster.protocol import NO_PROCESS, Request
from hangdoctor.errors import JobEndedError, TargetError
from hangdoctor.model import Capture, Gap
from hangdoctor.observe.recorder import Options
from hangdoctor.phrases import listed

_DEBUG_REMEDY = "add --debug-image IMAGE, with any image that has Python 3.10 or later"
_IMAGE_REMEDY = "check the image, or try again once it has been pulled"
_DEBUG_CONTAINER_S = 3600
_LEAST_TIME_S = 6.0
_AT_ONCE = 16


class Where(NamedTuple):
    choice: pods.Choice
    kubectl: Kubectl
    container: str | None = None
    debug_image: str | None = None
    match: str | None = None
    remote_command: str | None = None


def _error(gaps: list[Gap], has_ended: bool) -> TargetError:
    remedy = next((gap.remedy for gap in gaps if gap.remedy), "`kubectl get pods` shows their names and states")
    said = listed((f"{gap.what}: {gap.why}" for gap in gaps), 3)
    kind = JobEndedError if has_ended else TargetError
    # A remedy may be a bare command, which a capital letter or a full stop would break.
    return kind(f"No pod could be read. {said[0].upper()}{said[1:]}.", f"Next: {remedy}")


class PodJob:
    def __init__(self, where: Where, say: Callable[[str], None], debug_container_s: int = _DEBUG_CONTAINER_S) -> None:
        self.where, self._say, self._debug_container_s = where, say, debug_container_s
        self.pods: list[Pod] = []
        self._needs_debugging: dict[str, bool] = {}
        """Whether a pod needs a debug container, by its uid, once it has been tried."""
        self._entered: dict[str, str] = {}
        self._target: gathering.Target | None = None

    def refresh(self, limit_s: float = ASKING_S) -> None:
        self.pods = pods.look_up(self.where.kubectl, self.where.choice, limit_s)

    def require_pods(self, limit_s: float = ASKING_S) -> None:
        self.refresh(limit_s)
        if not self.pods:
            where = self.where
            missing = f"No pod matches {where.choice}" if where.choice.selector else f"There is no pod {where.choice}"
            place = f"the namespace {where.kubectl.namespace}" if where.kubectl.namespace else "the default namespace"
            remedy = "`kubectl get pods --all-namespaces --show-labels` lists them."
            raise JobEndedError(f"{missing} in {place}.", remedy)

    def container_of(self, pod: Pod) -> str:
        return self.where.container or pod.jobs_container()

    def _closed(self, pod: Pod) -> Gap | None:
        """Return the gap that says why the pod is not entered, or None if it is open."""
        what = f"pod {pod.name}"
        if pod.status.phase == "Succeeded":
            # With no host, the pod is not suspected: a job's labels are also on the pods that only prepared it.
            return Gap("skipped", what, "it has finished")
        if why := pod.why_closed(self.container_of(pod)):
            return Gap("unreachable", what, why, pod.name, remedy=f"kubectl describe pod {shlex.quote(pod.name)}")
        if pod.spec.host_pid and self.where.match is None:
            return Gap(
                "skipped",
                what,
                "it has hostPID, so it sees every process on its node",
                pod.name,
                remedy="add --match REGEX",
            )
        return None

    def open_pods(self) -> list[Pod]:
        return [pod for pod in self.pods if self._closed(pod) is None]

    def _target_for(self, containers: dict[str, str]) -> gathering.Target:
        """Return the target for these pods' containers. It is kept, since it remembers what its hosts lack."""

        def prefix(pod: str) -> list[str]:
            return self.where.kubectl.words("exec", "--stdin", pod, f"--container={containers[pod]}", "--")

        if self._target is None or containers != self._entered:
            request, self._entered = Request(match=self.where.match), containers
            self._target = gathering.Target(
                list(containers), launchers.per_host(prefix), request, self.where.remote_command, may_give_nothing=True
            )
        return self._target

    def _try_rights(self, untried: list[Pod], limit_s: float) -> None:
        """Take one sample of each pod, to learn whether it needs a debug container."""
        target = self._target_for({pod.name: self.container_of(pod) for pod in untried})
        snapshots = gathering.gather(target, Options(0, limit_s), say=self._say).snapshots
        denied = {snapshot.host for snapshot in snapshots if any(gap.denies_a_process for gap in snapshot.gaps)}
        lacking = denied.union(target.routes.dead_ends)
        answered = lacking | {snapshot.host for snapshot in snapshots}
        self._needs_debugging |= {pod.metadata.uid: pod.name in lacking for pod in untried if pod.name in answered}

    def _debug_container(self, pod: Pod, image: str, limit_s: float) -> str | Gap:
        target = self.container_of(pod)
        if name := pod.debug_container(target, image):
            return name
        self._say(f"Pod {pod.name} cannot be read from its own container. Adding a debug container.")
        try:
            return pods.add_debug_container(self.where.kubectl, pod, target, image, self._debug_container_s, limit_s)
        except TargetError as error:
            return Gap("denied", f"a debug container in pod {pod.name}", error.problem.rstrip("."))

    def _pods_to_debug(self, image: str, limit_s: float) -> list[Pod]:
        debugged = {pod.name for pod in self.pods if pod.debug_container(self.container_of(pod), image)}
        open_pods, needs = self.open_pods(), self._needs_debugging
        if untried := [pod for pod in open_pods if pod.name not in debugged and pod.metadata.uid not in needs]:
            self._try_rights(untried, limit_s)
        return [pod for pod in open_pods if pod.name in debugged or needs.get(pod.metadata.uid)]

    def _debug_containers(self, image: str, until: float) -> tuple[dict[str, str], list[Gap]]:
        """Return the debug containers that run by that time, by pod, and a gap for each of the others."""

        def left_s() -> float:
            return max(1.0, until - time.monotonic())

        def statuses() -> dict[str, pods.ContainerStatus]:
            return {pod.name: pod.status_of(names[pod.name]) for pod in self.pods if pod.name in names}

        needy = self._pods_to_debug(image, left_s())
        with concurrent.futures.ThreadPoolExecutor(_AT_ONCE) as executor:
            added = list(executor.map(lambda pod: self._debug_container(pod, image, left_s()), needy))
        names = {pod.name: name for pod, name in zip(needy, added, strict=True) if isinstance(name, str)}
        gaps = [gap for gap in added if isinstance(gap, Gap)]
        while any(status.may_yet_start for status in statuses().values()) and time.monotonic() < until:
            time.sleep(0.5)
            self.refresh()
        for pod_name, status in statuses().items():
            if why := status.why_not_running:
                gaps.append(Gap("failed", f"the debug container in pod {pod_name}", f"it {why}", remedy=_IMAGE_REMEDY))
                del names[pod_name]
        return names, gaps

    def _worded_for_pods(self, gap: Gap) -> Gap:
        is_whole_pod = gap.what == failures.whole_host(gap.host)
        lacks_python = is_whole_pod and self._target and gap.host in self._target.routes.dead_ends
        if (lacks_python or gap.denies_a_process) and self.where.debug_image is None:
            gap = replace(gap, remedy="; or ".join(filter(None, (_DEBUG_REMEDY, gap.remedy))))
        return replace(gap, what=f"pod {gap.host}") if is_whole_pod else gap

    def gather(
        self,
        options: Options,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
        spent_s: float = 0,
    ) -> Capture:
        began, debugged, gaps = time.monotonic() - spent_s, dict[str, str](), list[Gap]()
        self.require_pods(min(ASKING_S, options.limit_s / 2))
        if image := self.where.debug_image:
            debugged, gaps = self._debug_containers(image, began + options.limit_s - options.window_s - _LEAST_TIME_S)
        present = {pod.name for pod in self.pods}
        gaps += filter(None, map(self._closed, self.pods))
        missing = (name for name in self.where.choice.names if name not in present)
        gaps += (Gap("unreachable", f"pod {name}", "there is no such pod", name) for name in missing)
        containers = {pod.name: debugged.get(pod.name) or self.container_of(pod) for pod in self.open_pods()}
        if not containers:
            raise _error(gaps, all(pod.has_ended for pod in self.pods))
        target = self._target_for(containers)
        capture = gathering.gather(target, options, on_progress, time.monotonic() - began, self._say)
        gaps = [*map(self._worded_for_pods, capture.gaps), *gaps]
        if not capture.snapshots:
            raise _error(gaps, all(gap.why == NO_PROCESS for gap in capture.gaps))
        snapshots = (
            replace(snapshot, gaps=tuple(map(self._worded_for_pods, snapshot.gaps))) for snapshot in capture.snapshots
        )
        return replace(capture, snapshots=tuple(snapshots), gaps=tuple(gaps))
