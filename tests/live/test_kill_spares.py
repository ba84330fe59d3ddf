"""`--kill` ends only what is still hung, and only what has no work going on. Each test has PIDs of its own."""

import json

import pytest

from tests.support import needs
from tests.support.harness import wait_for
from tests.support.watching import boxed, metrics, verdicts

pytestmark = [needs.root, needs.programs("ip", "bash")]

# It waits on a socket until the file `go` is made, and then does what its argument says.
RESUMES = """
import os, socket, subprocess, sys, time
if "dog" in sys.argv:
    import hangdoctor
    hangdoctor.Watchdog(2, kill=True, exec=os.environ["RESUME"]).start()
link = socket.create_connection(("127.0.0.1", 8025))
for beat in range(30):
    open("beat", "w").close()
    time.sleep(0.05)
link.recv(1)
open("resumed", "w").close()
if "steps" in sys.argv:
    for step in range(150):
        time.sleep(0.05)
elif "computes" in sys.argv:
    until = time.monotonic() + 7
    while time.monotonic() < until:
        sum(range(10**6))
print("finished")
"""
PEER = """
import os, socket
link, _ = socket.create_server(("127.0.0.1", 8025)).accept()
open("go").read()
link.send(b"x")
"""
RESUME = "echo > go; until [ -e resumed ]; do sleep .05; done; sleep 1; touch told"
WAYS = {
    "run": 'hangdoctor run --timeout 2 --kill --exec "$RESUME" -- python train.py {then}',
    "watch": 'python train.py {then} & hangdoctor watch $! --timeout 2 --kill --exec "$RESUME"',
    "heartbeat": 'hangdoctor run --timeout 2 --kill --heartbeat beat --exec "$RESUME" -- python train.py {then}',
    "Watchdog": "python train.py {then} dog; until [ -e told ]; do sleep .05; done",
}


@pytest.mark.parametrize(
    ("way", "then"),
    [
        *((way, then) for way in ("run", "watch") for then in ("steps", "finishes")),
        ("heartbeat", "computes"),
        ("Watchdog", "steps"),
    ],
)
def test_a_job_that_resumes_or_finishes_during_exec_is_not_killed(lab, way, then):
    lab.write(RESUMES)
    lab.write(PEER, "peer.py")
    start = f"export RESUME='{RESUME}'; mkfifo go; python peer.py &\nuntil ss -ltn | grep -q 8025; do sleep .05; done"
    assert boxed(lab, f"{start}\n{WAYS[way].format(then=then)}").wait(90) == 0, lab.text()
    assert "HUNG" in lab.text() and "finished" in lab.text() and "SIGTERM" not in lab.text(), lab.text()
    assert (lab.folder / "told").exists()


# Trial 0 deadlocks. The others train until the file `enough` is made.
SWEEP = """
import concurrent.futures, multiprocessing, os, subprocess, sys, threading, time

def trial(number):
    if number == 0:
        lock = threading.Lock()
        with lock, lock: pass
    weights = [1.0] * 1000
    for step in range(10**9):
        weights = [weight * 0.999 + 0.01 for weight in weights]
        if os.path.exists("enough"): break
        time.sleep(float(os.environ["STEP_S"]))
    open(f"trained.{number}", "w").close()

if __name__ == "__main__":
    how = sys.argv[1]
    order = (1, 2, 0) if sys.argv[2:] == ["last"] else (0, 1, 2)
    if how == "trial":
        trial(int(sys.argv[2]))
    elif how == "rank":
        trial(int(os.environ["RANK"]))
    elif how == "Popen":
        for child in [subprocess.Popen([sys.executable, "train.py", "trial", str(n)]) for n in order]: child.wait()
    elif how == "executor":
        list(concurrent.futures.ProcessPoolExecutor(3).map(trial, order))
    else:
        kind = multiprocessing.Process if how == "Process" else threading.Thread
        trials = [kind(target=trial, args=(n,)) for n in order]
        for started in trials: started.start()
        for started in trials: started.join()
"""
SWEEPS = {
    "shell": "bash -c 'for n in 0 1 2; do python train.py trial $n & done; wait'",
    "Popen": "python train.py Popen",
    "Process": "python train.py Process",
    "Process, joined last": "python train.py Process last",
    "executor": "python train.py executor",
    "ranks that never talk": "WORLD_SIZE=3 bash -c 'for n in 0 1 2; do RANK=$n python train.py rank & done; wait'",
    "Thread": "python train.py Thread",
}


