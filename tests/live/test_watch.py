"""watch, and Watchdog from Python."""

import json
import os
import re
import signal
import sys

import psutil
import pytest

from hangdoctor.watch.jobs import membership
from tests.support import needs, scenarios
from tests.support.harness import HANGDOCTOR, ROOT, is_running, wait_for
from tests.support.watching import outlast, verdicts, watch


def test_a_rank_that_ends_while_its_job_is_looked_up_leaves_its_launcher_watched(lab, monkeypatch):
    launcher = lab.script("import subprocess, time\nsubprocess.Popen(['sleep', '1e6'])\nready()\ntime.sleep(1e6)")
    (rank,) = psutil.Process(launcher.pid).children()
    members = membership.Membership([rank.pid])
    members.roots = [*membership.Membership([launcher.pid]).named, *members.named]
    start_probe = membership.READER.lent

    def ends_first():
        rank.kill()
        wait_for(lambda: not is_running(rank.pid), "the rank to end")
        return start_probe()

    monkeypatch.setattr(membership.READER, "lent", ends_first)
    members.refresh()
    membership.READER.close()
    assert [each.pid for each in members.processes()] == [launcher.pid]


STEPS_UNTIL_TOLD = """
import os, time
ready()
for step in range(10**9):
    while os.path.exists("hold"):
        print("retrying", time.time(), flush=True)
        time.sleep(0.1)
    print("step", step, flush=True)
    open("alive", "w").close()
    time.sleep(0.05)
"""


@pytest.mark.parametrize(
    "name",
    ["files.request_with_no_answer", "threads.search_that_never_narrows", "gpus.endless_kernel", "gpus.straggler"],
)
def test_fires_with_the_cause(gpu_lab, name):
    job = scenarios.start(gpu_lab, name)
    assert watch(gpu_lab, job.pid, "--timeout", 3, "--once").wait(60) == 3
    (verdict,) = verdicts(gpu_lab)
    assert verdict["cause"] == scenarios.EXPECTED[name]["cause"] and verdict["stalled_s"] >= 2
    assert gpu_lab.verdict("analyze", *gpu_lab.bundles("out"))["cause"] == verdict["cause"] and is_running(job.pid)


@pytest.mark.parametrize("name", ["threads.asyncio_server", "locks.holder_computes", "threads.slow_store"])
def test_stays_quiet_and_ends_with_the_job(lab, name):
    job = scenarios.start(lab, name)
    watcher = watch(lab, job.pid, "--timeout", 1, "--kill")
    lab.wait_for_text("watching", "watch.log")
    outlast(lab, 4)
    assert is_running(job.pid)
    job.kill()
    assert watcher.wait(20) == 0 and lab.bundles("out") == []


def test_steps_longer_than_a_look_are_progress(lab):
    job = lab.script("import time\nready()\nfor step in range(10**9):\n    time.sleep(2)")
    watch(lab, job.pid, "--timeout", 4)
    lab.wait_for_text("watching", "watch.log")
    outlast(lab, 9)
    assert lab.bundles("out") == []


def test_a_deadlock_fires_whatever_the_timeout(lab):
    code = """import os, threading, time
def work():
    ready()
    while not os.path.exists("now"): time.sleep(0.05)
    with lock, lock: pass
lock = threading.Lock()
worker = threading.Thread(target=work)
worker.start()
worker.join()
"""
    watcher = watch(lab, lab.script(code).pid, "--timeout", "1h", "--grace", "1h", "--once")
    lab.wait_for_text("watching", "watch.log")
    outlast(lab, 5)
    (lab.folder / "now").touch()
    assert watcher.wait(60) == 3 and verdicts(lab)[0]["proven"]


