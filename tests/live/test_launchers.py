"""--via, host lists, and hosts that answer badly. Every "host" is this machine."""

import sys

import pytest

from tests.support import scenarios

LAUNCHER = """
import os, subprocess, sys, time
host, *command = sys.argv[1:]
open("launched", "a").write(host + "\\n")
if host == "silent":
    time.sleep(1e6)
if host == "refuses":
    sys.exit("error: no such pod")
if host == "newer":
    print('hangdoctor:hello {"protocol":99,"format":99,"version":"9.0"}', flush=True)
    time.sleep(1e6)
print("Welcome to", host, flush=True)
if host in ("halfway", "garbled"):
    lines = list(filter(None, subprocess.check_output(command, text=True).splitlines()))
    print(*lines[:2], *(lines[-1:] if host == "garbled" else ()), sep="\\n", flush=True)
    time.sleep(1e6)
os.execv(command[0], command)
"""


def via(lab, *hosts):
    (lab.folder / "launch it.py").write_text(LAUNCHER)
    return [
        "attach",
        *hosts,
        "--match",
        f"{lab.mark}$",
        "--via",
        f"{sys.executable} 'launch it.py' {{host}}",
        "--window",
        1,
    ]


@pytest.fixture
def job(lab):
    return lab.script("import threading\nlock = threading.Lock()\nready()\nwith lock, lock: pass", lab.mark)


@pytest.mark.parametrize(
    ("host", "kind", "why"),
    [
        ("silent", "unreachable", "no answer by the deadline"),
        ("refuses", "unreachable", "no such pod"),
        ("newer", "mismatch", "9.0"),
        ("halfway", "stalled", "half-way"),
        ("garbled", "failed", "damaged"),
    ],
)
def test_a_host_that_answers_badly_is_a_named_gap(lab, job, host, kind, why):
    verdict = lab.verdict(*via(lab, "--hosts", f"a,{host}"), "--deadline", 12)
    (gap,) = (each for each in verdict["gaps"] if each["host"] == host)
    assert (gap["kind"], verdict["cause"], verdict["culprit"]["host"]) == (kind, "lock_cycle", "a") and why in gap[
        "why"
    ]
    assert lab.pids() == [job.pid]


def test_a_host_file_as_people_write_it(lab, job):
    (lab.folder / "hosts").write_bytes("\ufeff# ours\r\na slots=8\r\n\r\n  b[1-2]:8  # new\r\na\r\n".encode())
    lab.verdict(*via(lab, "--hostfile", "hosts"))
    assert sorted(lab.text("launched").split()) == ["a", "b1", "b2"]


@pytest.mark.parametrize("hosts", ["-oProxyCommand=x", "a;b", "$(id)", "gpu[1-", "gpu[1-99999999]", "", "@all"])
def test_a_bad_host_name_reaches_no_launcher(desk, hosts):
    done = desk.run(*via(desk, f"--hosts={hosts}"))
    assert done.returncode == 2 and "gpu[01-16]" in done.stderr and desk.text("launched") == ""


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["--hosts", "a"], "--match"),
        (["--hosts", "a", "--match", "("], "regular expression"),
        (["--hosts", "a", "--match", "x", "--via", "kubectl exec"], "{host}"),
        (["--hosts", "a", "--match", "x", "--via", "'{host}"], "quotes"),
        (["--slurm", "12; reboot"], "job id"),
    ],
)
def test_bad_arguments(desk, arguments, says):
    done = desk.run("attach", *arguments)
    assert done.returncode == 2 and says in done.stderr


def test_bundles_of_different_jobs_are_each_reported(lab, job):
    lab.attach(job, "-o", "a.zip")
    lab.attach(scenarios.start(lab, "threads.sleeps_for_days"), "-o", "b.zip", window=0)
    verdict = lab.verdict("analyze", "a.zip", "b.zip")
    (other,) = verdict["other_runs"]
    assert (verdict["culprit"]["pid"], other["cause"]) == (job.pid, "sleeping")
