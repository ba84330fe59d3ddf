"""A working job is never called hung: generated loops, every kind of state, and reads that fall short."""

import os
import sys

import psutil
import pytest

import hangdoctor
from hangdoctor.analysis.pipeline import survey
from tests.support import loop_programs, needs, scenarios
from tests.support.harness import JOBS, ROOT, members
from tests.support.pythons import VERSIONS, find_python

HEALTHY = ("progressing", "slow")
IN_AN_ATTRIBUTE = """
import time
class Env:
    position = 0
    def advance(self):
        self.position += 1
def run(env):
    ready()
    while not env.position > 10**15:
        env.advance()
        {pause}
run(Env())
"""


@pytest.mark.parametrize("seed", range(1000, 1020))
@needs.time
def test_generated_healthy_program(lab, seed):
    program = loop_programs.healthy(seed)
    verdict = lab.attach(lab.program(program.source), window=1.5)
    allowed = (*HEALTHY, "unknown") if "misleading" in program.parts else HEALTHY
    assert verdict["state"] in allowed, (program.parts, verdict["summary"])


@pytest.mark.parametrize("seed", range(1000, 1020))
@needs.time
def test_generated_program_under_other_names(lab, seed):
    program = loop_programs.renamed(loop_programs.healthy(seed), seed)
    verdict = lab.attach(lab.program(program.source), window=1.5)
    assert verdict["state"] != "hung", (program.source, verdict["summary"])


@pytest.mark.parametrize("seed", range(1000, 1020))
@needs.time
def test_generated_twin(lab, seed):
    program = loop_programs.hung_twin(seed)
    verdict = lab.attach(lab.program(program.source), window=1.5)
    assert verdict["state"] in ("hung", "unknown"), (program.parts, verdict["summary"])


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(("amount", "motion"), [(1, "advancing"), (0, "repeating")])
@needs.other_pythons
def test_change_is_seen_wherever_it_lives(lab, version, amount, motion):
    job = lab.start(find_python(version), JOBS / "states.py", amount)
    lab.wait_until_ready(still=False)
    (proc,) = survey(hangdoctor.load(lab.folder / lab.attach(job, "--full", window=4)["bundle"])).procs
    others = {task.record.name: task.progress for task in proc.threads[1:] if task.motion != motion}
    assert others == {}
    assert {task.record.name for task in proc.threads[1:]} == set(lab.text("kinds").split("\n"))


@pytest.mark.parametrize("version", ["3.8", "3.10", "3.12", "3.14", "3.14t"])
@pytest.mark.parametrize(
    "name", ["spin_that_makes_new_numbers_each_round", "retries_a_bad_file", "converges_in_floats"]
)
@needs.other_pythons
def test_busy_loops_on_each_interpreter(lab, version, name):
    verdict = lab.attach(scenarios.start(lab, f"threads.{name}", python=find_python(version)), window=1.5)
    assert verdict["state"] == scenarios.EXPECTED[f"threads.{name}"]["state"], verdict["summary"]


@pytest.mark.parametrize(
    ("make", "change", "states"),
    [
        ("numpy.zeros((50, 50))[:, ::-2]", "state[7, 3] += 1", HEALTHY),
        ("numpy.zeros((50, 50))", "state[7, 3] += 0", ("hung",)),
        ("numpy.zeros(10**7)", "state[1234567] += 1", ("unknown",)),
        ("list(range(10**5))", "state[54321] = object()", ("unknown", *HEALTHY)),
        ("(n for n in range(10**9))", "next(state)", HEALTHY),
        ("sqlite3.connect(':memory:')", "state.execute('select 1')", ("unknown", *HEALTHY)),
    ],
)
def test_large_and_opaque_state(lab, make, change, states):
    loop = f"state, done = {make}, False\nready()\nwhile not done:\n    {change}\n    time.sleep(0.05)\n"
    verdict = lab.attach(lab.script("import numpy, sqlite3, time\n" + loop, still=False))
    assert verdict["state"] in states, verdict["summary"]


def test_contents_are_not_stored(lab):
    code = "import time\nstate = {'k' + 'ey-4711': ['pri' + 'vate-text', 918273000 + 645]}\nready()\n"
    job = lab.script(code + "while state:\n    time.sleep(0.1)\n", still=False)
    everything = "".join(members(lab.folder / lab.attach(job, "--full")["bundle"]).values())
    assert "frame_states" in everything
    assert not [each for each in ("key-4711", "private-text", "918273645") if each in everything]


