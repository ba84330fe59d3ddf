"""Each CPython is read rightly or said not to be supported, across namespaces too."""

import json
import shutil

import psutil
import pytest

import hangdoctor
from hangdoctor.model import StepSource
from hangdoctor.observe.cpython.pyspy import find_py_spy
from hangdoctor.observe.probe import steps
from hangdoctor.observe.recorder import Options, record
from tests.support import needs, scenarios
from tests.support.harness import JOBS, marked_lines, wait_for
from tests.support.pythons import VERSIONS, find_python

pytestmark = needs.other_pythons

# Threads share their code, and one resumes a generator that another began. The job says where each stands.
THREADS = """
import json, sys, threading, time
gate = threading.Lock()
gate.acquire()
def batches():
    yield
    gate.acquire()
def work(number, token, source):
    for step in range(300):
        if step == 299 and number == 0:
            gate.acquire()
    if number == 1:
        gate.acquire()
    next(source)
source = batches()
next(source)
threads = [threading.Thread(target=work, args=(n, 7, source), name=f"wörker {n}", daemon=True) for n in range(3)]
for thread in threads:
    thread.start()
def lines(frame):
    return [frame.f_lineno, *lines(frame.f_back)] if frame else []
def truth():
    return {each.name: lines(sys._current_frames()[each.ident]) for each in threads}
while [each[0] for each in truth().values()] != [11, 13, 7]:
    time.sleep(0.01)
with open("truth.json", "w") as file:
    json.dump(truth(), file)
open("ready.0", "w").close()
gate.acquire()
"""
COUNTS = """
import time
total = 10**12
def train():
    global total
    for step in range(10**9):
        total += 1
        time.sleep(0.02)
open("ready.0", "w").close()
train()
"""
# Only a global shows that it works.
SLOW = """
import time
open("ready.0", "w").close()
done = 0
while done < {steps}:
    time.sleep(0.5)
    done += 1
"""
# Four processes that stand alike, but for the last, which keeps the GIL.
FORKS = """
import ctypes, os, queue, threading, time
class Loader:
    def fetch(self, number, rate, batches, token):
        threading.Thread(target=batches.get, name="feeder").start()
        while not batches.not_empty._waiters:
            time.sleep(0.01)
        open(f"ready.{number}", "w").close()
        (ctypes.PyDLL if number == 3 else ctypes.CDLL)(None).pause()
Loader().fetch(next((each for each in (1, 2, 3) if not os.fork()), 0), 0.5, queue.Queue(), 7)
"""
POSES_AS = """\
import ctypes, mmap; version = ctypes.c_ulong.in_dll(ctypes.pythonapi, "Py_Version"); \
page = ctypes.c_void_p(ctypes.addressof(version) & -mmap.PAGESIZE); \
assert ctypes.CDLL(None).mprotect(page, 1, 7) == 0; version.value = {:#x}"""
UNKNOWN_BUILDS = {"3.99": ("3.15", 0x036300F0), "3.99t": ("3.14t", 0x036300F0), "3.15 beta": ("3.15", 0x030F00B1)}


def threads_of(lab, verdict):
    """The stack and first sample of each, by its name."""
    (snapshot,) = hangdoctor.load(lab.folder / verdict["bundle"]).snapshots
    samples = {each.name: each.samples[0] for each in snapshot.processes[0].threads}
    return {name: (() if each.stack is None else snapshot.stacks[each.stack], each) for name, each in samples.items()}


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    "name", ["locks.two_locks", "locks.two_rlocks", "locks.joins_while_holding", "locks.two_process_locks"]
)
def test_cycle_is_proved(lab, version, name):
    verdict = lab.attach(scenarios.start(lab, name, python=find_python(version)))
    assert (verdict["cause"], verdict["proven"]) == ("lock_cycle", True), verdict
    assert verdict["culprit"]["line"] in marked_lines(JOBS / "locks.py")


