"""`hangdoctor run` is transparent."""

import json
import os
import signal

import psutil
import pytest

from tests.support import needs
from tests.support.harness import HANGDOCTOR, is_running, wait_for
from tests.support.watching import metrics, outlast

COUNTS_SIGNALS = """
import os, signal
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, lambda number, frame: os.write(1, f"{signal.Signals(number).name}\\n".encode()))
ready()
while True: signal.pause()
"""


def test_a_hang_leaves_one_bundle_and_exits_124(lab):
    job = lab.write(
        "import threading, time\nfor step in range(10):\n    print(step)\n    time.sleep(0.1)\nthreading.Event().wait()"
    )
    done = lab.run("run", "--timeout", 4, "--kill", "--output-dir", "D", "--", *job)
    assert (done.returncode, done.stdout.split(), len(lab.bundles("D"))) == (124, list("0123456789"), 1)
    assert "queue_starved" in done.stderr
    wait_for(lambda: not lab.pids(), "everything to end")
    assert os.listdir(lab.folder / "tmp") == []


def test_a_healthy_job_leaves_none_and_keeps_its_exit_code(lab):
    job = lab.write("import sys, time\nfor step in range(70):\n    time.sleep(0.1)\nsys.exit(7)")
    done = lab.run("run", "--timeout", 4, "--kill", "--output-dir", "D", "--", *job)
    assert (done.returncode, done.stdout, done.stderr, lab.bundles("D")) == (7, "", "", [])


def test_arguments_streams_environment_and_signal_state_are_as_without_it(desk):
    job = [
        "sh",
        "-c",
        'cat; printf "[%s]" "$@"; env | sort; ls /proc/$$/fd; echo oops >&2; exec grep "^Sig[BI]" /proc/self/status',
        "sh",
        "--kill",
        "",
        "a b",
        b"\xff",
    ]
    locale = {"LC_ALL": "", "LANG": "C", "LC_CTYPE": ""}
    watched = desk.run("run", "--no-prepare", *job, input="typed\n", env=locale)
    direct = desk.start(*job, env=locale, stdout=-1, stderr=-1).communicate(b"typed\n")
    assert (watched.stdout, watched.stderr) == tuple(each.decode(errors="replace") for each in direct)


def test_variables_that_a_shell_would_change_reach_the_job_as_they_were(desk):
    odd = {"BASH_FUNC_module%%": "() {  true\n}", "a.b-c": "1", "PWD": "/stale", "IFS": "x", "LARGE": "ab" * 60_000}
    direct = desk.start("env", "-0", env=odd, stdout=-1).communicate()[0].decode()
    assert desk.run("run", "--no-prepare", "env", "-0", env=odd).stdout == direct


def test_the_jobs_python_settings_do_not_reach_hangdoctor(lab):
    (lab.folder / "site").mkdir()
    for module in ("token", "re", "typer", "sitecustomize"):
        (lab.folder / f"site/{module}.py").write_text(f"open('{lab.folder}/ran', 'w')\nraise SystemExit('{module}')")
    theirs = {"PYTHONHOME": "/no/such/python", "PYTHONPATH": str(lab.folder / "site")}
    job = "sh", "-c", 'echo "$PYTHONHOME $PYTHONPATH"; exec sleep infinity'
    (lab.folder / "link").symlink_to(HANGDOCTOR)
    assert lab.start("./link", "run", "--timeout", 1, "--kill", "--no-prepare", *job, env=theirs).wait(60) == 124
    assert lab.text().startswith(" ".join(theirs.values())) and not (lab.folder / "ran").exists()


@pytest.mark.parametrize("name", ["./plain", "plain", "true"], ids=["by path", "on PATH", "before its namesake"])
def test_a_script_with_no_first_line_goes_to_the_shell(desk, name):
    (desk.folder / name).write_text('echo "$1"; exit 6')
    (desk.folder / name).chmod(0o755)
    done = desk.run("run", name, "a b", env={"PATH": f"{desk.folder}:{os.environ['PATH']}"})
    assert (done.returncode, done.stdout) == (6, "a b\n")


def test_ctrl_z_is_no_hang(lab):
    """As under a shell with job control, the job has a process group of its own in the shell's session."""
    job = lab.write("import time\nready()\nfor step in range(10**9): time.sleep(0.05)")
    command = HANGDOCTOR, "run", "--timeout", 1, "--exec", "touch fired", "--metrics", "job.prom", "--", *job
    run = lab.start(*command, start_new_session=False, preexec_fn=os.setpgrp)
    wait_for(lambda: "hangdoctor_step" in {key[0] for key in metrics(lab)}, lab.text)
    os.killpg(run.pid, signal.SIGTSTP)
    assert os.WIFSTOPPED(os.waitpid(run.pid, os.WUNTRACED)[1])
    outlast(lab, 4)
    os.killpg(run.pid, signal.SIGCONT)
    outlast(lab, 1)
    assert lab.bundles() == [] and not (lab.folder / "fired").exists(), lab.text()


@needs.root
def test_as_a_containers_first_process_it_reaps_orphans_and_passes_signals_on(desk):
    code = """import os, signal, subprocess, time
orphan = subprocess.check_output(["sh", "-c", "sleep 0.1 >&- & echo $!"], text=True).strip()
while os.path.exists(f"/proc/{orphan}"): time.sleep(0.02)
ready()
signal.pause()
"""
    container = desk.start("unshare", "-pf", "--mount-proc", HANGDOCTOR, "run", "--", *desk.write(code))
    desk.wait_until_ready(still=False)
    (first,) = psutil.Process(container.pid).children()
    first.terminate()
    assert container.wait(30) == 128 + signal.SIGTERM


