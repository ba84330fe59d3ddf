"""What `--pods` names, and what is made of the API server's description of a pod."""

import json
from unittest.mock import Mock

import pytest

from hangdoctor.cluster.kubernetes import pods
from hangdoctor.cluster.kubernetes.job import PodJob, Where
from hangdoctor.cluster.kubernetes.kubectl import Refused
from hangdoctor.cluster.kubernetes.watched import WatchedPods
from hangdoctor.errors import TargetError, UsageError
from hangdoctor.model import CAPTURE_FORMAT, Capture, Snapshot
from hangdoctor.observe.recorder import Options

RUNS = {"running": {"startedAt": "2026-01-01T00:00:00Z"}}
KILLED = {"terminated": {"reason": "OOMKilled", "exitCode": 137}}


def pod(
    name="a", containers=({"name": "job"},), state=RUNS, uid="1", restarts=0, spec=None, annotations=None, **status
):
    statuses = [{"name": container["name"], "state": state, "restartCount": restarts} for container in containers]
    return {
        "metadata": {"name": name, "uid": uid, "annotations": annotations or {}},
        "spec": {"containers": containers, **(spec or {})},
        "status": {"phase": "Running", "containerStatuses": statuses} | status,
    }


def kubectl_with(*described):
    return Mock(namespace=None, run=Mock(return_value=json.dumps({"items": described})))


def read(described):
    return pods.look_up(kubectl_with(described), pods.Choice(("a",)))[0]


@pytest.mark.parametrize(
    ("texts", "choice"),
    [
        (["a,b"], (("a", "b"), None)),
        (["trainer-[0-1]", "head"], (("trainer-0", "trainer-1", "head"), None)),
        (["pod/a\npod/b\n"], (("a", "b"), None)),
        (["pods/a, b"], (("a", "b"), None)),
        (["app=a,run!=7"], ((), "app=a,run!=7")),
        (["app in (a, b)"], ((), "app in (a, b)")),
        (["ray.io/cluster"], ((), "ray.io/cluster")),
        (["my-pod/role=worker"], ((), "my-pod/role=worker")),
    ],
)
def test_names_or_a_selector(texts, choice):
    assert pods.choice_of(texts) == choice


@pytest.mark.parametrize("texts", [[""], ["--all"], ["a", "app=b"], ["a[1"]])
def test_what_is_neither_is_refused(texts):
    with pytest.raises(UsageError):
        pods.choice_of(texts)


@pytest.mark.parametrize(("printed", "names"), [("", []), (json.dumps(pod()), ["a"]), ('{"items": []}\n', [])])
def test_each_form_that_kubectl_prints(printed, names):
    assert [pod.name for pod in pods.look_up(Mock(run=lambda *_, **__: printed), pods.Choice(("a",)))] == names


@pytest.mark.parametrize(
    ("limits", "default", "chosen"),
    [({"nvidia.com/gpu": "8"}, "proxy", "job"), ({"cpu": "1"}, "job", "job"), ({}, None, "proxy")],
)
def test_the_jobs_container(limits, default, chosen):
    containers = {"name": "proxy"}, {"name": "job", "resources": {"limits": limits}}
    annotations = {"kubectl.kubernetes.io/default-container": default} if default else {}
    assert read(pod(containers=containers, annotations=annotations)).jobs_container() == chosen


@pytest.mark.parametrize(
    ("described", "why"),
    [
        (pod(), None),
        (pod(containers=[{"name": "main"}]), "it has no container job, only main"),
        (pod(state=KILLED, phase="Failed"), "its container job has ended (OOMKilled, status 137)"),
        (
            pod(phase="Failed", reason="Evicted", message="Low on\nmemory."),
            "its phase is Failed (Evicted, Low on memory)",
        ),
        (
            pod(containerStatuses=[{"name": "job", "state": {"waiting": {}}, "lastState": KILLED}]),
            "its container job has ended (OOMKilled, status 137), and waits to be restarted",
        ),
        (
            pod(state={"waiting": {}}, phase="Pending", initContainerStatuses=[{"name": "fetch", "state": RUNS}]),
            "it is pending: its init container fetch still runs",
        ),
        (pod(phase="Pending", containerStatuses=[]), "it is pending: its container job has not started"),
    ],
)
def test_why_a_pod_cannot_be_entered(described, why):
    assert read(described).why_closed("job") == why


def test_a_pod_that_sees_its_whole_node_needs_a_pattern():
    where = Where(pods.Choice(("a",)), kubectl_with(pod(spec={"hostPID": True})))
    with pytest.raises(TargetError, match=r"every process on its node.*--match"):
        PodJob(where, print).gather(Options())


def test_a_debug_container_is_tried_without_root_only_after_a_refusal():
    refuses, is_silent = Mock(side_effect=[Refused("", ""), ""]), Mock(side_effect=TargetError("", ""))
    pods.add_debug_container(Mock(run=refuses), read(pod()), "job", "image", 60, 5)
    with pytest.raises(TargetError):
        pods.add_debug_container(Mock(run=is_silent), read(pod()), "job", "image", 60, 5)
    assert [any("--custom" in word for word in call.args) for call in refuses.call_args_list] == [True, False]
    assert is_silent.call_count == 1


@pytest.mark.parametrize("change", [{"uid": "2"}, {"restarts": 1}])
def test_a_pod_that_has_restarted_gets_a_new_timeout_and_is_not_deleted(change, monkeypatch):
    kubectl = kubectl_with(pod("a"), pod("b"), pod("unrelated"))
    capture = Capture(CAPTURE_FORMAT, (Snapshot("a"), Snapshot("b")))
    monkeypatch.setattr(PodJob, "gather", lambda *_: capture)
    watched = WatchedPods(Where(pods.Choice(selector="app=a"), kubectl), 60, print)
    watched.capture(Options())
    assert not watched.is_suspended()
    kubectl.run.return_value = json.dumps({"items": [pod("a"), pod("b", **change), pod("unrelated")]})
    watched.kill(print, {"a", "b"})
    assert kubectl.run.call_args.args == ("delete", "pod", "--wait=false", "--ignore-not-found", "a")
    assert [watched.is_suspended(), watched.is_suspended()] == [True, False]