@pytest.mark.parametrize("declared", [[], ["--heartbeat", "alive"], ["--log", "job.log", "--progress", "^step"]])
def test_one_bundle_a_stall_with_recovery_and_keep(lab, declared):
    job = lab.script(STEPS_UNTIL_TOLD, still=False)
    (lab.folder / "out").mkdir()
    (lab.folder / "out/hangdoctor-older.zip").touch()
    watch(lab, job.pid, "--timeout", 1.5, "--keep", 1, "--exec", "echo >> fired", *declared)
    for stall in (1, 2):
        (lab.folder / "hold").touch()
        lab.wait_for_text("\n", "fired", stall)
        outlast(lab, 1)
        (lab.folder / "hold").unlink()
        lab.wait_for_text("recovered", "watch.log", stall)
    assert [each["cause"] for each in verdicts(lab)] == ["sleeping", "sleeping"]
    assert {path.name for path in lab.bundles("out")} == {
        "hangdoctor-older.zip",
        os.path.basename(verdicts(lab)[1]["bundle"]),
    }


def test_exec_gets_variables_and_a_time_limit(lab):
    job = lab.script("import time\nready()\ntime.sleep(1e6)", name="$(touch spliced).py")
    command = 'printf "%s\\n" "$HANGDOCTOR_BUNDLE" "$HANGDOCTOR_CAUSE" "$HANGDOCTOR_VERDICT" > got; sleep 1000'
    assert watch(lab, job.pid, "--timeout", 1, "--once", "--exec", command, "--exec-timeout", 1).wait(30) == 3
    bundle, cause, verdict = lab.text("got").splitlines()
    assert (bundle, cause, json.loads(verdict)) == (str(lab.bundles("out")[0]), "sleeping", verdicts(lab)[0])
    assert not (lab.folder / "spliced").exists() and lab.pids() == [job.pid]


def test_kill_ends_the_whole_tree_even_if_it_ignores_sigterm(lab):
    code = (
        "import signal, subprocess\nsignal.signal(15, signal.SIG_IGN)\n"
        "child = subprocess.Popen(['sleep', '99999'], start_new_session=True)\nready()\nchild.wait()"
    )
    assert watch(lab, lab.script(code).pid, "--timeout", 1, "--kill", "--kill-grace", 1).wait(60) == 124
    assert lab.pids() == [] and len(lab.bundles("out")) == 1


def test_kill_spares_a_stopped_job(lab):
    job = scenarios.start(lab, "threads.stops_itself")
    assert watch(lab, job.pid, "--timeout", 1, "--kill", "--once").wait(30) == 3
    assert is_running(job.pid)


def test_kill_spares_a_prompt_at_a_terminal(lab):
    ours, theirs = os.openpty()
    job = scenarios.start(lab, "files.asks", stdin=theirs)
    assert watch(lab, job.pid, "--timeout", 1, "--kill", "--once").wait(30) == 3
    os.write(ours, b"y\n")
    assert job.wait(10) == 0


@needs.root
def test_with_every_disk_full_it_kills_nothing_until_there_is_room(lab):
    job = scenarios.start(lab, "threads.sleeps_for_days")
    fill = (
        'mkdir out; mount -t tmpfs -o size=256k none out; head -c 1m /dev/zero > out/filler; TMPDIR=$PWD/out exec "$@"'
    )
    watcher = lab.start(
        "unshare",
        "-m",
        "sh",
        "-c",
        fill,
        "sh",
        HANGDOCTOR,
        "watch",
        job.pid,
        "--timeout",
        1,
        "--kill",
        "--output-dir",
        "out",
        log="watch.log",
        env={"TEMP": "", "TMP": ""},
    )
    lab.wait_for_text("No space left", "watch.log")
    assert watcher.wait(60) == 124 or is_running(job.pid)
    assert "Bundle: " in lab.text("watch.log").partition("ending pid")[0]


@needs.torch
def test_workers_that_come_and_go_and_a_restart(lab):
    code = """import os, sys, time
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    ready()
    last = 10**9
    for step in range(10**9):
        last = min(last, step + 40) if os.path.exists("watched") else last
        if step > last: break
        if not os.fork(): os._exit(0)
        os.wait()
        time.sleep(0.05)
    sys.exit(1)
print("restarted", flush=True)
time.sleep(1e6)
"""
    lab.write(code)
    job = lab.start(
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--max-restarts",
        1,
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
        "train.py",
    )
    lab.wait_until_ready(still=False)
    (rank,) = (child.pid for child in psutil.Process(job.pid).children())
    watcher = watch(lab, rank, "--timeout", 3, "--once")
    lab.wait_for_text("watching", "watch.log")
    (lab.folder / "watched").touch()
    assert watcher.wait(60) == 3
    assert (
        "restarted" in lab.text()
        and verdicts(lab)[0]["culprit"]["pid"] != rank
        and verdicts(lab)[0]["cause"] == "sleeping"
    )