@pytest.mark.parametrize("version", ["3.8", "3.12", "3.14", "3.14t"])
@pytest.mark.parametrize(
    "name",
    [
        "threads.counts_in_an_attribute",
        "loops.worker_counts_in_a_dict",
        "threads.producer_waits_on_a_socket",
        "threads.exit_waits_for_a_thread",
        "locks.native_wait_keeps_the_gil",
    ],
)
def test_other_readings_of_memory(lab, version, name):
    if version.endswith("t") and "gil" in name:
        lab.env["PYTHON_GIL"] = "1"  # as when it has imported an extension that needs one
    verdict, expected = lab.attach(scenarios.start(lab, name, python=find_python(version))), scenarios.EXPECTED[name]
    assert verdict["state"] in expected["state"], verdict
    assert verdict["cause"] == expected.get("cause", verdict["cause"]), verdict


@pytest.mark.parametrize("version", [each for each in VERSIONS if not each.endswith("t")])
def test_without_py_spy_the_frames_are_the_same(lab, version):
    job = scenarios.start(lab, "threads.producer_waits_on_a_socket", python=find_python(version))

    def places(**variables):
        (snapshot,) = hangdoctor.load(lab.folder / lab.attach(job, window=0, env=variables)["bundle"]).snapshots
        return {(frame.file, frame.line) for stack in snapshot.stacks for frame in stack if frame.file}

    assert places(HANGDOCTOR_PY_SPY="/nowhere") == places()


@pytest.mark.parametrize("version", [each for each in VERSIONS if not each.endswith("t")])
def test_py_spy_is_started_once_and_the_other_processes_read_alike(lab, version, monkeypatch):
    job = lab.program(FORKS, find_python(version))
    lab.wait_until_ready(4)
    (py_spy := lab.folder / "spy").write_text(f'#!/bin/sh\necho "$1" >>{lab.folder}/calls\nexec {find_py_spy()} "$@"')
    py_spy.chmod(0o700)
    monkeypatch.setenv("HANGDOCTOR_PY_SPY", str(py_spy))
    snapshot = record([job.pid], Options(0, workers=1))
    assert lab.text("calls").count("dump") == 1

    def threads(process):
        return {each.name: snapshot.stacks[each.samples[0].stack] for each in process.threads}

    numbers = []
    for process in snapshot.processes:
        main, feeder = (each.samples[0] for each in sorted(process.threads, key=lambda each: not each.main))
        values = {each.name: each.number for each in main.values}
        numbers.append(values["number"])
        assert threads(process) == threads(snapshot.processes[0])
        assert (main.has_gil, feeder.has_gil, values["rate"], values["token"]) == (numbers[-1] == 3, False, 0.5, None)
    assert sorted(numbers) == [0, 1, 2, 3]


@pytest.mark.parametrize(("version", "py_spy"), [("3.13t", ""), ("3.14t", ""), ("3.15", ""), ("3.15", "/bin/false")])
def test_threads_are_read_as_the_job_sees_them(lab, version, py_spy):
    """An older py-spy fails on 3.15."""
    job = lab.program(THREADS, find_python(version))
    lab.wait_until_still()
    verdict = lab.attach(job, "--full", window=0, env={"HANGDOCTOR_PY_SPY": py_spy})
    threads, truth = threads_of(lab, verdict), json.loads(lab.text("truth.json"))
    assert {name: [frame.line for frame in threads[name][0]] for name in truth} == truth
    assert not [gap for gap in verdict["gaps"] if gap["what"] == "Python stacks"]
    for number, name in enumerate(truth):
        values = {each.name: each.number for each in threads[name][1].values}
        assert (values["number"], values["step"], values["token"]) == (number, 299, None)


@pytest.mark.parametrize("version", VERSIONS)
def test_the_watchdog_reads_steps(lab, version):
    job = lab.program(COUNTS, find_python(version))

    (ident,) = steps._Interpreter(job.pid).threads()

    def rises(name, least):
        source = StepSource("counter", None, job.pid, ident=ident, depth=1, function="train", name=name)

        def scanned():
            number = list(steps.read_integers([job.pid]))[-1].get((job.pid, "train", name), 0)
            return least < number < least + 10**4 and number

        before = wait_for(scanned, f"a scan to find {name}")
        return wait_for(lambda: before < (list(steps.read_steps([source]))[-1] or 0) < least + 10**4, f"{name} to rise")

    assert rises("step", 0) and rises("total", 10**12)


