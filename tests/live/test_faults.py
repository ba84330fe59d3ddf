"""hangdoctor on a sick machine: it ends by its deadline with a report or a clear error, and leaves nothing behind."""

import json
import os
import shutil
import signal
import subprocess
import sys
import zipfile

import psutil
import pytest

from hangdoctor.observe.cpython import pyspy
from tests.support import needs, scenarios
from tests.support.harness import HANGDOCTOR, is_running, members, wait_for

DEADLOCK = "import threading\nlock = threading.Lock()\nready()\nwith lock:\n    with lock:\n        pass\n"


def assert_tidy(lab, job):
    """The job is as it was, and every bundle is whole."""
    wait_for(lambda: not lab.own_processes(), lab.own_processes, 10)
    assert psutil.Process(job.pid).status() in ("sleeping", "running")
    assert not list(lab.folder.glob("**/*.part"))
    assert all(zipfile.ZipFile(each).testzip() is None for each in (*lab.bundles(), *lab.bundles("tmp")))


@pytest.fixture
def mount(lab):
    """A FUSE view of the folder `disk`, with no caching. Its server is stopped to make it hang."""
    for name in ("disk", "mount"):
        (lab.folder / name).mkdir()
    server = lab.start("bindfs", "-f", "-o", "attr_timeout=0,entry_timeout=0", "disk", "mount", log="fuse.log")
    wait_for((lab.folder / "mount").is_mount, lambda: lab.text("fuse.log"))
    yield server
    server.kill()
    subprocess.run(["umount", "--lazy", lab.folder / "mount"], check=True)


@needs.fuse
@needs.programs("bindfs")
@pytest.mark.parametrize("place", ["script", "log", "interpreter", "output"])
def test_on_a_mount_that_never_answers(lab, mount, place):
    script = "mount/train.py" if place == "script" else "train.py"
    python = sys.executable
    if place == "interpreter":
        python = shutil.copy(os.path.realpath(python), lab.folder / "mount/python")
    lab.write("print('step 1', flush=True)\n" + DEADLOCK, script)
    log = "mount/job.log" if place == "log" else "job.log"
    job = lab.start(python, script, log=log, env={"PYTHONHOME": sys.base_prefix})
    lab.wait_until_ready()
    mount.send_signal(signal.SIGSTOP)
    verdict = lab.attach(job, "--deadline", 12, "-o", "mount/b.zip" if place == "output" else "b.zip")
    assert (verdict["state"], verdict["cause"]) == ("hung", "lock_cycle"), verdict
    assert (
        verdict["bundle"].startswith(str(lab.folder / "tmp"))
        if place == "output"
        else "stalled" in str(verdict["gaps"])
    )
    assert all(
        f"process {pid}" in str(verdict["gaps"]) or name == "py-spy" for pid, name in lab.own_processes().items()
    )
    mount.send_signal(signal.SIGCONT)
    assert_tidy(lab, job)


@needs.fuse
@needs.programs("bindfs")
def test_a_job_that_waits_for_that_mount(lab, mount):
    mount.send_signal(signal.SIGSTOP)
    verdict = lab.attach(lab.script("ready()\nopen('mount/shard-7.tar')"))
    assert verdict["cause"] == "storage_stall" and "mount/shard-7.tar, on fuse" in verdict["chain"][-1]["who"]


@pytest.mark.parametrize(
    ("program", "why"),
    [
        (None, "not found"),
        ("kill -SEGV $$", "SIGSEGV"),
        ("head -c 100000 /dev/urandom", "not a dump"),
        ('echo \'[{"thread_id": 1, "frames": 7}]\'', "not a dump"),
        ("exec yes", "SIGXFSZ"),
        ("exec sleep 100000", "did not return"),
    ],
    ids=["missing", "crashes", "rubbish", "wrong shape", "endless rubbish", "never returns"],
)
def test_a_broken_py_spy(lab, program, why):
    job, fake = lab.script(DEADLOCK), lab.folder / "spy"
    if program:
        fake.write_text(f"#!/bin/sh\n{program}\n")
        fake.chmod(0o755)
    verdict = lab.attach(job, "--deadline", 12, env={"HANGDOCTOR_PY_SPY": str(fake)})
    # py-spy may simply be too old for a newer Python, whose stacks are then read without it, so nothing is missing.
    is_excused = sys.version_info.minor > pyspy.NEWEST_MINOR and why not in ("not found", "did not return")
    assert verdict["cause"] == "lock_cycle", verdict
    assert verdict["proven"] and not verdict["gaps"] if is_excused else why in str(verdict["gaps"]), verdict
    assert_tidy(lab, job)
    assert lab.pids() == [job.pid]


