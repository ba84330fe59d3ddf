"""With no --window, `attach` watches until it knows."""

import json
import os
import pty
import signal

import pytest

import hangdoctor
from tests.support import needs, scenarios
from tests.support.harness import HANGDOCTOR, JOBS, is_running, marked_lines, members, wait_for
from tests.support.watching import verdicts, watch

WATCHING = "hangdoctor: Watching "
# The server is no part of the job. `HANDLE` is what it does with each request.
SERVED = """
import os, socket, threading, time
near, far = socket.socketpair()
if not os.fork():
    if os.fork():
        os._exit(0)
    os.setsid()
    near.close()
    open("server", "w").write(str(os.getpid()))
    os.execv(os.sys.executable, [os.sys.executable, "serve.py", str(os.dup2(far.fileno(), 50))])
os.wait()
far.close()
while not os.path.exists("serving"):
    time.sleep(0.01)
for step in range(10**6):
    near.sendall(b"?")
    ready()
    near.recv(1)
"""
SERVER = """
import socket, sys, threading, time
link = socket.socket(fileno=int(sys.argv[1]))
open("serving", "w").close()
while link.recv(1):
{}
    link.sendall(b"!")
"""
NEVER = "    threading.Event().wait()"
GENERATES = (
    "    tokens = []\n    for position in range(10**6):\n        tokens.append(position)\n        time.sleep(0.05)"
)
DEADLOCKS = "    lock = threading.Lock()\n    with lock:\n        with lock:\n            pass"
REARMS = """
import queue
items = queue.Queue()
ready()
while True:
    try:
        items.get(timeout=8)
    except queue.Empty:
        continue
"""


def served(lab, handle, **options):
    (lab.folder / "serve.py").write_text(SERVER.format(handle))
    return lab.script(SERVED, still=handle is not GENERATES, **options)


def attach(lab, job, *arguments):
    return lab.verdict("attach", job.pid, *arguments)


def watched_s(lab, verdict):
    (snapshot,) = hangdoctor.load(lab.folder / verdict["bundle"]).snapshots
    return max(sample.at_s for process in snapshot.processes for sample in process.samples if sample.at_s)


def begin_to_watch(lab, job, *arguments):
    with open(lab.folder / "verdict", "wb") as verdict:
        started = lab.start(HANGDOCTOR, "attach", job.pid, "--json", *arguments, log="attach.log", stdout=verdict)
    lab.wait_for_text(WATCHING, "attach.log")
    return started


@pytest.mark.parametrize(
    ("name", "state"),
    [
        ("threads.counts_in_an_attribute", "progressing"),
        ("threads.producer_died", "hung"),
        ("threads.asyncio_server", "idle"),
    ],
)
def test_an_answer_in_the_first_window_ends_it(lab, name, state):
    done = lab.run("attach", scenarios.start(lab, name).pid, "--json")
    assert (json.loads(done.stdout)["state"], done.stderr) == (state, "")


def test_it_watches_an_open_stall_until_that_is_as_old_as_the_timeout(lab):
    done = lab.run("attach", served(lab, NEVER).pid, "--timeout", "12s", "--json")
    verdict = json.loads(done.stdout)
    assert (done.returncode, verdict["certificate"], verdict["cause"]) == (3, "open", "socket_wait")
    assert verdict["stalled_s"] >= 12
    assert done.stderr.startswith("So far: the main thread waits on a silent socket") and WATCHING in done.stderr
    assert lab.verdict("analyze", verdict["bundle"]) == verdict | {"bundle": None}


@needs.torch
def test_a_stall_that_the_kernel_shows_to_be_old_needs_no_watching(lab):
    job = scenarios.start(lab, "training.torchrun_worker_on_a_socket")
    wait_for(lambda: (lab.attach(job)["stalled_s"] or 0) > 20, "the stall to age")
    done = lab.run("attach", job.pid, "--timeout", 20)
    assert (done.returncode, done.stderr) == (3, "")
    assert done.stdout.startswith("HUNG, no progress for at least") and "rank 1's DataLoader worker" in done.stdout
    assert f"training.py:{marked_lines(JOBS / 'training.py')[0]}" in done.stdout


@pytest.mark.parametrize("limit", [("--window", 2), ("--deadline", 9)])
def test_a_window_or_a_deadline_ends_it_with_the_cause_and_the_line(lab, limit):
    verdict = attach(lab, served(lab, NEVER), *limit)
    assert (verdict["state"], verdict["cause"], verdict["certificate"]) == ("unknown", "socket_wait", None)
    assert verdict["culprit"]["line"] == len(SERVED.splitlines()) + 1
    assert "without --window or --deadline" in verdict["advice"][-1]["text"]
    assert watched_s(lab, verdict) < 9


def test_it_stops_at_the_first_progress(lab):
    job = served(lab, "    while not __import__('os').path.exists('go'):\n        time.sleep(0.1)\n    time.sleep(0.2)")
    attaching = begin_to_watch(lab, job, "--timeout", "1h")
    (lab.folder / "go").touch()
    assert attaching.wait(60) in (0, 4)


