"""`--webhook` and `--metrics`."""

import http.server
import json
import socket
import threading

import pytest

from tests.support import scenarios
from tests.support.harness import HANGDOCTOR, members, wait_for
from tests.support.watching import metrics, verdicts, watch

SECRET = "/services/T0000/B0000/uDk39QmZp2Lw8sVbXc41"
TOKEN = "hf_" + "aB3" * 11
STALLS_WHEN_TOLD = f"""
import os, time
ready()
for step in range(10**9):
    while os.path.exists("hold"):
        time.sleep(0.1)  # <!channel> {TOKEN}
    time.sleep(0.05)
"""


class Hook(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.posts.append((self.path, self.headers, self.rfile.read(int(self.headers["Content-Length"]))))
        if self.server.status is None:
            # Each byte comes soon enough for any socket's timeout.
            while not self.server.closing.wait(0.5):
                self.wfile.write(b"H")
            return
        self.send_response(self.server.status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hook(lab):
    lab.env["no_proxy"] = "*"
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hook)
    server.posts, server.status, server.closing = [], 200, threading.Event()
    server.url = f"http://127.0.0.1:{server.server_port}{SECRET}"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()


def test_the_hook_gets_the_verdict_redacted_and_its_url_is_nowhere(lab, hook):
    (lab.folder / "hold").touch()
    job = lab.write(f"print('curl {hook.url}')" + STALLS_WHEN_TOLD, name="<!here>.py")
    url = hook.url.replace("//", "//alerts:p%40ss@")
    run = lab.start(HANGDOCTOR, "run", "--timeout", 1, "--webhook", url, "--exec", "touch told", "--", *job)
    wait_for((lab.folder / "told").exists, lab.text)
    ((path, headers, body),), (bundle,) = hook.posts, lab.bundles()
    assert (path, headers["Content-Type"]) == (SECRET, "application/json")
    assert headers["Authorization"] == "Basic YWxlcnRzOnBAc3M="
    posted, verdict = json.loads(body), lab.verdict("analyze", bundle)
    assert {key: posted[key] for key in verdict} == verdict | {
        "bundle": posted["bundle"]
    } and TOKEN.encode() not in body
    assert verdict["summary"] in posted["text"] and "&lt;!here&gt;.py" in posted["text"] and "<" not in posted["text"]
    commands = "".join(lab.text(f"/proc/{pid}/cmdline") for pid in lab.pids())
    later = members(lab.folder / lab.attach(run, "--no-logs", "-o", "later.zip")["bundle"])
    assert SECRET not in lab.text().partition("\n")[2] + str(members(bundle)) + commands + str(later)


@pytest.mark.parametrize(
    ("status", "says"), [(500, "status 500"), (302, "status 302"), (None, "no answer within 10 s"), (0, "refused")]
)
def test_a_failure_is_logged_and_stops_nothing(lab, hook, status, says):
    hook.status = status
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = hook.url if status != 0 else f"http://127.0.0.1:{closed.getsockname()[1]}{SECRET}"
        job = scenarios.start(lab, "threads.sleeps_for_days")
        watcher = watch(lab, job.pid, "--timeout", 1, "--kill", "--exec", "touch told", env={"HANGDOCTOR_WEBHOOK": url})
        assert watcher.wait(60) == 124 and (lab.folder / "told").exists()
    assert says in lab.text("watch.log").partition("--webhook failed: ")[2] and SECRET not in lab.text("watch.log")


@pytest.mark.parametrize(
    "url", [f"example.test{SECRET}", f"file://{SECRET}", f"http://[{SECRET}", f"http://h:x{SECRET}"]
)
def test_a_bad_url_is_refused_and_not_repeated(desk, url):
    done = desk.run("run", "--webhook", url, "--", "true")
    assert done.returncode == 2 and "https://" in done.stderr and SECRET not in done.stderr


def test_the_metrics_follow_a_stall_and_its_recovery(lab):
    job = lab.script(STALLS_WHEN_TOLD, still=False)
    watch(lab, job.pid, "--timeout", 2, "--metrics", "job.prom")
    target = f"pid {job.pid}"

    def once(state):
        key = ("hangdoctor_state", *sorted([target, state]))
        return wait_for(lambda: (now := metrics(lab)).get(key) and now, lambda: lab.text("job.prom"))

    wait_for(lambda: metrics(lab).get(("hangdoctor_step", target)), "the step")
    (lab.folder / "hold").touch()
    hung = once("hung")
    assert all(key[0].startswith("hangdoctor_") for key in hung)
    assert sum(value for key, value in hung.items() if key[0] == "hangdoctor_state") == 1
    assert hung["hangdoctor_cause", target, "sleeping"] == 1 and hung["hangdoctor_seconds_since_progress", target] >= 2
    (lab.folder / "hold").unlink()
    wait_for(lambda: metrics(lab)["hangdoctor_step", target] > hung["hangdoctor_step", target], "more steps")
    after = wait_for(lambda: (now := metrics(lab))["hangdoctor_state", "hung", target] == 0 and now, "the recovery")
    assert after["hangdoctor_bundles_total", target] == 1 and not any(key[0] == "hangdoctor_cause" for key in after)


def test_a_metrics_file_that_cannot_be_written_is_logged_once(lab):
    job = scenarios.start(lab, "threads.sleeps_for_days")
    assert watch(lab, job.pid, "--timeout", 1, "--once", "--metrics", "missing/job.prom").wait(60) == 3
    assert lab.text("watch.log").count("--metrics cannot be written to missing/job.prom") == 1


def test_both_work_for_every_gpu_job(gpu_lab, hook):
    job = scenarios.start(gpu_lab, "gpus.endless_kernel")
    assert (
        watch(gpu_lab, "--gpus", "--timeout", 2, "--once", "--metrics", "job.prom", "--webhook", hook.url).wait(60) == 3
    )
    assert metrics(gpu_lab)["hangdoctor_cause", "gpu_kernel", f"pid {job.pid}"] == 1
    assert [json.loads(body)["summary"] for *_, body in hook.posts] == [verdicts(gpu_lab)[0]["summary"]]


def test_two_watchdogs_in_one_folder_share_no_series(lab):
    """node_exporter joins the folder's files, and keeps only one of two series with equal labels."""
    job = lab.script(STALLS_WHEN_TOLD, still=False)
    series = {}
    for name in ("a.prom", "b.prom"):
        watch(lab, job.pid, "--metrics", name)
        lab.wait_for_text("hangdoctor_state{", name)
        series[name] = {line.rpartition(" ")[0] for line in lab.text(name).splitlines() if not line.startswith("#")}
    assert 'hangdoctor_last_update_timestamp_seconds{file="a.prom"}' in series["a.prom"]
    assert not series["a.prom"] & series["b.prom"]
