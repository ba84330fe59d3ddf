"""attach, demo and check, as a user meets them."""

import json
import os
import pty
import re
import signal
import stat
import sys
import time
from pathlib import Path

import psutil
import pytest

import hangdoctor
from tests.support import needs, scenarios
from tests.support.harness import HANGDOCTOR, members, wait_for
from tests.support.posting import decisive

VERDICT_KEYS = {
    "format", "state", "proven", "certificate", "stalled_s", "waits_in", "cause", "confidence", "culprit",
    "summary", "chain", "ranks", "collectives", "evidence", "advice", "gaps", "bundle", "other_hangs", "ended",
    "from_text",
    "lateness", "slowdown", "differences", "locals",
    "fingerprint", "checkpoint",
}  # fmt: skip


@pytest.fixture
def deadlock(lab):
    return scenarios.start(lab, "locks.two_locks")


def test_demo_diagnoses_leaves_a_bundle_and_cleans_up(desk):
    done = desk.run("demo")
    assert done.returncode == 0
    assert "DEADLOCKED" in done.stdout and "with metrics_lock:" in done.stdout
    assert desk.verdict("analyze", *desk.bundles())["cause"] == "lock_cycle"
    assert desk.pids() == [] and os.listdir(desk.folder / "tmp") == []


def test_verdict_and_bundle_keep_their_contract(lab, deadlock):
    verdict = lab.attach(deadlock)
    (bundle,) = lab.bundles()
    assert verdict.keys() == VERDICT_KEYS and verdict["format"] == 1
    assert verdict["culprit"].keys() == {"host", "rank", "pid", "tid", "file", "line", "function"}
    assert re.fullmatch(rf"hangdoctor-\d{{8}}-\d{{6}}-{deadlock.pid}\.zip", verdict["bundle"])
    assert stat.S_IMODE(bundle.stat().st_mode) == 0o600
    inside = members(bundle)
    assert inside.keys() == {
        "manifest.json",
        "report.md",
        "report.html",
        "verdict.json",
        "stacks.txt",
        "capture.json",
        "contents.txt",
    }
    assert json.loads(inside["manifest.json"])["hangdoctor"] == hangdoctor.__version__
    assert json.loads(inside["verdict.json"]) == lab.verdict("analyze", bundle)
    assert decisive(json.loads(inside["verdict.json"])) == decisive(verdict)


def test_a_proven_deadlock_ends_the_window(lab, deadlock):
    verdict = lab.attach(deadlock, window=3600)
    assert (verdict["proven"], verdict["confidence"]) == (True, "high")


def test_one_sample_shows_no_hang_but_names_the_cause(lab, deadlock):
    verdict = lab.attach(deadlock, window=0)
    assert (verdict["state"], verdict["cause"], verdict["proven"]) == ("unknown", "lock_cycle", False)


def test_a_healthy_job_gets_two_lines(lab):
    done = lab.run("attach", scenarios.start(lab, "threads.counts_in_an_attribute").pid, "--window", 1)
    assert (done.returncode, len(done.stdout.splitlines()), done.stderr) == (0, 2, "")


@needs.torch
def test_any_pid_of_a_job_finds_all_of_it(lab):
    launcher = scenarios.start(lab, "training.torchrun_worker_on_a_socket")
    family = psutil.Process(launcher.pid).children(recursive=True)
    thread = family[0].threads()[-1].id
    for pid in (family[0].pid, family[-1].pid, thread):
        verdict = lab.attach(pid, window=0)
        assert (verdict["cause"], verdict["culprit"]["rank"]) == ("socket_wait", 1)
    assert lab.attach(launcher, "--pause", window=0)["cause"] == "socket_wait"


def test_wakes_no_thread_and_leaves_a_stopped_job_stopped(lab, deadlock):
    def switches():
        return [
            re.findall(r"ctxt_switches:\s+(\d+)", (task / "status").read_text())
            for task in sorted(Path(f"/proc/{deadlock.pid}/task").iterdir())
        ]

    before = switches()
    assert lab.attach(deadlock)["proven"]
    assert switches() == before
    deadlock.send_signal(signal.SIGSTOP)
    wait_for(lambda: psutil.Process(deadlock.pid).status() == "stopped", "the stop")
    assert lab.attach(deadlock)["cause"] == "stopped"
    assert psutil.Process(deadlock.pid).status() == "stopped"


def test_takes_no_data_from_a_full_pipe(lab):
    job = lab.script("import sys\nready()\nsys.stdout.write('x' * 200000)", stdout=-1)
    assert lab.attach(job)["cause"] == "pipe_full"
    assert len(job.stdout.read()) == 200000