@pytest.mark.parametrize(
    ("body", "why"),
    [("__builtin_trap();", "crashed"), ("for (;;) pause();", "did not return")],
    ids=["crashes", "hangs"],
)
@pytest.mark.usefixtures("standin")
def test_a_broken_nvml(lab, body, why):
    source = f"#include <unistd.h>\nint nvmlInitWithFlags(int flags) {{ {body} }}"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", lab.folder / "libnvidia-ml.so.1"],
        input=source.encode(),
        check=True,
    )
    job = lab.script(DEADLOCK)
    verdict = lab.attach(job, "--deadline", 12, env={"LD_LIBRARY_PATH": str(lab.folder)})
    assert verdict["cause"] == "lock_cycle" and why in str(verdict["gaps"]), verdict
    assert_tidy(lab, job)


def test_processes_and_threads_that_come_and_go(lab):
    code = """import os, threading, time
ready()
for step in range(10**9):
    for child in range(4):
        if not os.fork():
            time.sleep(0.01 * child)
            os.execv("/bin/true", ["true"]) if child % 2 else os._exit(0)
    for child in range(4):
        os.wait()
    threading.Thread(target=time.sleep, args=(0.02,)).start()
"""
    job = lab.script(code, still=False)
    assert lab.attach(job, window=2)["state"] in ("progressing", "slow")
    assert_tidy(lab, job)


REUSE = """
import os, subprocess, sys, time
open("py-spy", "w").write(f'#!/bin/sh\\ntouch {os.getcwd()}/sampled; exec {os.path.dirname(sys.argv[1])}/py-spy "$@"')
os.chmod("py-spy", 0o700)
os.environ["HANGDOCTOR_PY_SPY"] = os.path.abspath("py-spy")
first = subprocess.Popen([sys.executable, "-c", "for step in range(10**9): __import__('time').sleep(0.01)"])
doctor = subprocess.Popen([*sys.argv[1:], str(first.pid)])
while not os.path.exists("sampled"):
    time.sleep(0.01)
os.kill(doctor.pid, 19)
first.kill()
first.wait()
second = None
while second is None or second.pid != first.pid:
    open("/proc/sys/kernel/ns_last_pid", "w").write(str(first.pid - 1))
    second = subprocess.Popen([sys.executable, "stranger.py"])
os.kill(doctor.pid, 18)
print("exit", doctor.wait(), "stranger lives" if second.poll() is None else "")
"""


@needs.root
@pytest.mark.parametrize(
    "command", [["attach", "--window", "8"], ["watch", "--timeout", "3", "--kill"]], ids=lambda each: each[0]
)
def test_a_reused_pid_is_not_the_job(lab, command):
    lab.write(DEADLOCK, "stranger.py")
    lab.write(REUSE)
    lab.start("unshare", "-pf", "--mount-proc", sys.executable, "train.py", HANGDOCTOR, *command).wait(60)
    assert "stranger lives" in lab.text() and "exit 3" not in lab.text() and "exit 124" not in lab.text(), lab.text()
    assert not any("stranger.py" in members(each)["stacks.txt"] for each in lab.bundles())


@needs.root
def test_a_full_disk(lab):
    job = lab.script(DEADLOCK)
    fill = 'mount -t tmpfs -o size=64k none tmp; head -c 1m /dev/zero > tmp/filler; "$@"; ls -A tmp >&2'
    done = lab.run("attach", job.pid, "--json", "-o", "tmp/b.zip", before=["unshare", "-m", "sh", "-c", fill, "sh"])
    verdict = json.loads(done.stdout)
    assert verdict["cause"] == "lock_cycle" and "No space left" in done.stderr and done.stderr.endswith("\nfiller\n")
    assert verdict["bundle"] is None or not verdict["bundle"].startswith(("tmp", str(lab.folder / "tmp")))
    assert_tidy(lab, job)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL, signal.SIGTERM])
def test_ended_at_any_moment(lab, number):
    """The moments are counted in its own system calls, so that they are spread however slow the machine is."""
    job = lab.script(DEADLOCK)

    def calls(pid):
        try:
            return sum(psutil.Process(pid).io_counters()[:2])
        except psutil.Error:
            return 0

    def run_until(count):
        attach, seen = lab.start(HANGDOCTOR, "attach", job.pid, "--window", 0, log="report"), 0
        while attach.poll() is None and (seen := max(seen, calls(attach.pid))) < count:
            pass
        return attach, seen

    _, total = run_until(float("inf"))
    for share in (0.3, 0.6, 0.75, 0.85, 0.9, 0.95, 0.98):
        attach, _ = run_until(total * share)
        if attach.poll() is None:
            os.killpg(attach.pid, number)
        assert attach.wait(20) in (5, 130, -number)
        assert_tidy(lab, job)
    assert "Traceback" not in lab.text("report")


@pytest.mark.parametrize("redirection", [">&-", "| true", ">/dev/full", "<&- >&- 2>&-"])
def test_with_nowhere_to_print(lab, redirection):
    job = lab.script(DEADLOCK)
    lab.run("attach", job.pid, before=["sh", "-c", f'{{ "$@"; echo $? > status; }} {redirection}', "sh"])
    assert lab.text("status") == "3\n" and len(lab.bundles()) == 1
    assert_tidy(lab, job)


