"""`--timeout auto`. Learning takes 15 s, so each test has several jobs, each with its own watchdog."""

import contextlib
import sys

import pytest

from tests.support import needs
from tests.support.harness import HANGDOCTOR, Lab, is_running, wait_for
from tests.support.watching import metrics, verdicts, watch

pytestmark = needs.time

# Each job calls gate() in every step, which blocks for as long as the file `hold` exists.
GATE = """
import os, socket, threading, time
near, far = socket.socketpair()
def gate():
    if os.path.exists("hold"):
        open("held", "w").close()
        near.recv(1)
"""
JOBS = {
    "a local": ("(step in train)", """
def train():
    for step in range(10**9):
        gate()
        time.sleep(0.1)
ready()
train()
"""),
    "an attribute, in a thread": ("(self.done in run)", """
class Trainer(threading.Thread):
    done = 0
    def run(self):
        while self.done < 10**9:
            gate()
            self.done += 1
            time.sleep(0.1)
ready()
(trainer := Trainer()).start()
trainer.join()
"""),
    "a task": ("(page in crawl)", """
import asyncio
async def crawl():
    for page in range(10**9):
        gate()
        await asyncio.sleep(0.1)
ready()
asyncio.run(crawl())
"""),
    "requests": ("keeps a request waiting", """
import http.server, subprocess, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path != "/health":
            gate()
            time.sleep(0.1)
        self.send_response(200)
        self.end_headers()
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
for path, pause in (("work", 0), ("health", 1)):
    ask = f"http.client.HTTPConnection('127.0.0.1', {server.server_port})"
    asks = f"while True: c = {ask}; c.request('GET', '/{path}'); c.getresponse().read(); time.sleep({pause})"
    subprocess.run(["setsid", "--fork", sys.executable, "-c", "import http.client, time\\n" + asks])
ready()
server.serve_forever()
"""),
}  # fmt: skip


@pytest.fixture
def labs(lab):
    """Makes more of them."""
    with contextlib.ExitStack() as cleanup:

        def another(name):
            (lab.folder / name).mkdir()
            return cleanup.enter_context(contextlib.closing(Lab(lab.folder / name)))

        yield another


def hold(lab):
    (lab.folder / "hold").touch()
    wait_for((lab.folder / "held").exists, "the job to stall")


def test_it_learns_each_kind_of_step_and_fires_but_does_not_kill(labs):
    running = {name: labs(f"job{at}") for at, name in enumerate(JOBS)}
    jobs = {name: each.script(GATE + JOBS[name][1], still=False) for name, each in running.items()}
    for name, each in running.items():
        watch(each, jobs[name].pid, "--timeout", "auto", "--kill", "--once")
    for name, each in running.items():
        each.wait_for_text("learned", "watch.log")
        (line,) = (line for line in each.text("watch.log").splitlines() if "learned" in line)
        assert JOBS[name][0] in line and each.bundles("out") == [], line
        hold(each)
    for name, each in running.items():
        each.wait_for_text("--kill waits for the full timeout", "watch.log")
        (verdict,) = verdicts(each)
        assert (verdict["state"], verdict["cause"], verdict["culprit"]["function"]) == ("hung", "socket_wait", "gate")
        assert "longest pause until then" in str(verdict["evidence"]) and is_running(jobs[name].pid)
        assert each.verdict("analyze", verdict["bundle"]) == verdict | {"bundle": None}


def test_a_pause_like_one_that_it_has_seen_gets_no_bundle(lab):
    code = """
ready()
for step in range(10**9):
    if step == 60 or (os.path.exists("again") and not os.unlink("again")):
        threading.Timer(10, far.send, [b"x"]).start()
        near.recv(1)
        print("resumed", flush=True)
    time.sleep(0.1)
"""
    watch(lab, lab.script(GATE + code, still=False).pid, "--timeout", "auto")
    lab.wait_for_text("learned", "watch.log")
    lab.wait_for_text("resumed")
    (lab.folder / "again").touch()
    lab.wait_for_text("resumed", count=2)
    assert lab.bundles("out") == [], lab.text("watch.log")


def test_while_it_knows_nothing_it_waits_and_run_and_watchdog_learn_too(lab, labs):
    watch(lab, lab.script(GATE + "ready()\nnear.recv(1)").pid, "--timeout", "auto")
    late, beating = labs("late"), labs("beating")
    job = late.write(GATE + "time.sleep(5)\n" + JOBS["a local"][1])
    late.start(HANGDOCTOR, "run", "--timeout", "auto", "--metrics", "job.prom", "--", *job)
    code = "import hangdoctor\nwith hangdoctor.Watchdog('auto') as dog:\n    ready()\n"
    beating.script(GATE + code + "    while True: gate(); dog.beat(); time.sleep(0.1)", still=False)
    for each, says in ((late, "(step in train)"), (beating, "declares progress")):
        each.wait_for_text(says)
        hold(each)
    for each in (late, beating):
        assert each.verdict("analyze", *wait_for(each.bundles, each.text))["cause"] == "socket_wait"
    (limit_s,) = (value for key, value in metrics(late).items() if key[0] == "hangdoctor_timeout_seconds")
    assert 8 <= limit_s < 300 and lab.bundles("out") == []


@needs.root
def test_collectives_are_the_step_where_no_counter_shows(lab):
    code = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
ready()
while True:
    dist.all_reduce(torch.ones(1))
    if dist.get_rank():
        gate()
        time.sleep(0.1)
"""
    lab.write(GATE + code)
    job = lab.start(*lab.own_network(), sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "train.py")
    lab.wait_until_ready(still=False)
    watcher = watch(lab, job.pid, "--timeout", "auto", "--once")
    lab.wait_for_text("finishes a collective", "watch.log")
    hold(lab)
    assert watcher.wait(90) == 3
    assert (verdicts(lab)[0]["cause"], verdicts(lab)[0]["culprit"]["rank"]) == ("socket_wait", 1)