@pytest.mark.parametrize("deadline", [2, 3, 5])
def test_a_deadline_that_cuts_the_read_short(lab, deadline):
    job = lab.script(
        """
import threading, time
def work():
    step = 0
    while True:
        step += 1
        time.sleep(0.05)
for _ in range(1500):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
worker = threading.Thread(target=work)
worker.start()
ready()
worker.join()
""",
        still=False,
    )
    verdict = lab.attach(job, "--deadline", deadline)
    assert verdict["state"] in HEALTHY or (verdict["state"] == "unknown" and verdict["gaps"]), verdict["summary"]


@pytest.mark.parametrize("pause", ["pass", "time.sleep(0.05)"])
def test_memory_is_read_where_process_vm_readv_is_refused(lab, pause):
    job = lab.script(IN_AN_ATTRIBUTE.format(pause=pause), still=False)
    verdict = lab.attach(job, before=[sys.executable, ROOT / "tests/support/refuse_memory.py"])
    assert verdict["state"] in HEALTHY, verdict["summary"]
    assert not any(gap["kind"] == "denied" and gap.get("pid") for gap in verdict["gaps"])


@needs.root
@pytest.mark.parametrize(
    ("work", "states"),
    [("step += 1", HEALTHY), ("digest.update(b'x')", ("unknown",))],
)
@pytest.mark.parametrize("pause", ["time.sleep(0.3)", "stop.wait(0.3)"])
def test_a_kernel_with_no_schedstat(lab, work, pause, states):
    start = "import hashlib, threading, time\nstep, digest, stop = 0, hashlib.md5(), threading.Event()\nready()\n"
    job = lab.script(f"{start}while not stop.is_set():\n    {work}\n    {pause}\n")
    hide = f'mount --bind /dev/null /proc/{job.pid}/task/{job.pid}/schedstat && exec "$@"'
    verdict = lab.attach(job, before=["unshare", "-m", "sh", "-c", hide, "sh"])
    assert verdict["state"] in states, verdict["summary"]
    assert any("schedstat" in gap["why"] for gap in verdict["gaps"])


@pytest.mark.parametrize(
    "start", ["", "import os\nwhile not os.path.exists('edited'): pass\nos.fork() and os.wait()\n"]
)
def test_a_source_file_that_is_newer_than_the_job(lab, start):
    code = (
        f"ready()\n{start}{IN_AN_ATTRIBUTE.format(pause='time.sleep(0.05)').replace('ready()', 'open(`ready.1`, `w`)')}"
    )
    job = lab.script(code.replace("`", "'"), still=False)
    script = lab.folder / "train.py"
    script.write_text("while not edited_later():\n" + "    sleep_in_the_edit()\n" * 30)
    os.utime(script, (changed := psutil.Process(job.pid).create_time() + 2, changed))
    (lab.folder / "edited").touch()
    lab.wait_until_ready(2, still=False)
    verdict = lab.attach(job)
    assert verdict["state"] in HEALTHY, verdict["summary"]
    assert [gap["what"] for gap in verdict["gaps"] if gap["kind"] == "mismatch"] == [f"the lines of {script}"]
    assert "in_the_edit" not in "".join(members(lab.folder / verdict["bundle"]).values())


@pytest.mark.parametrize("kind", ["threading.Lock", "multiprocessing.Lock", "multiprocessing.RLock"])
def test_taking_and_releasing_a_lock_changes_no_state(lab, kind):
    """A DataLoader's pinning thread does so at each timeout, with a lock that the loader's iterator reaches."""
    loop = "while True:\n    with lock:\n        time.sleep(0.3)\n    time.sleep(0.3)\n"
    job = lab.script(f"import multiprocessing, threading, time\nlock = {kind}()\nready()\n{loop}", still=False)
    capture = hangdoctor.load(lab.folder / lab.attach(job, "--full", window=2)["bundle"])
    samples = capture.snapshots[0].processes[0].threads[0].samples
    parts = [part for sample in samples for state in sample.frame_states or () for part in state.parts]
    assert len({digest for part in parts if part.name == "lock" for digest in part.digests}) == 1
