"""The real command in containers with Docker's default rights: runc under both seccomp profiles, and gVisor."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.rigs import roots
from tests.rigs.containers import DOCKER, DOCKER_20_10, GVISOR, USER, Container
from tests.support import needs

pytestmark = [needs.root, needs.programs("runc", "runsc", "mmdebstrap")]

DEADLOCK = "exec python3 /jobs/deadlock.py"
HEALTHY = ["slow_global.py", "slow_queue.py", "slow_local.py", "healthy.py sleeps 30"]
# gVisor has a Yama of its own, at scope 1.
READABLE = {
    "docker": {"platform": DOCKER, "user": USER},
    "docker 20.10": {"platform": DOCKER_20_10, "user": USER},
    "gvisor": {"platform": GVISOR, "cap_add": ["SYS_PTRACE"]},
}


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return roots.package(tmp_path_factory.mktemp("package"))


@pytest.fixture
def start(tmp_path, package):
    with contextlib.ExitStack() as cleanup:
        yield lambda command, platform, **rights: cleanup.enter_context(
            contextlib.closing(Container(platform, tmp_path, package, command, **rights))
        )


def side_by_side(work, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return dict(zip(items, threads.map(work, items), strict=True))


def checks(box):
    done = box.exec("hangdoctor check --json")
    answer = json.loads(done.stdout)
    assert done.returncode == (0 if answer["ready"] else 1)
    return answer["ready"], {each["name"]: each for each in answer["checks"]}


@pytest.mark.parametrize(
    ("rig", "reader", "advice"),
    [
        ("docker", "process_vm_readv", "--cap-add PERFMON"),
        ("docker 20.10", "/proc/PID/mem", "even with PERFMON"),
        ("gvisor", "/proc/PID/mem", None),
    ],
)
def test_a_deadlock_is_proven_and_check_says_what_works(start, rig, reader, advice):
    box = start(DEADLOCK, **READABLE[rig])
    box.wait_for_text("ready")
    ready, found = checks(box)
    assert ready and found["Python stacks"]["passed"] and reader in found["memory"]["detail"], found
    native = found["native stacks"]
    assert not native["passed"] and (advice in native["remedy"] if advice else native["remedy"] is None), native
    verdict = box.attach("1")
    assert (verdict["cause"], verdict["proven"]) == ("lock_cycle", True), verdict
    assert verdict["chain"][0]["source"] == "with second:"


def test_perfmon_does_what_check_says(start):
    _, found = checks(start("exec sleep 600", DOCKER, cap_add=["PERFMON"]))
    assert found["native stacks"]["passed"], found


@pytest.mark.parametrize(
    ("rights", "remedy"),
    [({"platform": DOCKER, "user": USER}, f"docker exec -u {USER}"), ({"platform": GVISOR}, "--cap-add SYS_PTRACE")],
    ids=["across users", "gvisor without SYS_PTRACE"],
)
def test_a_denial_is_a_gap_with_its_remedy(start, rights, remedy):
    box = start(DEADLOCK, **rights)
    box.wait_for_text("ready")
    done = box.exec("hangdoctor attach 1 --window 0.5", user=0)
    said = " ".join(done.stdout.split())
    assert done.returncode == 5 and "no permission to read" in said and "Read 0 of 1" in said and remedy in said, said


def test_check_fails_under_gvisor_without_sys_ptrace(start):
    ready, found = checks(start("exec sleep 600", GVISOR))
    assert not ready and "--cap-add SYS_PTRACE" in found["ptrace"]["remedy"]
    assert not found["Python stacks"]["passed"] and not found["memory"]["passed"]


@pytest.mark.parametrize("rig", READABLE)
def test_healthy_jobs_are_not_hung(start, rig):
    box = start("exec sleep 600", **READABLE[rig])

    def attach(job):
        done = box.exec(f"python3 /jobs/{job} >job.log 2>&1 & hangdoctor attach $! --json; kill $!")
        return json.loads(done.stdout)

    # Each lasts for 30 s, so under gVisor, which is slow, they do not share the processors.
    verdicts = {job: attach(job) for job in HEALTHY} if rig == "gvisor" else side_by_side(attach, HEALTHY)
    assert all(each["state"] in ("progressing", "slow", "unknown") for each in verdicts.values()), verdicts
    assert verdicts[HEALTHY[-1]]["state"] != "unknown", verdicts


def test_healthy_jobs_survive_run_with_kill(start):
    """All at once, since they only sleep."""
    boxes = {rig: start("exec sleep 600", **rights) for rig, rights in READABLE.items()}
    command = "hangdoctor run --timeout 5 --kill -- python3 /jobs/{}"
    cases = [(rig, job) for rig in boxes for job in HEALTHY]
    for case, done in side_by_side(lambda case: boxes[case[0]].exec(command.format(case[1])), cases).items():
        assert (done.returncode, done.stdout) == (0, "finished\n"), (case, done.stderr)


@pytest.mark.parametrize("platform", [DOCKER_20_10, GVISOR], ids=["docker 20.10", "gvisor"])
def test_run_as_the_first_process_ends_a_deadlock(start, platform):
    """With no capability: under gVisor's Yama it makes the job readable itself."""
    box = start("exec hangdoctor run --timeout 5 --kill -- python3 /jobs/deadlock.py", platform, user=USER)
    assert box.wait() == 124 and "DEADLOCKED" in box.log, box.log


@pytest.mark.parametrize("platform", [DOCKER, GVISOR], ids=["docker", "gvisor"])
def test_run_as_the_first_process_passes_sigterm_on(start, platform):
    box = start("exec hangdoctor run -- python3 /jobs/ends_on_sigterm.py", platform, user=USER)
    box.wait_for_text("ready")
    box.signal("TERM")
    assert box.wait() == 7 and "Traceback" not in box.log, box.log