@pytest.mark.parametrize("locale", ["C.UTF-8", "C"])
@pytest.mark.parametrize("name", [b"a b) R 1 (c", b"new\nline [x]", b"caf\xe9\xff", "训练".encode()], ids=repr)
def test_odd_names_paths_and_arguments(lab, name, locale):
    folder = os.fsdecode(name)
    (lab.folder / folder).mkdir()
    code = f"import ctypes\nctypes.CDLL(None).prctl(15, {name!r})\nprint(1, flush=True)\n{DEADLOCK}"
    job = lab.script(code, name, name=f"{folder}/train.py", log=f"{folder}/out.log", env={"NCCL_X": folder})
    variables = {"LC_ALL": locale, "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    verdict = lab.attach(job, "-o", folder, env=variables)
    assert (verdict["cause"], verdict["proven"]) == ("lock_cycle", True), verdict
    assert (verdict["culprit"]["line"], verdict["chain"][0]["source"]) == (9, "with lock:")
    assert lab.run("analyze", *lab.bundles(folder), "--all", env=variables).returncode == 3


GARBAGE = """
import ctypes, random, sys, threading, time
chance = random.Random(int(sys.argv[1]))
class Holder:
    pass
def work(lock, inner, items, text, number):
    with lock:
        started.release()
        while inner.step or shared or items:
            stuck.acquire()
started, stuck = threading.Semaphore(0), threading.Lock()
stuck.acquire()
shared, victims = {"a": [1]}, []
for _ in range(6):
    inner = Holder()
    inner.step, inner.__dict__["more"] = 5000, [inner]
    arguments = (threading.RLock(), inner, [1.5] * 9, "text " * chance.randrange(2, 9), chance.getrandbits(40))
    thread = threading.Thread(target=work, args=arguments)
    thread.start()
    started.acquire()
    victims += [*arguments, inner.__dict__, thread]
time.sleep(0.1)
import gc; gc.disable()
places = [id(each) for each in (*victims, shared, work.__code__, work.__code__.co_names)]
for place in places:
    at = place + 8 * chance.randrange(1, 4)
    garbage = [0, 1, 2**63, 2**64 - 1, chance.getrandbits(47), place, chance.choice(places)]
    ctypes.c_uint64.from_address(at).value = chance.choice(garbage)
ready()
stuck.acquire()
"""


@pytest.mark.parametrize("seed", range(4))
def test_garbage_in_the_memory_that_is_walked(lab, seed):
    job = lab.script(GARBAGE, seed)
    verdict = lab.attach(job)
    assert verdict["state"] in ("hung", "unknown") and is_running(job.pid)
    assert not [
        gap for gap in verdict["gaps"] if gap["kind"] in ("failed", "stalled") and gap["what"] != "Python stacks"
    ]
    assert_tidy(lab, job)


def test_a_stopped_attach_does_not_hold_the_job(lab):
    job = scenarios.start(lab, "threads.counts_in_an_attribute")
    attach = lab.start(HANGDOCTOR, "attach", job.pid, "--window", 5, log="report")
    wait_for(lambda: "hangdoctor-read" in lab.own_processes().values(), "the probes")
    os.killpg(attach.pid, signal.SIGSTOP)
    assert lab.attach(job)["state"] == "progressing"


@needs.fuse
@needs.programs("bindfs")
@pytest.mark.parametrize("answers", [True, False])
def test_a_compile_cache_behind_a_link(lab, mount, answers):
    (lab.folder / "disk/torch_extensions").mkdir()
    (lab.folder / ".cache").symlink_to(lab.folder / "mount")
    settings = {f"{prefix}_SOMETHING": "1" for prefix in ("HSA", "HIP", "NVSHMEM", "TRITON", "TORCHINDUCTOR")}
    job = lab.script(DEADLOCK, env={"XDG_CACHE_HOME": str(lab.folder / ".cache"), "HOME": str(lab.folder)} | settings)
    mount.send_signal(signal.SIGCONT if answers else signal.SIGSTOP)
    verdict = lab.attach(job, "--full", "--deadline", 12, "-o", "b.zip")
    mount.send_signal(signal.SIGCONT)
    report = zipfile.ZipFile(lab.folder / "b.zip").read("report.md").decode()
    assert verdict["cause"] == "lock_cycle" and all(name in report for name in settings)
    assert ("/.cache/torch_extensions (fuse" in report, "compile caches" in str(verdict["gaps"])) == (
        answers,
        not answers,
    )
    assert_tidy(lab, job)


INTERRUPTED_IN_A_FINALIZER = """
import signal, time
from hangdoctor import __main__, cli
class Freed:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)
def command():
    Freed()
    while True:
        time.sleep(0.01)
cli.main = command
__main__.main()
"""


def test_ctrl_c_inside_a_finalizer_is_not_lost(desk):
    program = desk.start(sys.executable, "-c", INTERRUPTED_IN_A_FINALIZER)
    assert (program.wait(20), desk.text()) == (130, "")
