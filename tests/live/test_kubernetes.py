"""`--pods` on a real Kubernetes. Unless its image is `hangdoctor`, a pod has none."""

import json
import os
import subprocess
import sys
import sysconfig

import pytest

from tests.rigs import roots
from tests.rigs.kubernetes import LOCKED_DOWN, PROGRAMS, Kubernetes, container
from tests.support import needs
from tests.support.harness import HANGDOCTOR, ROOT, marked_lines
from tests.support.manual import blocks
from tests.support.posting import decisive

pytestmark = [
    needs.root,
    needs.programs(*PROGRAMS),
    needs.cgroup_v1,
]
DEADLOCKS = [
    "python3",
    "-c",
    "import threading; lock = threading.Lock()\nwith lock:\n print('stuck', flush=True)\n with lock: pass",
]
# The machine is busy, and the collector has to be sent.
PATIENT = "--window", 1, "--timeout", 0, "--deadline", 60


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    rig = Kubernetes(tmp_path_factory.mktemp("k"))
    try:
        rig.boot()
        yield rig
    finally:
        rig.close()


@pytest.fixture(autouse=True)
def no_pods_left(cluster):
    yield
    cluster.kubectl("delete", "pods", "--all", "--all-namespaces", "--wait=false")


def attach(cluster, pods, *options):
    return cluster.verdict("attach", "--pods", pods, *PATIENT, *options)


def gaps(verdict):
    return {gap["what"]: gap["why"] for gap in verdict["gaps"]}


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="lends this environment's torch to the pods' Python 3.11")
def test_two_pods_of_one_gloo_job_with_a_stuck_rank(cluster):
    libstdcxx = os.path.realpath(subprocess.check_output(["cc", "-print-file-name=libstdc++.so.6"], text=True).strip())
    lent = {"/site": sysconfig.get_path("purelib"), "/usr/lib/libstdc++.so.6": libstdcxx}
    volumes = [{"name": f"v{at}", "hostPath": {"path": path}} for at, path in enumerate(lent.values())]
    mounts = [{"name": f"v{at}", "mountPath": path, "readOnly": True} for at, path in enumerate(lent)]
    address, labels = "trainer-0", {"training.kubeflow.org/job-name": "llama"}
    for rank, image in enumerate(("hangdoctor", "python")):
        env = {"PYTHONPATH": "/site", "RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": address, "MASTER_PORT": 29500}
        job = container("python3 /jobs/stuck_rank.py", image, env=env, volumeMounts=mounts)
        cluster.pod(f"trainer-{rank}", job, labels=labels, volumes=volumes)
        cluster.wait_for_field(f"trainer-{rank}", ".status.phase", "Running")
        address = cluster.field("trainer-0", ".status.podIP")
    cluster.wait_for_output("trainer-1", "stuck")
    manual = "".join(blocks((ROOT / "docs/clusters.md").read_text(), "sh"))
    assert "hangdoctor attach --pods training.kubeflow.org/job-name=llama" in manual
    via = "--hosts", "trainer-[0-1]", "--match", "stuck_rank", "--via", "kubectl exec -i {host} --"
    for verdict in attach(cluster, "training.kubeflow.org/job-name=llama"), cluster.verdict("attach", *via, *PATIENT):
        culprit = verdict["culprit"]
        assert (verdict["state"], verdict["cause"], verdict["waits_in"]) == ("hung", "socket_wait", "collective")
        assert (culprit["host"], culprit["rank"]) == ("trainer-1", 1)
        assert [culprit["line"]] == marked_lines(roots.JOBS / "stuck_rank.py")
        assert decisive(cluster.verdict("analyze", verdict["bundle"])) == decisive(verdict)
    within = cluster.kubectl("exec", "trainer-0", "--", "sh", "-c", "hangdoctor attach 1 --window 0; true")
    assert "hangdoctor attach --pods" in " ".join(within.split())
    alone = attach(cluster, "trainer-0,trainer-2")
    assert (alone["culprit"]["host"], gaps(alone)["pod trainer-2"]) == ("trainer-2", "there is no such pod")


def test_a_deadlock_is_proven_in_a_locked_down_pod_and_nothing_is_left(cluster):
    cluster.kubectl("create", "namespace", "research")
    cluster.kubectl("wait", "--for=create", "serviceaccount/default", "--namespace=research", "--timeout=90s")
    proxy = container("python3 -m http.server --bind 127.0.0.1", name="proxy")
    cluster.pod("locked", proxy, container(DEADLOCKS, securityContext=LOCKED_DOWN), namespace="research")
    cluster.wait_for_output("locked", "stuck", "--namespace=research")
    verdict = attach(cluster, "pod/locked", "--namespace", "research", "--container", "job")
    assert (verdict["cause"], verdict["proven"], verdict["culprit"]["host"]) == ("lock_cycle", True, "locked")
    assert attach(cluster, "locked", "--context", "research")["state"] == "idle"
    left = "find /tmp /dev/shm /run -type f ! -path '*/secrets/*'; cat /proc/[0-9]*/comm"
    listed = cluster.kubectl("exec", "locked", "--namespace=research", "--container=job", "--", "sh", "-c", left)
    assert set(listed.split()) <= {"python3", "sh", "cat"}
    assert cluster.field("locked", ".spec.ephemeralContainers", "--namespace=research") == ""