@pytest.mark.parametrize(("sweep", "step_s"), [*((sweep, 0.05) for sweep in SWEEPS), ("Process", 4)])
def test_a_deadlocked_trial_is_reported_and_ended_only_once_the_others_have_finished(lab, sweep, step_s):
    lab.write(SWEEP)
    script = f"export STEP_S={step_s}; {SWEEPS[sweep]} & hangdoctor watch $! --timeout 8 --kill --json > verdicts"
    box = boxed(lab, script)
    wait_for(lambda: "left running" in lab.text() or box.poll() is not None, lab.text)
    assert "SIGTERM" not in lab.text(), lab.text()
    assert (verdicts(lab)[0]["cause"], verdicts(lab)[0]["culprit"]["function"]) == ("lock_cycle", "trial")
    (lab.folder / "enough").touch()
    assert box.wait(90) == 124, lab.text()
    assert sorted(path.name for path in lab.folder.glob("trained.*")) == ["trained.1", "trained.2"]


def test_a_program_that_hangs_later_is_reported_although_the_step_of_another_goes_on(lab):
    lab.write(SWEEP)
    lab.write(SWEEP.replace('"enough"): break', '"hang"): threading.Event().wait()'), "b.py")
    sweep = "bash -c 'python train.py trial 1 & python b.py trial 2 & wait'"
    boxed(lab, f"STEP_S=0.05 {sweep} & hangdoctor watch $! --timeout 6 --kill --json --metrics job.prom > verdicts")
    wait_for(lambda: "hangdoctor_step" in {key[0] for key in metrics(lab)}, lab.text)
    (lab.folder / "hang").touch()
    lab.wait_for_text("left running")
    assert verdicts(lab)[0]["culprit"]["file"].endswith("b.py") and "SIGTERM" not in lab.text(), lab.text()


# Its first lines of progress are flushed, and the rest stay in Python's buffer. It hangs once `hang` is made.
BUFFERS = """
import os, threading, time
dog = None
if os.environ.get("BEATS"):
    import hangdoctor
    dog = hangdoctor.Watchdog(2, kill=True)
    dog.start()
with open("train.log", "w") as log:
    for step in range(10**9):
        if step < 60:
            open("beat", "w").close()
            dog and dog.beat()
        print("step", step, file=log, flush=step < 60)
        if os.path.exists("hang"):
            threading.Event().wait()
        time.sleep(0.05)
"""
RUN = "hangdoctor run --timeout 2 --kill {} -- python train.py"
STEP_CHANGES, STEP_STANDS = "while the job's step counter still changes", "and its step counter has stopped too"
NEVER_SEEN, OWN_WAITS = "on a heartbeat that was never seen", "its threads show a hang"


@pytest.mark.parametrize(
    ("line", "spared", "killed"),
    [
        (RUN.format(r"--log train.log --progress 'step (\d+)'"), STEP_CHANGES, STEP_STANDS),
        (RUN.format("--heartbeat beat"), STEP_CHANGES, STEP_STANDS),
        ("BEATS=1 python train.py", STEP_CHANGES, STEP_STANDS),
        (RUN.format("--heartbeat baet"), NEVER_SEEN, OWN_WAITS),
        (RUN.format("--heartbeat train.py"), NEVER_SEEN, OWN_WAITS),
        (RUN.format("--log train.log --progress 'Step [0-9]'"), NEVER_SEEN, OWN_WAITS),
    ],
    ids=["buffered log", "rare heartbeat", "rare beat()", "mistyped path", "stale file", "mistyped pattern"],
)
def test_silence_kills_only_once_the_step_stands_too_and_says_which(lab, line, spared, killed):
    lab.write(BUFFERS)
    box = boxed(lab, line)
    wait_for(lambda: spared in lab.text() or box.poll() is not None, lab.text)
    assert "HUNG" not in lab.text() and "SIGTERM" not in lab.text(), lab.text()
    verdict = lab.verdict("analyze", *lab.bundles())
    assert verdict["state"] == "unknown" and "is still changing" in verdict["summary"], json.dumps(verdict)
    (lab.folder / "hang").touch()
    assert box.wait(60) in (124, 143) and killed in lab.text(), lab.text()


def test_silence_kills_a_job_that_has_no_step_counter_and_says_so(lab):
    """Its only heartbeat comes before the watch begins."""
    lab.write("import threading, time\ntime.sleep(0.2)\nready()\nthreading.Event().wait()")
    watch = "hangdoctor watch $! --timeout 2 --kill --heartbeat ready.0"
    assert boxed(lab, f"python train.py &\nuntil [ -e ready.0 ]; do sleep .05; done; {watch}").wait(60) == 124
    assert "ready.0 was not touched for" in lab.text() and "no step counter was found" in lab.text(), lab.text()
