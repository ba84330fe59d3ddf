"""A shared cluster is read with the job, and is never among what `--kill` would end. Its processes are stand-ins."""

import os
import sys

import hangdoctor
from hangdoctor.watch.jobs.membership import Membership
from tests.support.harness import wait_for

HOLDS_A_LOG = """
import os, subprocess, sys, time
log = open(sys.argv[1], "w")
for each in sys.argv[2:]:
    subprocess.Popen([sys.executable, __file__, each])
open(f"{log.name}.pid", "w").write(f"{os.getpid()}\\n")
time.sleep(1e6)
"""


def test_a_cluster_is_read_and_not_owned(lab):
    logs = lab.folder / "session_2026-01-02_03-04-05_6_7" / "logs"
    logs.mkdir(parents=True)
    (lab.folder / "member.py").write_text(HOLDS_A_LOG)
    (lab.folder / "raylet").symlink_to(os.path.realpath(sys.executable))
    names = "raylet.out", "python-core-worker-a", "python-core-driver-01000000", "python-core-driver-02000000"
    paths = [logs / each for each in names]
    lab.start(lab.folder / "raylet", "member.py", *paths[:2])
    for path in paths[2:]:
        lab.start(sys.executable, "member.py", path)
    files = [logs / f"{each}.pid" for each in names]
    wait_for(lambda: all(each.exists() and each.read_text().endswith("\n") for each in files), "the stand-ins")
    raylet, worker, driver, other_driver = (int(each.read_text()) for each in files)

    def read_from(pid):
        return {each.pid for each in hangdoctor.capture(pid, window=0).snapshots[0].processes}

    def owned_by(pid):
        (membership := Membership([pid])).refresh()
        return {each.pid for each in membership.processes()}

    assert read_from(driver) == {driver, raylet, worker}
    assert read_from(worker) == {driver, other_driver, raylet, worker}
    assert owned_by(driver) == {driver}
    assert owned_by(worker) == {worker}