def test_gpus_follows_a_job_that_starts_later(gpu_lab):
    (gpu_lab.folder / "devices").write_text("driver version=570.86.15\n")
    watcher = watch(gpu_lab, "--gpus", "--timeout", 2, "--once")
    wait_for(lambda: "hangdoctor-dog" in gpu_lab.own_processes().values(), "the watcher")
    job = scenarios.start(gpu_lab, "gpus.endless_kernel")
    assert watcher.wait(60) == 3 and verdicts(gpu_lab)[0]["culprit"]["pid"] == job.pid


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["1", "--gpus"],
        ["1", "--timeout", "soon"],
        ["1", "--timeout", "0"],
        ["1", "--log", "x"],
        ["1", "--log", "x", "--progress", "("],
        ["1", "--keep", "0"],
        ["1", "--grace", "auto"],
        ["1", "--kill-grace", "long"],
    ],
)
def test_bad_arguments(desk, arguments):
    assert desk.run("watch", *arguments).returncode == 2


def test_watchdog_fires_while_the_gil_is_held_but_not_while_paused(lab):
    code = """import ctypes, hangdoctor, time
with hangdoctor.Watchdog(timeout=1, output_dir="out", kill=True) as dog:
    dog.beat()
    with dog.paused():
        time.sleep(4)
    for step in range(30):
        dog.beat()
        time.sleep(0.1)
    ready()
    ctypes.PyDLL(None).pause()
"""
    job = lab.script(code, still=False)
    assert job.wait(30) == -signal.SIGTERM
    verdict = lab.verdict("analyze", *lab.bundles("out"))
    assert (verdict["state"], verdict["culprit"]["line"]) == ("hung", 11) and "beat() was not called" in str(
        verdict["evidence"]
    )


@pytest.mark.parametrize("ending", ["pass", "import os; os._exit(0)"])
def test_watchdog_leaves_nothing_behind(lab, ending):
    assert (
        lab.script(f"import hangdoctor\nwith hangdoctor.Watchdog():\n    ready()\n    {ending}", still=False).wait(30)
        == 0
    )
    wait_for(lambda: not lab.pids(), "the watcher to end")
    assert lab.text() == ""


TRAINERS = {
    "lightning": """
class Model(lightning.LightningModule):
    def setup(self, stage): self.layer = torch.nn.Linear(1, 1)
    def training_step(self, batch, index): return self.layer(batch["x"]).sum()
    def configure_optimizers(self): return torch.optim.SGD(self.parameters())
trainer = lightning.Trainer(callbacks=[HangWatch(timeout=2)], logger=False, max_epochs=1)
trainer.fit(Model(), torch.utils.data.DataLoader(Data()))
""",
    "transformers": """
class Model(torch.nn.Linear):
    def forward(self, x): return {"loss": super().forward(x).sum()}
arguments = transformers.TrainingArguments("run", per_device_train_batch_size=1, report_to=[], max_steps=99)
transformers.Trainer(Model(1, 1), arguments, train_dataset=Data(), callbacks=[HangWatch(timeout=2)]).train()
""",
}
DATA = """
import threading, torch
class Data(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield from [{"x": torch.ones(1)}] * 8
        ready()
        threading.Event().wait()
"""


@pytest.mark.parametrize("library", TRAINERS)
@needs.packages("lightning", "transformers")
def test_the_callbacks_in_the_manual(lab, library):
    (callback,) = (
        block
        for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/watchdog.md").read_text(), re.S)
        if f"import {library}" in block
    )
    lab.script(callback + DATA + TRAINERS[library], env={"HF_HUB_OFFLINE": "1"}, still=False)
    verdict = lab.verdict("analyze", *wait_for(lab.bundles, "a bundle"))
    assert verdict["cause"] == "queue_starved" and "beat() was not called" in str(verdict["evidence"])