def test_a_timer_is_seen_to_fire_whatever_the_timeout(lab):
    job = lab.script(REARMS)
    verdict = attach(lab, job, "--timeout", 1)
    assert (verdict["state"], verdict["cause"], verdict["proven"]) == ("hung", "queue_starved", False)
    assert verdict["stalled_s"] > 3


def test_the_jobs_own_pause_is_reported_at_once_with_its_end(lab):
    done = lab.run("attach", lab.script("import time\nready()\ntime.sleep(600)").pid)
    assert (done.returncode, done.stderr) == (5, "")
    assert "is in a deliberate pause, which ends in 9m" in " ".join(done.stdout.split())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
def test_ctrl_c_keeps_the_report_and_the_bundle(lab, number):
    attaching = begin_to_watch(lab, served(lab, NEVER), "--timeout", "1h")
    attaching.send_signal(number)
    assert attaching.wait(60) == 5
    verdict = json.loads(lab.text("verdict"))
    assert json.loads(members(lab.folder / verdict["bundle"])["verdict.json"])["cause"] == "socket_wait"
    wait_for(lambda: not lab.own_processes(), "the probes to end")


@pytest.mark.parametrize("is_collected", [True, False])
def test_a_job_that_ends_meanwhile_is_reported_as_ended(lab, is_collected):
    attaching = begin_to_watch(lab, job := served(lab, NEVER), "--timeout", "1h")
    job.kill()
    if is_collected:
        job.wait()
    assert attaching.wait(60) == 5
    verdict = json.loads(lab.text("verdict"))
    assert verdict["ended"] and "ended while it was" in verdict["summary"]
    assert lab.run("analyze", verdict["bundle"]).stdout.startswith("ENDED")


def test_a_terminal_gets_a_progress_bar(lab):
    job, (screen, terminal) = served(lab, NEVER), pty.openpty()
    attaching = lab.start(HANGDOCTOR, "attach", job.pid, "--timeout", "1h", stderr=terminal, env={"TERM": "xterm"})
    shown = b""
    while b"/3600" not in shown:
        shown += os.read(screen, 4096)
    attaching.send_signal(signal.SIGINT)
    assert attaching.wait(60) == 5
    assert b"So far" in shown and b"seconds watched" in shown
    os.close(screen)
    os.close(terminal)


def test_capture_watches_until_it_knows_too(lab):
    job = served(lab, NEVER)
    assert hangdoctor.diagnose(hangdoctor.capture(job.pid, window=1)).state == "unknown"
    verdict = hangdoctor.diagnose(hangdoctor.capture(job.pid, timeout=12))
    assert (verdict.state, verdict.certificate) == ("hung", "open")


@needs.root
def test_it_watches_other_hosts_until_it_knows_and_sees_their_job_end(lab):
    job, network = served(lab, NEVER, name=f"{lab.mark}.py"), lab.own_network()
    hosts = "attach", "--hosts", "here", "--match", rf"{lab.mark}\.py", "--via", "env HOST={host}", "--json"
    verdict = json.loads(lab.run(*hosts, "--timeout", 15, before=network).stdout)
    assert (verdict["state"], verdict["certificate"], verdict["culprit"]["host"]) == ("hung", "open", "here")

    with open(lab.folder / "verdict", "wb") as output:
        attaching = lab.start(*network, HANGDOCTOR, *hosts, "--timeout", "1h", log="attach.log", stdout=output)
    lab.wait_for_text(WATCHING, "attach.log")
    job.kill()
    job.wait()
    assert attaching.wait(60) == 5 and json.loads(lab.text("verdict"))["ended"]


@pytest.mark.parametrize(
    ("handle", "states", "cause"),
    [
        (GENERATES, ("progressing", "slow"), None),
        (NEVER, ("hung",), "socket_wait"),
        (DEADLOCKS, ("hung",), "lock_cycle"),
    ],
    ids=["generates", "never answers", "deadlocks"],
)
def test_a_server_on_this_host_is_read(lab, handle, states, cause):
    verdict = lab.attach(served(lab, handle), window=2)
    assert verdict["state"] in states and cause in (None, verdict["cause"]), verdict["summary"]
    assert (verdict["culprit"]["pid"] == int(lab.text("server"))) == (handle is DEADLOCKS) or handle is GENERATES


@needs.torch
def test_a_loader_whose_server_takes_15_s_is_awaited(lab):
    job = lab.scenario("training.loader_on_a_slow_server", still=False)
    assert lab.verdict("attach", job.pid)["state"] in ("slow", "progressing")


