"""A default bundle of a real job holds its structure, and what a maintainer asks for, but not its contents."""

import importlib.metadata
import json
import subprocess
import sys

import pytest

import hangdoctor
from tests.support import needs, recordings
from tests.support.harness import HANGDOCTOR, members, wait_for
from tests.support.posting import decisive
from tests.support.watching import metrics

PRIVATE = ("Ingeborg", "Marten5reed", "4012888888881881", "biopsy", "Quillon", "divorce", "Sandoval", "Thistle")
JOB = '''import threading
print("request from Ingeborg: my biopsy came back", flush=True)
scan = open("Quillon.dcm", "w")
def login(*words):
    card = int("4012888888881881")
    letter = """
        Sandoval
    """
    threading.Event().wait()  # the divorce case
(thread := threading.Thread(target=lambda: login("etl", "Marten5reed"), name="Thistle")).start()
ready()
thread.join()
'''


def leaks(*texts):
    return [word for word in PRIVATE if word in "".join(texts)]


def test_what_is_passed_on_and_what_the_owner_sees(lab):
    job = lab.script(JOB, "--patient", "Ingeborg", "--epochs", "3")
    owners = lab.attach(job, "-o", "default.zip")
    inside = members(lab.folder / "default.zip")
    pasted = lab.run("attach", job.pid, "--window", 0, "--markdown", "--all", "-o", "other.zip")
    assert leaks(*inside.values(), pasted.stdout, pasted.stderr) == []
    assert "Thistle" in owners["summary"]
    assert decisive(lab.verdict("analyze", "default.zip")) == decisive(owners)
    for kept in (
        "train.py --patient _cut_ --epochs 3",
        'letter = "..."',
        "threading.Event().wait()",
        "(1 line left out)",
    ):
        assert kept in inside["report.md"]


def test_a_full_bundle_says_so_and_can_be_made_postable(lab):
    verdict = lab.attach(lab.script(JOB), "--full", "-o", "full.zip")
    full = members(lab.folder / "full.zip")
    assert full["report.md"].startswith("**NOT FOR POSTING")
    assert leaks(full["contents.txt"]) == ["Ingeborg", "4012888888881881", "biopsy", "Quillon", "divorce", "Thistle"]
    assert lab.verdict("analyze", "full.zip") == verdict | {"bundle": None}
    assert lab.run("analyze", "full.zip", "--full", "--markdown").stdout.startswith("**NOT FOR POSTING")
    pasted = lab.run("analyze", "full.zip", "--markdown").stdout
    lab.run("analyze", "full.zip", "-o", "new.zip")
    assert leaks(pasted, *members(lab.folder / "new.zip").values()) == []
    assert decisive(lab.verdict("analyze", "new.zip")) == decisive(verdict)


def test_what_a_job_logs_as_it_dies(lab):
    code = """import os, sys, time
for step in range(10**9):
    if os.path.exists("now"):
        sys.exit("Dear " + "ingeborg".title() + "\\nTimed out waiting 1500ms for recv operation, " + "thistle".title())
    time.sleep(0.1)
"""
    run = lab.start(HANGDOCTOR, "run", "--metrics", "job.prom", "--", *lab.write(code))
    wait_for(lambda: any(key[0] == "hangdoctor_step" for key in metrics(lab)), lab.text)
    (lab.folder / "now").touch()
    assert run.wait(60) == 1
    inside = members(*lab.bundles())
    assert leaks(*inside.values()) == [] and "1500ms for recv operation" in inside["report.md"]


def test_the_versions_are_those_of_the_imported_packages(lab):
    """No frame is in either package, and PyYAML's module has another name."""
    job = lab.script("import psutil, yaml\nready()\ninput()")
    packages = hangdoctor.load(lab.folder / lab.attach(job, window=0)["bundle"]).snapshots[0].packages
    assert {name.lower(): version for name, version in packages.items()}.items() >= {
        (name, importlib.metadata.version(name)) for name in ("psutil", "pyyaml")
    }
    assert packages.keys().isdisjoint(("torch", "uvicorn", "pytest"))


@needs.programs("git")
@pytest.mark.parametrize(
    "then", ["true", "git pack-refs --all", "git checkout -q --detach", "git worktree add -q tree"]
)
def test_the_scripts_commit(lab, then):
    script = f"git init -q; git -c user.name=t -c user.email=t@localhost commit -q --allow-empty -m t; {then}"
    folder = "tree" if "worktree" in then else "src"
    commit = subprocess.check_output(
        f"{script}; mkdir -p {folder}; git rev-parse HEAD", shell=True, cwd=lab.folder, text=True
    )
    job = lab.script("ready()\ninput()", name=f"{folder}/train.py")
    assert commit[:12] in members(lab.folder / lab.attach(job, window=0)["bundle"])["report.md"]


HOLDER = """import fcntl, os, time
lock = open("shared.lock", "w")
fcntl.flock(lock, fcntl.LOCK_EX)
os.setresuid(65534, 65534, 65534)
def Sandoval():
    print("holding", flush=True)
    time.sleep(10**6)
Sandoval()
"""


@needs.root
@pytest.mark.parametrize("flags", [[], ["--full"]])
def test_another_users_process_is_only_named(lab, flags):
    (lab.folder / "Quillon.py").write_text(HOLDER)
    holder = lab.start(sys.executable, "Quillon.py", "--Ingeborg", log="holder.log")
    lab.wait_for_text("holding", "holder.log")
    job = lab.script('import fcntl\nlock = open("shared.lock")\nready()\nfcntl.flock(lock, fcntl.LOCK_EX)')
    verdict = lab.attach(job, *flags)
    assert (verdict["cause"], verdict["culprit"]["pid"]) == ("file_lock", holder.pid)
    assert leaks(json.dumps(verdict), *members(lab.folder / verdict["bundle"]).values()) == []
    assert decisive(lab.verdict("analyze", verdict["bundle"])) == decisive(verdict)


def test_bundles_of_two_runs_are_each_reported(desk):
    names = ("threads-asyncio-server.zip", "locks-two-locks.zip", "processes-pool-worker-killed.zip")
    paths = [recordings.SAMPLES / name for name in names]
    done = desk.run("analyze", *paths)
    assert done.returncode == 3 and "3 different runs" in done.stderr and "hosts" not in done.stdout
    assert all(desk.run("analyze", path).stdout in done.stdout for path in paths)
    verdict = desk.verdict("analyze", *paths, "-o", "new.zip")
    assert [run["cause"] for run in (verdict, *verdict["other_runs"])] == ["lock_cycle", "child_died", None]
    assert [hang["cause"] for hang in verdict["other_hangs"]] == ["child_died"]
    assert [path.name for path in desk.bundles()] == ["new-2.zip", "new-3.zip", "new.zip"]