@pytest.mark.parametrize("build", UNKNOWN_BUILDS)
def test_an_unknown_build_is_named_and_shows_no_wrong_line(lab, build):
    version, number = UNKNOWN_BUILDS[build]
    job = lab.program(POSES_AS.format(number) + THREADS, find_python(version))
    lab.wait_until_still()
    verdict = lab.attach(job, "--full", window=0)
    assert any(f"CPython {build} is not supported" in gap["why"] for gap in verdict["gaps"]), verdict
    truth = json.loads(lab.text("truth.json"))
    shown = {name: [frame.line for frame in stack] for name, (stack, _) in threads_of(lab, verdict).items()}
    assert all(lines in ([], truth.get(name, lines)) for name, lines in shown.items())
    assert not (version.endswith("t") and any(shown.values()))


@needs.root
@pytest.mark.parametrize("build", ["3.15 beta", "3.99t"])
def test_a_healthy_job_of_an_unknown_build_is_spared(lab, build):
    """py-spy gives the stacks of the first, and nothing does of the second."""
    version, number = UNKNOWN_BUILDS[build]
    python, program = find_python(version), POSES_AS.format(number) + SLOW
    verdict = lab.attach(job := lab.program(program.format(steps=10**9), python), window=1.5)
    assert verdict["state"] != "hung", verdict
    job.kill()
    run = "run", "--timeout", 3, "--kill", "--", python, "-c", program.format(steps=16)
    done = lab.run(*run, before=["unshare", "-pf", "--mount-proc", "--kill-child"])
    assert done.returncode == 0, done.stderr


@pytest.fixture
def as_musl(lab):
    """CPython's offsets are the same there, so glibc stands in under musl's name, which turns off what is glibc's."""
    (libc,) = {each.path for each in psutil.Process().memory_maps() if each.path.endswith("/libc.so.6")}
    return ["env", f"LD_PRELOAD={shutil.copy(libc, lab.folder / 'ld-musl-x86_64.so.1')}"]


def test_with_musl_counters_are_read(lab, as_musl):
    verdict = lab.attach(lab.program(SLOW.format(steps=10**9), find_python("3.12"), as_musl), window=2)
    assert verdict["state"] in ("progressing", "slow") and "only glibc's locks" in str(verdict["gaps"]), verdict


@pytest.mark.parametrize(
    ("name", "state", "cause"), [("two_locks", "hung", "lock_cycle"), ("two_process_locks", "hung", "unknown")]
)
def test_with_musl_a_holder_is_inferred_or_left_open(lab, as_musl, name, state, cause):
    verdict = lab.attach(scenarios.start(lab, f"locks.{name}", python=find_python("3.12"), before=as_musl))
    assert (verdict["state"], verdict["cause"], verdict["proven"]) == (state, cause, False), verdict


@needs.root
def test_job_in_other_namespaces(lab):
    (lab.folder / "inside").mkdir()
    enter = f'mount -t tmpfs none inside && cp -p {JOBS}/*.py inside && exec "$0" inside/locks.py "$2"'
    job = scenarios.start(lab, "locks.two_rlocks", before=["unshare", "-pmnf", "--mount-proc", "sh", "-c", enter])
    verdict = lab.attach(job)
    assert (verdict["cause"], verdict["proven"]) == ("lock_cycle", True), verdict
    assert verdict["chain"][0]["source"].startswith("with inner:")


@pytest.mark.parametrize("version", ["3.10", "3.11"])
def test_an_unknown_processor_falls_back_to_the_source_and_says_so(lab, version):
    """Under setarch, uname names a processor that has no tables. Before 3.11 py-spy gives no thread's id either."""
    job = scenarios.start(lab, "locks.two_locks", python=find_python(version))
    verdict = lab.attach(job, before=["setarch", "linux32"])
    assert (verdict["cause"], verdict["proven"]) == ("lock_cycle", False), verdict
    assert "inferred from the source" in str(verdict["gaps"]) and not verdict["chain"][1]["observed"]