def test_pods_that_cannot_be_entered_are_named_and_two_hangs_are_both_reported(cluster):
    labels = {"app": "many"}
    cluster.pod("deadlocked", container(DEADLOCKS), labels=labels)
    cluster.pod(
        "piped", container(["sh", "-c", "python3 /jobs/pipe_wait.py & echo started; sleep 9999"]), labels=labels
    )
    cluster.pod("too-large", container("true", resources={"limits": {"nvidia.com/gpu": 8}}), labels=labels)
    cluster.pod("no-image", container("true", image="absent"), labels=labels)
    cluster.pod("crashed", container(["sh", "-c", "exit 7"]), labels=labels)
    cluster.wait_for_field("crashed", ".status.phase", "Failed")
    cluster.wait_for_field("too-large", ".status.conditions[0].reason", "Unschedulable")
    cluster.wait_for_field("no-image", ".status.containerStatuses[0].state.waiting.reason", "ErrImageNeverPull")
    cluster.wait_for_output("deadlocked", "stuck")
    cluster.wait_for_output("piped", "started")
    done = cluster.run("attach", "--pods", "app=many", *PATIENT, "--output", "many.zip")
    screen, said = " ".join(done.stdout.split()), gaps(cluster.verdict("analyze", "many.zip"))
    assert done.returncode == 3 and screen.startswith("DEADLOCKED") and "Also hung piped" in screen, screen
    assert "(pipe_full, " in screen
    assert "pending" in said["pod too-large"] and "Insufficient nvidia.com/gpu" in said["pod too-large"]
    assert "ErrImageNeverPull" in said["pod no-image"] and "status 7" in said["pod crashed"]


@pytest.mark.parametrize(
    ("options", "says"),
    [
        (["--pods", "absent"], "There is no pod absent in the default namespace"),
        (["--pods", "app=absent", "--namespace", "other"], "No pod matches app=absent in the namespace other"),
        (["--pods", "a", "--context", "absent"], "context was not found for specified context: absent"),
        (["--pods", "app in (a"], "unable to parse requirement"),
    ],
)
def test_kubectls_own_error_is_shown(cluster, options, says):
    done = cluster.run("attach", *options)
    assert done.returncode == 1 and says in " ".join(done.stderr.split())


def test_a_debug_container_is_added_only_when_asked_and_needed_and_only_once(cluster):
    """Root with no SYS_PTRACE cannot read another user's process."""
    as_another = "/usr/bin/setpriv", "--reuid=1000", "--regid=1000", "--clear-groups"
    cluster.pod("closed", container([*as_another, *DEADLOCKS]))
    cluster.pod("open", container("python3 -um http.server --bind 127.0.0.1"))
    cluster.wait_for_output("closed", "stuck")
    cluster.wait_for_output("open", "Serving")
    denied = attach(cluster, "closed")
    assert denied["state"] == "unknown" and "--debug-image" in str(denied["gaps"])
    assert cluster.field("closed", ".spec.ephemeralContainers") == ""
    for _ in range(2):
        verdict = attach(cluster, "closed,open", "--debug-image", "localhost/python:1")
        assert (verdict["cause"], verdict["proven"], verdict["culprit"]["host"]) == ("lock_cycle", True, "closed")
    added = [cluster.field(pod, ".spec.ephemeralContainers[*].name").split() for pod in ("closed", "open")]
    assert list(map(len, added)) == [1, 0]


def test_watch_deletes_only_the_hung_replica_and_healthy_jobs_survive(cluster):
    healthy, replica = ("slow_global", "slow_queue", "slow_local"), {"app": "replicas"}
    for job in healthy:
        rights = LOCKED_DOWN | {"readOnlyRootFilesystem": False}
        command = f"hangdoctor run --timeout 5 --kill -- python3 /jobs/{job}.py"
        cluster.pod(job.replace("_", "-"), container(command, "hangdoctor", securityContext=rights))
    endless = "import time\nprint('started', flush=True)\nfor step in range(10**9): time.sleep(0.5)"
    cluster.pod("advances", container(["python3", "-c", endless], securityContext=LOCKED_DOWN), labels=replica)
    cluster.pod("hangs", container(DEADLOCKS), labels=replica)
    cluster.wait_for_output("hangs", "stuck")
    cluster.wait_for_output("advances", "started")
    watch = *cluster.inside, HANGDOCTOR, "watch", "--timeout", 8, "--kill", "--json", "--pods"
    beside = cluster.start(*watch, "advances", "--metrics", "advances.prom", log="advances.watch")
    hung = cluster.start(*watch, "app=replicas", log="hangs.watch", stdout=subprocess.PIPE)
    assert json.loads(hung.communicate(timeout=150)[0])["proven"] and hung.returncode == 124
    assert "kubectl delete pod hangs\n" in cluster.text("hangs.watch")
    cluster.kubectl("wait", "--for=delete", "pod/hangs", "--timeout=90s")
    for pod in (job.replace("_", "-") for job in healthy):
        cluster.wait_for_field(pod, ".status.containerStatuses[0].state.terminated.exitCode", 0)
        assert cluster.kubectl("logs", pod) == "finished\n"
    cluster.wait_for_text('hangdoctor_step{file="advances.prom",target="pods advances"}', "advances.prom")
    cluster.kubectl("delete", "pod", "advances")
    assert beside.wait(90) == 0 and "pods advances has ended" in cluster.text("advances.watch")
    assert "Bundle" not in cluster.text("advances.watch")


def test_a_deleted_pod_gets_its_own_grace_period(cluster):
    """Its first process has no handler for SIGTERM, so the pod stays until that period is over."""
    spec = {"containers": [container(DEADLOCKS)], "restartPolicy": "Never", "terminationGracePeriodSeconds": 600}
    manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "saves"}, "spec": spec}
    cluster.kubectl("create", "--validate=false", "--filename=-", input=json.dumps(manifest))
    cluster.wait_for_output("saves", "stuck")
    assert cluster.run("watch", "--timeout", 8, "--kill", "--pods", "saves", timeout=150).returncode == 124
    assert cluster.field("saves", ".metadata.deletionGracePeriodSeconds") == "600"
    assert cluster.field("saves", ".status.phase") == "Running"