def test_the_code_of_python_dash_c_is_the_users_own(lab):
    code = "import os, time\nopen('ready.0', 'w')\nwhile not os.path.exists('shard'):\n    time.sleep(0.5)"
    job = lab.start(sys.executable, "-u", "-c", code)
    lab.wait_until_ready()
    verdict = lab.attach(job)
    assert (verdict["state"], verdict["cause"], verdict["chain"][0]["source"]) == (
        "hung",
        "sleeping",
        "while not os.path.exists('shard'):",
    )


def test_all_and_explain(lab, deadlock):
    report = lab.run("attach", deadlock.pid, "--all", "--explain").stdout
    assert "_bootstrap" in report
    assert all(step in report for step in ("1. Topology", "2. Progress", "5. Cause", "system call futex"))


def test_pause_warns_and_the_job_goes_on(lab):
    job = scenarios.start(lab, "threads.counts_in_an_attribute")
    done = lab.run("attach", job.pid, "--pause", "--window", 1)
    assert done.returncode == 0 and "stops each process" in done.stderr
    assert psutil.Process(job.pid).status() == "running"


def test_own_rules_decide_and_travel_in_the_bundle(lab):
    job = lab.script("import time\ndef next_ticket():\n    ready()\n    time.sleep(1e6)\nnext_ticket()")
    rules = (
        '\ufeff[[wait]]\r\nname = "tickets"\r\nfunction = "next_ticket"\r\nmechanism = "idle"\r\ndoing = "a ticket"\r\n'
    )
    (lab.folder / "own.toml").write_text(rules)
    assert lab.attach(job, "--rules", "own.toml", "-o", "b.zip")["state"] == "idle"
    assert lab.verdict("analyze", "b.zip")["state"] == "idle"


@pytest.mark.parametrize(
    ("row", "key"),
    [
        ('mechanism = "nap"\nfunction = "f"', "wait[0].mechanism"),
        ('mechanism = "idle"\nfunction = "("', "wait[0].function"),
        ('mechanism = "idle"\nfuncion = "f"', "funcion"),
        ('mechanism = "idle"', "needs one of"),
        ("mechanism = idle", "line 4"),
    ],
)
def test_a_bad_rule_is_refused_with_its_file_and_key(desk, row, key):
    (desk.folder / "own.toml").write_text(f'[[wait]]\nname = "x"\ndoing = "x"\n{row}\n')
    done = desk.run("attach", os.getpid(), "--rules", "own.toml")
    assert done.returncode == 1 and "own.toml" in done.stderr and key in done.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "says"),
    [
        (["4194303"], 1, "no process 4194303"),
        (["0"], 1, "no process 0"),
        (["train.py"], 2, "PID"),
        (["1", "--window", "-1"], 2, "window"),
        (["1", "--window", "nan"], 2, "window"),
        (["1", "--window", "10", "--deadline", "5"], 2, "deadline"),
        (["1", "--json", "--markdown"], 2, "Give one"),
        (["1", "--slurm", "5"], 2, "Give one"),
        ([], 2, "attach PID"),
    ],
)
def test_bad_arguments(desk, arguments, status, says):
    done = desk.run("attach", *arguments)
    assert (done.returncode, done.stdout, desk.bundles()) == (status, "", []) and says in done.stderr


def test_a_job_that_ends_half_way(lab):
    job = lab.script("ready()\ninput()")
    attach = lab.start(HANGDOCTOR, "attach", job.pid, "--window", 20, log="report")
    wait_for(lambda: "hangdoctor-read" in lab.own_processes().values(), "the probes")
    job.kill()
    job.wait()
    assert attach.wait(30) in (1, 5)
    assert re.search("ended|no process", lab.text("report")) and "Traceback" not in lab.text("report")


@pytest.mark.parametrize("target", ["taken.zip", "link.zip", "dangling.zip", "no/such/folder.zip", "/proc/b.zip"])
def test_a_bundle_that_cannot_go_there_goes_to_the_temporary_folder(lab, deadlock, target):
    (lab.folder / "taken.zip").write_text("precious")
    (lab.folder / "link.zip").symlink_to("taken.zip")
    (lab.folder / "dangling.zip").symlink_to("elsewhere")
    verdict = lab.attach(deadlock, "-o", target)
    assert [Path(verdict["bundle"])] == lab.bundles("tmp") and verdict["cause"] == "lock_cycle"
    assert lab.text("taken.zip") == "precious" and not (lab.folder / "elsewhere").exists()


