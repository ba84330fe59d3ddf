"""`hangdoctor run` does nothing that could cost its job, and no stream of the job's can hold the watchdog up."""

import base64
import os
import random
import signal
import subprocess
import sys

import pytest

from tests.support import cuda_torch, needs
from tests.support.harness import HANGDOCTOR, is_running, members, wait_for
from tests.support.watching import boxed, watch

NCCL_JOB = """
import time, torch, torch.distributed as dist
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda", 0))
dist.all_reduce(torch.zeros(4, device="cuda"))
time.sleep(2)  # torch makes its pipe on another thread
dist.destroy_process_group()
"""
HANGS = "import threading\nready()\nthreading.Event().wait()"


def added(desk, *arguments, env=None, before=()):
    """The variables that the job gains. Its last argument prints them."""
    done = desk.run("run", *arguments, env=env, before=before)
    got = dict(entry.partition("=")[::2] for entry in done.stdout.split("\0") if entry)
    return {name: value for name, value in got.items() if name.startswith(("TORCH", "NCCL")) and name not in desk.env}


def read_only(*folders):
    mounts = "".join(f"mount --rbind {folder} {folder}; mount -o remount,bind,ro {folder}; " for folder in folders)
    return "unshare", "-mn", "sh", "-ec", f'ip link set lo up; mount --bind . .; {mounts}cd "$PWD"; exec "$@"', "sh"


@needs.root
@pytest.mark.parametrize(
    ("flags", "folders"), [([], ["/tmp"]), (["--ask-nccl"], ["/tmp"]), (["--ask-nccl"], ["/tmp", "/dev/shm"])]
)
def test_an_nccl_job_runs_without_a_warning_where_tmp_is_read_only(nccl_lab, flags, folders):
    nccl_lab.write(NCCL_JOB)
    done = nccl_lab.run("run", *flags, "--", cuda_torch.PYTHON, "train.py", before=read_only(*folders))
    assert done.returncode == 0 and "deprecated" not in done.stderr, done.stderr


def test_a_job_of_a_recent_torch_gains_no_variable(desk):
    assert added(desk, "env", "-0", env={"PATH": f"{os.path.dirname(sys.executable)}:/usr/bin"}) == {}


def test_the_pipe_is_named_only_for_ask_nccl_and_the_users_own_is_kept(desk):
    name = "TORCH_NCCL_DEBUG_INFO_PIPE_FILE"
    assert added(desk, "--ask-nccl", "env", "-0")[name].startswith("/tmp/hangdoctor-run-")
    assert added(desk, "--ask-nccl", "env", "-0", env={name: "mine"}) == {name: "mine"}


@pytest.mark.parametrize(
    ("version", "theirs", "gains"),
    [
        ("2.6.0+cu124", {}, {"TORCH_NCCL_TRACE_BUFFER_SIZE": "2000"}),
        ("2.8.0", {}, {"TORCH_FR_BUFFER_SIZE": "2000"}),
        ("2.10.0a0+git", {}, {"TORCH_FR_BUFFER_SIZE": "2000"}),
        ("2.10.0", {"TORCH_NCCL_TRACE_BUFFER_SIZE": "0"}, {"TORCH_NCCL_TRACE_BUFFER_SIZE": "0"}),
        ("2.11.0", {}, {}),
    ],
)
def test_an_old_torch_has_its_recorder_turned_on_by_the_name_that_it_knows(desk, version, theirs, gains):
    (info := desk.folder / f"env/lib/python3.9/site-packages/torch-{version}.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: torch\nVersion: {version}\n")
    (desk.folder / "env/bin").mkdir()
    (desk.folder / "env/bin/torchrun").symlink_to("/usr/bin/env")
    assert added(desk, "env/bin/torchrun", "-0", env=theirs) == gains


