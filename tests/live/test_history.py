"""What the watchdog decides from earlier looks, and the healthy jobs that look the same."""

import pytest

from tests.support import needs
from tests.support.harness import is_running, wait_for
from tests.support.watching import metrics, outlast, verdicts, watch

pytestmark = needs.time

START = """
import os, queue, socket, threading, time
near, far = socket.socketpair()
def log_usage():
    with open("usage.csv", "w", buffering=1) as out:
        lines = 0
        while {test}:
            lines += 1
            out.write(f"{{lines}},{{os.getloadavg()}}\\n")
            time.sleep(0.3)
def beside(target):
    threading.Thread(target=target, daemon=True).start()
told = lambda: os.path.exists("now")
ready()
"""
ENDLESS, UNTIL_STOPPED = START.format(test="True"), START.format(test="not os.path.exists('stop')")
STALLS_IN_A_STEP = """
beside(log_usage)
for step in range(10**9):
    if told():
        near.recv(1)
    time.sleep(0.1)
"""
STALLS_AFTER_ITS_LOOP = """
beside(log_usage)
for step in range(10**9):
    if told():
        break
    time.sleep(0.1)
near.recv(1)
"""


def after_it_has_stepped(lab, code, *flags):
    job = lab.script(code, still=False)
    watcher = watch(lab, job.pid, "--timeout", 2, "--kill", "--metrics", "job.prom", *flags)
    steps = set()

    def has_stepped():
        steps.update(value for key, value in metrics(lab).items() if key[0] == "hangdoctor_step")
        return len(steps) > 2

    wait_for(has_stepped, lambda: lab.text("watch.log"))
    (lab.folder / "now").touch()
    return job, watcher


@pytest.mark.parametrize(
    "code",
    [ENDLESS + STALLS_IN_A_STEP, UNTIL_STOPPED + STALLS_IN_A_STEP, ENDLESS + STALLS_AFTER_ITS_LOOP],
    ids=["in a step", "beside a logger that can stop", "after its loop"],
)
def test_a_logger_no_longer_hides_the_stall_of_the_thread_that_worked(lab, code):
    _, watcher = after_it_has_stepped(lab, code)
    assert watcher.wait(60) == 124
    (verdict,) = verdicts(lab)
    assert (verdict["state"], verdict["cause"]) == ("hung", "socket_wait")
    assert lab.verdict("analyze", verdict["bundle"]) == verdict | {"bundle": None}


HANDS_OVER = {
    "to a new thread": STALLS_AFTER_ITS_LOOP.replace("beside(log_usage)", "").replace(
        "near.recv", "beside(log_usage)\nnear.recv"
    ),
    "to a thread that waited for it": STALLS_IN_A_STEP.replace(
        "beside(log_usage)", "go = threading.Event()\nbeside(lambda: go.wait() and log_usage())"
    ).replace("near.recv", "go.set(); near.recv"),
    "and parks": STALLS_AFTER_ITS_LOOP.replace("near.recv(1)", "threading.Event().wait()"),
}


@pytest.mark.parametrize("how", HANDS_OVER)
def test_a_thread_that_hands_the_work_over_is_not_hung(lab, how):
    job, _ = after_it_has_stepped(lab, ENDLESS + HANDS_OVER[how])
    lab.wait_for_text("is left running", "watch.log")
    assert [each["state"] for each in verdicts(lab)] == ["unknown"] and is_running(job.pid)


FILTERS = """
def rows():
    for seen in range(10**12):
        if not told():
            yield time.sleep(0.1)
        sum(range(10000))
for step, row in enumerate(rows()):
    pass
"""
BESIDE_A_METRICS_PAGE = """
import http.server
beside(http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler).serve_forever)
for step in range(10**9):
    queue.Queue().get() if told() else time.sleep(0.1)
"""


def test_a_step_that_stands_while_a_loader_filters_gets_one_bundle_and_no_kill(lab):
    job, _ = after_it_has_stepped(lab, ENDLESS + FILTERS)
    lab.wait_for_text("--kill does not act", "watch.log")
    outlast(lab, 3)
    (verdict,) = verdicts(lab)
    assert (verdict["state"], verdict["culprit"]["function"]) == ("unknown", "rows") and is_running(job.pid)
    assert verdict["summary"].startswith("the step counter (step = ") and "seen went from" in verdict["summary"]
    assert lab.verdict("analyze", verdict["bundle"]) == verdict | {"bundle": None}


def test_a_metrics_page_does_not_make_a_stalled_step_idle(lab):
    after_it_has_stepped(lab, ENDLESS + BESIDE_A_METRICS_PAGE)
    (verdict,) = wait_for(lambda: verdicts(lab), lambda: lab.text("watch.log"))
    assert verdict["state"] in ("hung", "unknown") and "the step counter (step = " in str(verdict)


QUIET = {
    "another loop": STALLS_AFTER_ITS_LOOP.replace("near.recv(1)", "for shard in range(10**9): time.sleep(0.1)"),
    "a server with no more requests": """
server = socket.create_server(("127.0.0.1", 0))
for step in range(10**9):
    server.accept() if told() else time.sleep(0.1)
""",
}


@pytest.mark.parametrize("then", QUIET)
def test_a_step_that_has_rightly_stopped_gets_no_bundle(lab, then):
    after_it_has_stepped(lab, ENDLESS + QUIET[then])
    outlast(lab, 9)
    assert lab.bundles("out") == [], lab.text("watch.log")