@needs.root
def test_of_another_users_server_only_the_counters_enter_the_bundle(lab):
    as_nobody = "import os\nos.setuid(65534)\n" + SERVER.format(NEVER).replace('open("serving", "w").close()\n', "")
    (lab.folder / "serve.py").write_text('open("serving", "w").close()\nimport socket, threading, time\n' + as_nobody)
    verdict = lab.attach(lab.script(SERVED))
    assert (verdict["state"], verdict["cause"]) == ("hung", "socket_wait")
    (snapshot,) = hangdoctor.load(lab.folder / verdict["bundle"]).snapshots
    (server,) = [process for process in snapshot.processes if not process.in_job]
    assert server.command == () and all(sample.stack is None for sample in server.threads[0].samples)
    assert not any(source.file.endswith("serve.py") for source in snapshot.sources)


ALARM = """
import signal, threading
def overran(*_):
    raise TimeoutError
signal.signal(signal.SIGALRM, overran)
ready()
for candidate in range(10**6):
    signal.alarm(8)
    try:
        lock = threading.Lock()
        with lock, lock:
            pass
    except TimeoutError:
        print("overran", candidate, flush=True)
"""
PAUSE = "import time\nready()\ntime.sleep(600)"
IN_OWN_PIDS = "unshare", "--pid", "--fork", "--mount-proc", "--kill-child"


@needs.root
def test_kill_spares_a_deadlock_that_an_alarm_ends(lab):
    command = lab.write(ALARM)
    running = lab.start(*IN_OWN_PIDS, HANGDOCTOR, "run", "--timeout", 2, "--kill", "--", *command)
    lab.wait_for_text("overran 1")
    assert running.poll() is None and lab.bundles() == []


SANDBOXES = """
import multiprocessing, queue, signal
def sandbox():
    {}
    ready()
    queue.Queue().get()
for step in range(10**6):
    attempt = multiprocessing.get_context("fork").Process(target=sandbox)
    attempt.start()
    attempt.join()
"""


@pytest.mark.parametrize(
    ("first", "state"),
    [("signal.alarm(40)", "unknown"), ("signal.setitimer(signal.ITIMER_REAL, 40)", "unknown"), ("pass", "hung")],
)
def test_an_alarm_with_no_handler_ends_a_childs_wait_too(lab, first, state):
    verdict = lab.attach(lab.script(SANDBOXES.format(first)))
    assert verdict["state"] == state and ("SIGALRM" in verdict["summary"]) == (state == "unknown"), verdict["summary"]


@needs.root
def test_kill_spares_the_jobs_own_pause(lab):
    running = lab.start(*IN_OWN_PIDS, HANGDOCTOR, "run", "--timeout", 2, "--kill", "--", *lab.write(PAUSE))
    lab.wait_for_text("is left running")
    assert running.poll() is None and "deliberate pause" in lab.text()


@needs.root
def test_kill_leaves_a_deadlocked_server_that_is_outside_the_job(lab):
    (lab.folder / "serve.py").write_text(SERVER.format(DEADLOCKS))
    script = f"""
        {" ".join(lab.write(SERVED))} & job=$!
        until [ -e ready.0 ]; do sleep 0.05; done
        {HANGDOCTOR} watch $job --timeout 2 --kill --json > verdicts; echo "status $?"
        kill -0 $(cat server) && echo "the server lives"
    """
    assert lab.start(*IN_OWN_PIDS, "bash", "-c", script).wait(90) == 0
    assert "status 124" in lab.text() and "the server lives" in lab.text()
    assert verdicts(lab)[0]["cause"] == "lock_cycle"


def test_the_watchdog_waits_for_a_timer_before_it_writes_its_one_bundle(lab):
    job = lab.script(REARMS)
    assert watch(lab, job.pid, "--timeout", 2, "--once").wait(60) == 3
    assert [verdict["cause"] for verdict in verdicts(lab)] == ["queue_starved"]
    assert is_running(job.pid)


def test_a_monitor_that_outlives_a_main_thread_which_raised(lab):
    monitor = "def watch():\n    while not done.wait(0.1):\n        samples.append(1)\n"
    code = f"import threading\ndone, samples = threading.Event(), []\n{monitor}threading.Thread(target=watch).start()\n"
    job = lab.script(code + "ready()\nraise KeyError('output')", still=False)
    lab.wait_for_text("KeyError")
    verdict = lab.attach(job)
    assert (verdict["state"], verdict["cause"]) == ("hung", "exit_blocked"), verdict["summary"]


HEARTBEAT = """
import fcntl, os, pathlib, threading, time
def beat():
    pathlib.Path("alive").touch()
    threading.Timer(4, beat).start()
beat()
ready()
"""


@pytest.mark.parametrize(
    ("wait", "cause"),
    [
        ("while not os.path.exists('done'):\n    time.sleep(0.5)", "sleeping"),
        ("files = open('a', 'w'), open('a')\nfor file in files:\n    fcntl.flock(file, fcntl.LOCK_EX)", "file_lock"),
    ],
)
def test_a_timer_that_only_sets_the_next_hides_no_hang(lab, wait, cause):
    verdict = attach(lab, lab.script(HEARTBEAT + wait), "--timeout", 1)
    assert (verdict["state"], verdict["certificate"], verdict["cause"]) == ("hung", "open", cause), verdict["summary"]