@needs.root
@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to run alone", "to the group"])
def test_a_signal_arrives_once_where_proc_shows_no_pending_ones(desk, send):
    """gVisor's has no ShdPnd. Here every status file of the job's is made to say nothing."""
    run = desk.start("unshare", "-m", HANGDOCTOR, "run", "--", *desk.write(COUNTS_SIGNALS))
    desk.wait_until_ready()
    for pid in wait_for(lambda: "hangdoctor-sig" in (own := desk.own_processes()).values() and own, "the detector"):
        desk.start(
            "nsenter", "-t", run.pid, "-m", "mount", "--bind", "/dev/null", f"/proc/{pid}/status", log="m"
        ).wait()
    send(run.pid, signal.SIGTERM)
    desk.wait_for_text("SIGTERM")
    os.kill(run.pid, signal.SIGUSR2)
    desk.wait_for_text("SIGUSR2")
    assert desk.text().split() == ["SIGTERM", "SIGUSR2"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_death_by_a_signal_is_passed_up(desk, number):
    assert desk.run("run", "--", "sh", "-c", f"kill -{number.value} $$").returncode == -number


def test_a_command_that_cannot_start(desk):
    done = desk.run("run", "--", "no-such-program")
    assert done.returncode == 127 and "no-such-program" in done.stderr and desk.pids() == []


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to run alone", "to the group"])
def test_each_signal_arrives_once(desk, send):
    run = desk.start(HANGDOCTOR, "run", "--", *desk.write(COUNTS_SIGNALS))
    desk.wait_until_ready()
    sent = ["SIGUSR1", "SIGTERM", "SIGINT", "SIGUSR1"]
    for count, name in enumerate(sent, 1):
        send(run.pid, signal.Signals[name])
        desk.wait_for_text("SIG", count=count)
        desk.wait_until_still()
    os.kill(run.pid, signal.SIGUSR2)
    desk.wait_for_text("SIGUSR2")
    assert desk.text().split() == [*sent, "SIGUSR2"]


def test_the_terminal_and_ctrl_c_are_the_jobs(desk):
    ours, theirs = os.openpty()
    job = desk.write("import os\nassert os.isatty(0) and os.tcgetpgrp(0) == os.getpgrp()\n" + COUNTS_SIGNALS)
    run = desk.start("setsid", "--ctty", HANGDOCTOR, "run", "--", *job, stdin=theirs, start_new_session=False)
    desk.wait_until_ready()
    os.write(ours, b"\x03")
    desk.wait_for_text("SIGINT")
    os.kill(run.pid, signal.SIGUSR2)
    desk.wait_for_text("SIGUSR2")
    assert desk.text().split() == ["SIGINT", "SIGUSR2"]


@pytest.mark.parametrize("victim", ["hangdoctor-dog", "hangdoctor-run"])
def test_the_job_outlives_the_watchdog(desk, victim):
    run = desk.start(HANGDOCTOR, "run", "--", *desk.write("ready()\nprint(input())\nraise SystemExit(6)"))
    desk.wait_until_ready(still=False)
    # What either has just forked bears its name too.
    family = [run.pid] if victim == "hangdoctor-run" else [each.pid for each in psutil.Process(run.pid).children()]
    (pid,) = wait_for(lambda: [pid for pid in family if desk.own_processes().get(pid) == victim], victim)
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not is_running(pid), "its end")
    run.communicate(b"still here\n")
    desk.wait_for_text("still here")
    assert ("the watchdog has died from signal 9" in desk.text()) == (victim == "hangdoctor-dog")
    assert run.returncode == (6 if victim == "hangdoctor-dog" else -9)
    wait_for(lambda: not desk.pids(), "everything to end")


def test_attach_looks_through_run(lab):
    run = lab.start(HANGDOCTOR, "run", "--", *lab.write("ready()\ninput()"))
    lab.wait_until_ready(still=False)
    verdict = lab.attach(run)
    assert (verdict["cause"], verdict["waits_in"]) == ("prompt", "io")


@needs.root
@needs.programs("strace")
@pytest.mark.parametrize(("scope", "flags", "consents"), [(1, [], 3), (1, ["--no-prepare"], 0), (0, [], 0), (2, [], 0)])
def test_under_yama_each_python_allows_the_watcher_alone(desk, scope, flags, consents):
    """This kernel need not have Yama: its setting is mounted in, and the calls are read with strace."""
    (desk.folder / "site").mkdir()
    (desk.folder / "site/sitecustomize.py").write_text("OWN = True")
    code = """import json, os, subprocess, sys, sitecustomize
if not os.fork(): os._exit(0)
os.wait()
subprocess.run([sys.executable, "-c", ""])
print(json.dumps([sitecustomize.OWN, os.environ.get("HANGDOCTOR_WATCHER")]))
"""
    yama = (
        f"mount -t tmpfs none /proc/sys/kernel; mkdir /proc/sys/kernel/yama; echo {scope} > "
        f'/proc/sys/kernel/yama/ptrace_scope; exec "$@"'
    )
    traced = ["strace", "-fqq", "-e", "trace=prctl", "-o", "calls", *desk.write(code)]
    done = desk.run(
        "run", *flags, "--", *traced, before=["unshare", "-m", "sh", "-c", yama, "sh"], env={"PYTHONPATH": "site"}
    )
    own, watcher = json.loads(done.stdout)
    assert (
        own
        and desk.text("calls").count("PR_SET_PTRACER")
        == desk.text("calls").count(f"PR_SET_PTRACER, {watcher})")
        == consents
    )
