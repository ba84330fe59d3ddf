"""The collector finds a Slurm job's orphans, in control groups that are named as Slurm 26.05 names them."""

import json
import sys
from pathlib import Path

import pytest

from tests.support import needs
from tests.support.harness import wait_for

ROOTS = [path for path in map(Path, ("/sys/fs/cgroup/unified", "/sys/fs/cgroup")) if (path / "cgroup.procs").exists()]
pytestmark = [needs.root, pytest.mark.skipif(not ROOTS, reason="needs cgroup v2")]

JOB, OTHER_JOB = "4000000001", "4000000002"
WAITS = "import sys, time; open(sys.argv[1], 'w').close(); time.sleep(1e6)"
TITLED = f"import setproctitle; setproctitle.setproctitle('VLLM::EngineCore'); {WAITS}"
FINDS = f"""
import os
from hangdoctor.observe.job.discovery import find_slurm_job
print(list(find_slurm_job("{JOB}", os.getpid()))[-1])
"""


@pytest.fixture
def in_group(lab):
    """Gives the words that start a command in a control group below the test's own."""
    top = ROOTS[0] / f"hangdoctor-{lab.mark[:8]}"

    def words(path):
        (top / path).mkdir(parents=True, exist_ok=True)
        return "sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', top / path

    yield words
    lab.close()
    wait_for(lambda: "populated 0" in (top / "cgroup.events").read_text(), "the groups to be empty")
    for group in sorted(top.glob("**/"), reverse=True):
        group.rmdir()


@pytest.mark.parametrize("folder", ["s5K1KKYAYG5D00", f"job_{JOB}"])
def test_a_process_is_found_by_either_sign_and_another_jobs_is_not(lab, in_group, folder):
    def start(name, group, code, **variables):
        process = lab.start(*in_group(group), sys.executable, "-c", code, name, env=variables)
        wait_for((lab.folder / name).exists, lab.text)
        return process.pid

    wanted = [
        start("no variables", f"{folder}/step_0/user/task_0", WAITS),
        start("batch", f"{folder}/step_batch/user/task_0", TITLED),
        start("titled", "no-slurm-groups", TITLED, SLURM_JOB_ID=JOB, SLURM_STEP_ID="0"),
    ]
    start("ssh session", f"{folder}/step_extern/user/task_0", WAITS)
    start("the collector's own", f"{folder}/step_7/user/task_0", WAITS)
    start("neighbour", "s5K1KKYAYG5E00/step_0/user/task_0", TITLED, SLURM_JOB_ID=OTHER_JOB, SLURM_STEP_ID="0")
    own = in_group(f"{folder}/step_7/user/task_0")
    variables = {"SLURM_JOB_ID": JOB, "SLURM_STEP_ID": "7"}
    assert lab.start(*own, sys.executable, "-c", FINDS, env=variables, log="found").wait() == 0, lab.text("found")
    assert sorted(json.loads(lab.text("found"))) == sorted(wanted)
