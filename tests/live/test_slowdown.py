"""The watchdog's word on a pace that has fallen. Its stretches are shortened, or the test would take a minute."""

import json
import sys

from tests.live.test_telling import hook  # noqa: F401
from tests.support.harness import is_running, wait_for
from tests.support.watching import metrics

SLOWS_WHEN_TOLD = """
import os, time
ready()
for step in range(10**9):
    time.sleep(0.2 if os.path.exists("slow") else 0.02)
"""
HURRIED = """
from hangdoctor.watch.policy import pace
pace._STRETCH_S, pace._LEAST_LASTING_S, pace._LEAST_SLOW = 0.7, 2, 3
from hangdoctor.__main__ import main
main()
"""


def test_it_is_told_once_and_nothing_is_ended(lab, hook):  # noqa: F811
    job = lab.script(SLOWS_WHEN_TOLD, still=False)
    actions = "--kill", "--once", "--exec", "touch ran", "--webhook", hook.url, "--metrics", "job.prom"
    watcher = lab.start(sys.executable, "-c", HURRIED, "watch", job.pid, "--timeout", 4, *actions, log="watch.log")
    target = f"pid {job.pid}"

    def once(name, value=None):
        def holds():
            now = metrics(lab)
            return ((key := (name, target)) in now and value in (None, now[key])) and now

        return wait_for(holds, lambda: lab.text("watch.log") + lab.text("job.prom"))

    assert once("hangdoctor_usual_steps_per_second")["hangdoctor_slowdown", target] == 0
    (lab.folder / "slow").touch()
    ((_, _, body),) = wait_for(lambda: hook.posts, lambda: lab.text("watch.log"))
    posted = json.loads(body)
    assert (posted["state"], posted["culprit"]["line"]) == ("slow", lab.text("train.py").count("\n"))
    assert posted["slowdown"]["steps_per_s"] < posted["slowdown"]["usual_steps_per_s"] / 2
    assert lab.verdict("analyze", posted["bundle"])["summary"] == posted["summary"]
    assert once("hangdoctor_slowdown", 1)["hangdoctor_state", target, "slow"] == 1
    (lab.folder / "slow").unlink()
    assert once("hangdoctor_slowdown", 0)["hangdoctor_bundles_total", target] == 1
    lab.wait_for_text("is back at its usual speed", "watch.log")
    assert is_running(job.pid) and watcher.poll() is None and not (lab.folder / "ran").exists()
