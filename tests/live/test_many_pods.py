"""Jobs of more pods than one kubectl gets through in time, with a real kubectl and a mock of the API server."""

import json
import sys

import pytest

from tests.rigs.kubernetes import _programs
from tests.support import needs
from tests.support.harness import ROOT, wait_for

pytestmark = [needs.root, needs.programs("micromamba", "ip", "nsenter")]

NAMES = [f"trainer-{number}" for number in range(128)]
KUBECONFIG = {
    "apiVersion": "v1",
    "kind": "Config",
    "current-context": "mock",
    "contexts": [{"name": "mock", "context": {"cluster": "mock"}}],
    "clusters": [{"name": "mock", "cluster": {"server": "http://127.0.0.1:8001"}}],
}
DELETES = """
import sys
from hangdoctor.cluster.kubernetes import kubectl, pods
pods.delete(kubectl.Kubectl(), sys.argv[1:])
"""


def serve(lab, *forbidden):
    (lab.folder / "kubeconfig").write_text(json.dumps(KUBECONFIG))
    lab.env |= {"KUBECONFIG": str(lab.folder / "kubeconfig"), "KUBECACHEDIR": str(lab.folder / "cache")}
    lab.env |= {"PATH": f"{_programs()}:{lab.env['PATH']}", "no_proxy": "*"}
    mock = sys.executable, ROOT / "tests/support/api_server.py", 8001, len(NAMES), *forbidden
    lab.start(*lab.own_network(), *mock, log="deleted")
    wait_for((lab.folder / "listening").exists, lambda: lab.text("deleted"))


def delete_all(lab):
    status = lab.start(*lab.own_network(), sys.executable, "-c", DELETES, *NAMES).wait()
    return status, [json.loads(line) for line in lab.text("deleted").splitlines()]


@pytest.mark.parametrize(("count", "forbidden"), [(35, []), (100, []), (100, ["list"])])
def test_each_named_pod_is_looked_up_and_no_other(desk, count, forbidden):
    serve(desk, *forbidden)
    done = desk.run("attach", "--pods", f"trainer-[1-{count}]", before=desk.own_network())
    assert "Pod trainer-1: it is pending" in done.stderr and f"and {count - 3} more" in done.stderr
    assert done.stderr.endswith(" kubectl describe pod trainer-1\n")


def test_every_pod_is_deleted_and_keeps_its_own_grace_period(desk):
    serve(desk)
    status, deleted = delete_all(desk)
    assert status == 0 and sorted(pod["name"] for pod in deleted) == sorted(NAMES)
    assert not any("gracePeriodSeconds" in pod["options"] for pod in deleted)


def test_a_pod_that_cannot_be_deleted_stops_no_other_and_is_named(desk):
    serve(desk, "trainer-3")
    status, deleted = delete_all(desk)
    assert status == 1 and set(NAMES) - {pod["name"] for pod in deleted} == {"trainer-3"}
    assert "trainer-3" in desk.text().partition("To delete them: kubectl delete pod")[2].split()