@pytest.mark.parametrize("kilobytes", [160, 1500])
@pytest.mark.parametrize("name", ["PLAIN{}", "BASH_FUNC_f{}%%"])
def test_an_environment_that_env_accepts_reaches_the_job(desk, kilobytes, name):
    noise = random.Random(24)
    large = {name.format(at): base64.b64encode(noise.randbytes(15_000)).decode() for at in range(kilobytes // 20)}
    direct = desk.start("env", "-0", env=large, stdout=-1).communicate()[0].decode()
    assert desk.run("run", "--no-prepare", "env", "-0", env=large).stdout == direct
    wait_for(lambda: not desk.pids(), "everything to end")


@needs.root
@pytest.mark.parametrize(
    "line",
    ["hangdoctor run {options} -- python train.py", "python train.py & hangdoctor watch $! --json {options}"],
    ids=["run", "watch"],
)
def test_a_full_pipe_stops_neither_the_webhook_nor_exec_nor_the_kill(lab, line):
    lab.write("while True: print('x' * 99)")
    lab.write(
        "from http.server import *\nclass Hook(BaseHTTPRequestHandler):\n"
        "    def do_POST(self):\n        open('posted', 'w').close()\n        self.send_error(404)\n"
        "server = HTTPServer(('127.0.0.1', 8024), Hook)\nready()\nserver.serve_forever()",
        "hook.py",
    )
    options = "--timeout 2 --kill --webhook http://127.0.0.1:8024/ --exec 'echo paging && touch told'"
    script = f"python hook.py >/dev/null 2>&1 &\nuntil [ -e ready.0 ]; do sleep .05; done\n{line}"
    box = boxed(lab, script.format(options=options), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert box.wait(90) == 124
    assert (lab.folder / "told").exists() and (lab.folder / "posted").exists() and len(lab.bundles()) == 1


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_the_command_does_not_outlive_its_watchdog(lab, number):
    watcher = watch(lab, lab.script(HANGS).pid, "--timeout", 1, "--exec", "sleep 999 & echo $! > pid; wait")
    pid = int(wait_for(lambda: lab.text("pid"), "the command"))
    lab.wait_until_still()
    watcher.send_signal(number)
    wait_for(lambda: not is_running(pid), "the command to end", 20)


def test_what_a_finished_command_has_left_in_the_background_lives_on(lab):
    command = "sleep 999 & echo $! > pid"
    assert watch(lab, lab.script(HANGS).pid, "--timeout", 1, "--once", "--exec", command).wait(60) == 3
    lab.wait_until_still()
    assert is_running(int(lab.text("pid")))


def test_a_watchdog_object_says_that_its_watcher_has_died(desk):
    code = """import hangdoctor, psutil
with hangdoctor.Watchdog():
    (watcher,) = psutil.Process().children()
    watcher.kill()
    while watcher.status() != "zombie": pass
"""
    assert desk.start(*desk.write(code)).wait(30) == 0 and "the watchdog's process had died early" in desk.text()


@pytest.mark.parametrize(
    "flags", [["--restarts", "1"], ["--kill", "--restarts", "-1"], ["--kill", "--restarts=1", "--once"]]
)
def test_restarts_that_cannot_work_start_nothing(desk, flags):
    assert desk.start(HANGDOCTOR, "run", *flags, "touch", "ran").wait(30) == 2
    assert "--restarts" in desk.text() and not (desk.folder / "ran").exists()


@pytest.mark.parametrize("flags", [[], ["--full"]])
def test_the_watchdog_passes_the_jobs_text_on_only_with_full(lab, flags):
    job = lab.script("import threading\nready()\nthreading.Event().wait(None and 'Ottoline Quarrenden')")
    command = 'echo "$HANGDOCTOR_VERDICT" > told'
    assert watch(lab, job.pid, "--timeout", 1, "--once", "--exec", command, *flags).wait(60) == 3
    passed_on = lab.text("told"), lab.text("verdicts"), str(members(*lab.bundles("out")))
    assert ["Quarrenden" in text for text in passed_on] == [bool(flags)] * 3 and "Quarrenden" in lab.text("watch.log")
