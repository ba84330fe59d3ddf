"""A package's frame that there is no time for gives its numbers, and never passes for one that was read whole."""

from hangdoctor.observe.cpython.pyspy import find_py_spy
from hangdoctor.observe.cpython.state import thread_state
from hangdoctor.observe.job.discovery import Member
from hangdoctor.observe.probe import loop_state, sampling
from hangdoctor.observe.probe.messages import Request, Update, joined
from hangdoctor.system import procfs

RUNNER = """
def run(case):
    done, results = 3, [1, 2]
    while results:
        case()
"""
JOB = """
import sys, time
sys.path.insert(0, "site-packages")
import runner
def case():
    items = [1]
    while items:
        ready()
        time.sleep(600)
runner.run(case)
"""


def test_only_a_packages_frames_are_skimmed(lab, monkeypatch):
    (lab.folder / "site-packages").mkdir()
    (lab.folder / "site-packages/runner.py").write_text(RUNNER)
    pid = lab.script(JOB).pid

    def states(budget_s):
        monkeypatch.setattr(thread_state, "_PACKAGES_S", budget_s)
        monkeypatch.setattr(sampling, "_probes", {})
        monkeypatch.setattr(loop_state, "_sleepers", loop_state._Sleepers())
        request = Request(Member(pid, procfs.stat(pid).started), 0, 0, True, frozenset(), find_py_spy(), b"", True, {})
        reading = joined([part for part in sampling.sample_process(request) if isinstance(part, Update)])
        return {state.function: state for state in reading.threads[0].sample.frame_states}

    whole, hurried = states(600), states(-1)
    assert hurried["case"] == whole["case"]
    assert hurried["run"].unread
    assert [part.name for part in hurried["run"].parts] == ["done"]
    assert set(hurried["run"].parts) < set(whole["run"].parts)