@needs.root
def test_under_sudo_the_bundle_is_the_callers(lab, deadlock):
    lab.attach(deadlock, env={"SUDO_UID": "1234", "SUDO_GID": "567", "PATH": "/usr/bin:/bin"})
    found = lab.bundles()[0].stat()
    assert (found.st_uid, found.st_gid) == (1234, 567)


@pytest.mark.parametrize(("variables", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_on_a_terminal(lab, deadlock, variables, coloured):
    ours, theirs = pty.openpty()
    attach = lab.start(
        HANGDOCTOR,
        "attach",
        deadlock.pid,
        env={"TERM": "xterm", "NO_COLOR": ""} | variables,
        stdout=theirs,
        stderr=theirs,
    )
    os.close(theirs)
    shown = b""
    with pytest.raises(OSError):
        while True:
            shown += os.read(ours, 4096)
    assert attach.wait() == 3 and b"DEADLOCKED" in shown
    assert (b"\x1b[" in shown, b"sampling" in shown) == (coloured, coloured)


def test_python_api(lab, deadlock):
    capture = hangdoctor.capture(deadlock.pid, window=1)
    verdict, path = hangdoctor.diagnose(capture), hangdoctor.save(capture, lab.folder, full=True)
    assert verdict.cause == "lock_cycle" and hangdoctor.load(path) == capture
    with pytest.raises(hangdoctor.HangdoctorError, match="exists"):
        hangdoctor.save(capture, path)


def test_pause_is_not_advised_once_it_was_given(lab):
    """Under setarch, hangdoctor has no tables with which to unwind."""
    job = lab.script("import threading\nready()\nthreading.Event().wait()")
    assert "add --pause" in str(lab.attach(job, window=0, before=["setarch", "linux32"]))
    assert "add --pause" not in str(lab.attach(job, "--pause", window=0, before=["setarch", "linux32"]))


def test_check_passes_here(lab):
    done = lab.run("check", "--json", env={"PATH": "/usr/bin:/bin"})
    assert done.returncode == 0 and json.loads(done.stdout)["ready"]


def test_check_names_what_is_missing(lab):
    done = lab.run("check", env={"HANGDOCTOR_PY_SPY": "/nowhere"})
    assert done.returncode == 1 and "pip install py-spy" in done.stdout


@needs.root
def test_check_in_a_container_without_the_capability(lab):
    done = lab.run("check", before=["unshare", "-pf", "--mount-proc", "setpriv", "--bounding-set", "-sys_ptrace"])
    assert "--cap-add SYS_PTRACE" in done.stdout and "securityContext" in done.stdout


def test_stall_is_dated_from_before_the_window(lab):
    job, began = lab.script("import threading\nready()\nthreading.Event().wait()"), time.monotonic()
    lab.attach(job)
    before_window = time.monotonic() - began
    assert lab.attach(job, window=0.3)["stalled_s"] >= before_window - 0.2 > 0.5


@needs.root
def test_a_frozen_control_group(lab):
    job = lab.script("import time\nready()\ntime.sleep(1e6)")
    old = Path("/sys/fs/cgroup/freezer")
    group, (file, frozen, thawed) = (
        (old, ("freezer.state", "FROZEN", "THAWED")) if old.exists() else (old.parent, ("cgroup.freeze", "1", "0"))
    )
    (group := group / f"test-{lab.mark}").mkdir()
    try:
        (group / "cgroup.procs").write_text(str(job.pid))
        (group / file).write_text(frozen)
        assert "frozen cgroup" in lab.attach(job)["summary"]
    finally:
        (group / file).write_text(thawed)
        job.kill()
        job.wait()
        group.rmdir()


@needs.root
def test_a_full_dev_shm_is_named(lab):
    code = """import torch
def load(index):
    ready()
    return torch.ones(10**6)
for batch in torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: load(0), batch_size=None): pass
"""
    mounted = 'mount -t tmpfs -o size=1m shm /dev/shm && exec "$@"'
    job = lab.script(code, before=["unshare", "-m", "sh", "-c", mounted, "sh"])
    verdict = lab.attach(job)
    assert verdict["waits_in"] == "dataloader" and "/dev/shm is full" in str(verdict["evidence"])


def test_imports_stay_light(desk):
    code = (
        "import sys, hangdoctor; hangdoctor.Watchdog; print({'typer', 'rich', 'pynvml', 'torch'} & sys.modules.keys())"
    )
    desk.start(sys.executable, "-c", code).wait()
    assert desk.text() == "set()\n"
