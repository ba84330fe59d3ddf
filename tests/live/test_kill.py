"""`--kill` ends the job and nothing else, lists what it ends, and `attach` reads the same job.

Each test has its own PIDs and network, so a kill that goes too far stays inside.
"""

import json
import os
import re
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import needs
from tests.support.harness import HANGDOCTOR, Lab, members, wait_for
from tests.support.two_nodes import PROGRAMS, TwoNodes

pytestmark = [needs.root, needs.programs("ip", "nsenter", "bash")]

POD = "export RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500"
WORLD = "export WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500"
KILL = "--timeout 1 --kill --kill-grace 2 --output-dir out"
TORCHRUN = "python -m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port"

# `job.py NAME [HOW...]` goes by NAME and its rank, and hangs.
JOB = """
import ctypes, os, socket, subprocess, sys, threading, time

def announce(name):
    with open(f"{os.getpid()}.tmp", "w") as file:
        file.write(str(os.getpid()))
    os.rename(file.name, f"pid.{name}")

def connect(port):
    while (client := socket.socket()).connect_ex(("127.0.0.1", port)):
        time.sleep(0.05)
    return client

def spawned(index, name):
    announce(f"{name}{index}")
    threading.Event().wait()

if __name__ == "__main__":
    name, *how = sys.argv[1:]
    rank = next((os.environ[each] for each in ("RANK", "PMI_RANK", "SLURM_PROCID") if each in os.environ), "")
    port = int(os.environ.get("MASTER_PORT", 0))
    if "late" in how:
        announce(f"early{rank}")
        while not os.path.exists("go"):
            time.sleep(0.05)
    if "serve" in how:
        server = socket.create_server(("127.0.0.1", port))
        announce(name)
        clients = [server.accept() for _ in range(99)]
    if "join" in how or "pair" in how:
        port += "pair" in how
        link = socket.create_server(("127.0.0.1", port)).accept() if rank == "0" else connect(port)
    if "dial" in how:
        link = connect(port)
    if "spawn" in how:
        import torch.multiprocessing
        torch.multiprocessing.spawn(spawned, (name,), 2)
    if "again" in how and not rank:
        subprocess.Popen([sys.executable, *sys.argv], env=os.environ | {"RANK": "1"})
    if "helper" in how:
        subprocess.Popen([sys.executable, "other.py", f"helper{rank}-"])
    if "fork" in how and not os.fork():
        name = "worker"
    if "orphans" in how:
        for rank in range(2):
            if not os.fork():
                break
        else:
            sys.exit()
        name = os.environ["NAME"]
    if "gpu" in how:
        cuda = ctypes.CDLL("libcuda.so.1")
        with open("devices", "a") as devices:
            print(f"process pid={os.getpid()} gpu=0 used=30000", file=devices)
    announce(f"{name}{rank}")
    if "stubborn" in how:
        import signal
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if "dog" in how:
        import hangdoctor
        while not os.path.exists("go"):
            time.sleep(0.05)
        hangdoctor.Watchdog(1, kill=True, output_dir="out").start()
    threading.Event().wait()
"""
# `start.py COMMAND...` runs each in a shell that replaces itself, and never ends.
STARTER = """
import os, subprocess, sys, threading
open("pid.starter", "w").write(str(os.getpid()))
children = [subprocess.Popen("exec env " + each, shell=True) for each in sys.argv[1:]]
threading.Event().wait()
"""


class Box(Lab):
    """A machine with a user's shell open. PIDs are those inside it."""

    def boot(self):
        self.env["PATH"] = f"{Path(sys.executable).parent}:{self.env['PATH']}:/usr/sbin:/sbin"
        self.env["HISTFILE"] = os.devnull
        for name, text in {"job.py": JOB, "other.py": JOB, "start.py": STARTER}.items():
            (self.folder / name).write_text(text)
        init = "ip link set lo up; touch up; while :; do sleep 1000 & wait; done"
        unshare = self.start("unshare", "-npf", "--mount-proc", "--kill-child", "sh", "-c", init)
        wait_for((self.folder / "up").exists, self.text)
        self.init = psutil.Process(unshare.pid).children()[0].pid
        self.enter = ["nsenter", "-t", self.init, "-n", "-m", "-p", f"--wdns={self.folder}"]
        self.shell = self.start(*self.enter, "bash", "--norc", "-i")

    def type(self, line):
        self.shell.stdin.write(f"{line}\n".encode())
        self.shell.stdin.flush()

    def run_script(self, text):
        (self.folder / "launch.sh").write_text(f"#!/bin/bash\necho $$ > pid.script\n{text}\n")
        (self.folder / "launch.sh").chmod(0o755)
        self.type("./launch.sh &")

    def pid(self, name):
        return int(wait_for(lambda: self.text(f"pid.{name}"), lambda: f"{name}:\n{self.text()[-2000:]}", 180))

    def pids_of(self, names):
        return {self.pid(name) for name in names.split()}

    def parents(self):
        """Of every living process but hangdoctor's own."""
        found = {}
        for entry in filter(str.isdigit, os.listdir(proc := f"/proc/{self.init}/root/proc")):
            try:
                head, _, tail = Path(proc, entry, "stat").read_text().rpartition(")")
            except OSError:
                continue
            if tail.split()[0] not in "ZX" and not re.search(r"\((hangdoctor|py-spy)", head):
                found[int(entry)] = int(tail.split()[1])
        return found

    def family(self, pids):
        parents, found = self.parents(), list(pids)
        for pid in found:
            found += [child for child, parent in parents.items() if parent == pid]
        return set(found)

    def read_by_attach(self, name):
        verdict = self.verdict("attach", self.pid(name), "--window", 0, before=self.enter)
        (snapshot,) = json.loads(members(self.folder / verdict["bundle"])["capture.json"])["snapshots"]
        return {each["pid"] for each in snapshot["processes"] if each.get("in_job", True)}

    def watch(self, *arguments):
        return self.start(*self.enter, HANGDOCTOR, "watch", *arguments, *KILL.split(), log="watch.log")

    def check_kill(self, name, job):
        """Naming one process reads, lists and ends exactly `job`."""
        before = self.parents().keys()
        assert self.read_by_attach(name) == job
        assert self.watch(self.pid(name)).wait(90) == 124, self.text("watch.log")
        assert listed(self.text("watch.log")) == job
        assert before - self.parents().keys() == job

    def close(self):
        if hasattr(self, "init"):
            os.kill(self.init, 9)
        super().close()


def listed(log, signal="SIGTERM"):
    return set(map(int, re.findall(rf"{signal} to pid (\d+)", log)))


@pytest.fixture
def box(tmp_path, standin):
    started = Box(tmp_path)
    try:
        started.use_standin(standin)
        started.boot()
        yield started
    finally:
        started.close()


INHERITED = {
    "a PyTorchJob pod": POD,
    "an MPI rank": "export PMI_RANK=0 OMPI_COMM_WORLD_RANK=0 PMIX_NAMESPACE=a",
    "a Slurm step": "export SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2",
}
TWO_RUNS = {
    "a prompt": "python job.py a & python job.py b &",
    "a prompt in a prompt": "bash --norc -i\npython job.py a & python job.py b &",
    "a script": "sh -c 'python job.py a & python job.py b & wait; sleep 1000' &",
    "a program": "python start.py 'python job.py a' 'python job.py b' &",
}


@pytest.mark.parametrize(
    ("variables", "parent"),
    [*(("a PyTorchJob pod", each) for each in TWO_RUNS), ("an MPI rank", "a script"), ("a Slurm step", "a program")],
)
def test_inherited_variables_show_nothing(box, variables, parent):
    box.type(f"{INHERITED[variables]}\n{TWO_RUNS[parent]}")
    box.pid("b0")
    box.check_kill("a0", box.pids_of("a0"))


NOT_ONE_JOB = {
    "ranks typed at a prompt": (f"{WORLD}; RANK=0 python job.py a & RANK=1 python job.py b &", "b1"),
    "ranks piped to a shell": (
        f"{WORLD}; echo 'RANK=0 python job.py a & RANK=1 python job.py b &' | cat - <(sleep 1000) | bash &",
        "b1",
    ),
    "two programs": (f"{WORLD}; python start.py 'RANK=0 python job.py a' 'RANK=1 python other.py b' &", "b1"),
    "two ports": (f"{WORLD}; python start.py 'RANK=0 python job.py a' 'RANK=1 MASTER_PORT=1 python job.py b' &", "b1"),
    "worlds of one": ("WORLD_SIZE=1 python start.py 'RANK=0 python job.py a' 'RANK=1 python job.py b' &", "b1"),
    "a client and its server": (f"{POD}; python job.py b serve & python job.py a dial &", "b"),
    "an only child": (f"{POD}; bash --norc -i\necho $$ > pid.b; python job.py a &", "b"),
}


@pytest.mark.parametrize("case", NOT_ONE_JOB)
def test_a_neighbour_is_spared(box, case):
    line, neighbour = NOT_ONE_JOB[case]
    box.type(line)
    box.pid(neighbour)
    box.check_kill("a0", box.pids_of("a0"))


LOOPS = {
    "plain": "for i in 0 1; do RANK=$i python job.py a & done; wait; touch went-on",
    "in a pod": f"{POD}; for i in 0 1; do RANK=$i python job.py a & done; wait; touch went-on",
    "piped": "for i in 0 1; do RANK=$i python job.py a | tee log$i & done; wait; touch went-on",
    "wrapped": "for i in 0 1; do (PMI_RANK=$i timeout 1h python job.py a; :) & done; wait; touch went-on",
    "two programs, connected": f"{WORLD}; RANK=0 python job.py a join & RANK=1 python other.py a join; touch went-on",
}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_script_that_starts_ranks_is_ended_with_them(box, loop):
    box.type("python job.py bystander &")
    box.run_script(LOOPS[loop])
    box.pids_of("a0 a1 bystander")
    box.check_kill("a1", box.family(box.pids_of("script")))
    assert not (box.folder / "went-on").exists()


LAUNCHERS = {
    "torchrun": (f"{TORCHRUN} 29500 job.py a", "a0 a1"),
    "torchrun, by a worker": (f"{TORCHRUN} 29500 job.py a fork", "a0 a1 worker0 worker1"),
    "mp.spawn": ("python job.py a spawn", "a0 a1"),
    "a program": ("python start.py 'RANK=0 python job.py a' 'RANK=1 python job.py a'", "a0 a1"),
    "rank 0 itself": ("env -u RANK python job.py a again", "a a1"),
    "mpirun": ("env -u RANK ./mpirun 'PMI_RANK=0 python job.py a' 'PMI_RANK=1 python other.py a'", "a0 a1"),
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_launcher_is_ended_and_the_pod_is_not(box, launcher):
    command, names = LAUNCHERS[launcher]
    # A stand-in that is known by its name.
    (box.folder / "mpirun").write_text(f"#!{sys.executable}\n{STARTER}")
    (box.folder / "mpirun").chmod(0o755)
    box.type(f"{POD}; python job.py bystander & {command} & echo $! > pid.launcher")
    box.pids_of(f"{names} bystander0")
    box.check_kill(names.split()[-1], box.family(box.pids_of("launcher")))


@pytest.mark.parametrize(
    ("line", "job", "others"),
    [
        pytest.param("RANK=0 python job.py a join & RANK=1 python job.py a join &", "a0 a1", "", id="at the store"),
        pytest.param("RANK=0 python job.py a pair & RANK=1 python job.py a pair &", "a0 a1", "", id="to each other"),
        pytest.param(
            "python other.py store serve & RANK=2 python job.py a dial & RANK=1 python job.py a dial &",
            "a2 a1",
            "store",
            id="to a store that is not the job's",
        ),
        pytest.param(
            "RANK=0 python job.py a join helper & RANK=1 python job.py a join helper &",
            "a0 a1 helper0-0 helper1-1",
            "",
            id="by a rank's subprocess",
        ),
    ],
)
def test_connected_ranks_are_one_job_without_their_shell(box, line, job, others):
    box.type(f"{WORLD}; RANK=3 python job.py bystander & {line}")
    box.pids_of(f"bystander3 {others}")
    box.check_kill(job.split()[-1], box.pids_of(job))


@pytest.mark.parametrize(
    ("more", "others"),
    [
        ("python other.py b &", "b"),
        ("for i in 0 1; do MASTER_PORT=1 RANK=$i python job.py b & done", "b0 b1"),
    ],
    ids=["another run", "another job's ranks"],
)
def test_a_script_that_also_runs_something_else_is_spared(box, more, others):
    box.run_script(f"{WORLD}; for i in 0 1; do RANK=$i python job.py a & done\n{more}\nwait")
    box.pids_of(others)
    box.check_kill("a1", box.pids_of("a0 a1"))


def test_orphans_of_one_run_are_told_from_those_of_another(box):
    box.type("NAME=a python job.py x orphans; NAME=b python job.py x orphans; echo $$ > pid.done")
    box.pids_of("b0 b1 done")
    box.check_kill("a0", box.pids_of("a0 a1"))


def test_a_subshell_has_no_twins(box):
    box.type("(python job.py a; :) & echo $! > pid.subshell; (python job.py b; :) &")
    box.pid("b")
    box.check_kill("subshell", box.pids_of("subshell a"))


def held_back(box, name):
    """A watchdog that fires once the returned function is called."""
    box.type('python -c \'import os, time\nwhile not os.path.exists("stop"): open("beat", "w"); time.sleep(.05)\' &')
    wait_for((box.folder / "beat").exists, box.text)
    watcher = box.watch(box.pid(name), "--heartbeat", "beat")
    box.wait_for_text("watching", "watch.log")

    def fire():
        (box.folder / "stop").touch()
        assert watcher.wait(90) == 124, box.text("watch.log")
        return listed(box.text("watch.log"))

    return fire


def test_a_run_that_the_launcher_starts_later_is_spared(box):
    os.mkfifo(box.folder / "later")
    box.run_script("for i in 0 1; do RANK=$i python job.py a & done; read < later; python other.py b")
    job = box.pids_of("a0 a1")
    fire = held_back(box, "a1")
    (box.folder / "later").write_text("\n")
    spared = box.pids_of("script b")
    assert fire() == job and spared <= box.parents().keys()


def test_ranks_that_connect_later_are_ended(box):
    box.type(f"{WORLD}; RANK=0 python job.py a late join & RANK=1 python job.py a late join &")
    fire = held_back(box, "early1")
    (box.folder / "go").touch()
    job = box.pids_of("a0 a1")
    assert fire() == job


def test_a_launcher_stays_one_when_a_rank_dies(box):
    box.run_script("for i in 0 1; do RANK=$i python job.py a & done; wait")
    job = box.pids_of("script a0")
    fire = held_back(box, "a1")
    box.type(f"kill {box.pid('a1')}")
    wait_for(lambda: box.pid("a1") not in box.parents(), "the rank's end")
    assert fire() == job


def test_attach_finds_the_launcher_of_the_last_rank(box):
    box.type(f"{WORLD}; python start.py 'RANK=0 python job.py a' 'RANK=1 true' &")
    assert box.pids_of("starter a0") <= box.read_by_attach("a0")


def test_a_script_that_starts_the_watchdog_gets_its_status(box):
    box.run_script(
        "for i in 0 1; do RANK=$i python job.py a & done; until [ -e pid.a0 -a -e pid.a1 ]; do sleep .05; done\n"
        f"hangdoctor watch $! {KILL}; echo status $?"
    )
    box.wait_for_text("status 124")
    assert listed(box.text()) == box.pids_of("a0 a1")


@pytest.mark.parametrize("how", ["run", "Watchdog", "--gpus"])
def test_every_way_of_watching_spares_the_pod(box, how):
    (box.folder / "devices").write_text("driver version=570.86.15\ngpu util=0 memutil=0 watts=60 limit=400\n")
    job = {
        "run": f"until [ -e go ]; do sleep .05; done; hangdoctor run {KILL} -- python job.py a fork",
        "Watchdog": "python job.py a helper dog",
        "--gpus": "python job.py a helper gpu",
    }[how]
    (box.folder / "job.sh").write_text(f"echo $$ > pid.script; {job}; echo status $?; sleep 1000")
    box.type(f"{POD}; python start.py 'python job.py b' 'bash job.sh' &")
    spared = box.pids_of("starter script b0")
    (box.folder / "go").touch()
    ended = box.pids_of("a0 worker0" if how == "run" else "a0 helper0-0")
    if how == "--gpus":
        assert box.watch("--gpus", "--once").wait(90) == 124
    box.wait_for_text("status 124" if how == "run" else "status 143")
    wait_for(lambda: not ended & box.parents().keys(), "the job's end")
    assert listed(box.text() + box.text("watch.log")) == ended and spared <= box.parents().keys()


def test_a_watchdog_in_one_rank_ends_the_job(box):
    box.run_script("RANK=0 python job.py a dog & RANK=1 python job.py a & wait")
    job = box.pids_of("script a0 a1")
    (box.folder / "go").touch()
    wait_for(lambda: not job & box.parents().keys(), box.text)
    assert listed(box.text()) == job


def test_sigkill_is_listed_too(box):
    box.type("python job.py a helper stubborn &")
    box.check_kill("a", box.pids_of("a helper-"))
    assert listed(box.text("watch.log"), "SIGKILL") == box.pids_of("a")


@needs.programs(*PROGRAMS)
def test_the_tasks_of_one_slurm_step_are_ended_and_its_neighbour_is_not(tmp_path_factory):
    nodes = TwoNodes(tmp_path_factory.mktemp("n"))
    try:
        nodes.boot()
        (nodes.folder / "job.py").write_text(JOB)
        srun = f"srun --overlap --overcommit -N1 -n2 -w n1 {sys.executable} job.py"
        nodes.submit(f"{srun} b & {srun} a; echo srun ended; wait")
        pids = {
            name: int(wait_for(lambda name=name: nodes.text(f"pid.{name}"), nodes.text))
            for name in ("a0", "a1", "b0", "b1")
        }
        done = nodes.run("watch", pids["a1"], *KILL.split(), before=nodes.enter("n1"))
        assert done.returncode == 124 and listed(done.stderr) == {pids["a0"], pids["a1"]}
        nodes.wait_for_text("srun ended")
        nodes.on("n1", "sh", "-c", f"kill -0 {pids['b0']} {pids['b1']}")
    finally:
        nodes.close()


# The main thread is in a real deadlock, and another declares progress until it is told to stop.
DECLARES = """
import os, sys, threading, time, hangdoctor
def declare():
    for step in range(10**9):
        if os.path.exists("stop"):
            return
        dog.beat()
        print("step", step, flush=True)
        open("beat", "w").close()
        time.sleep(0.05)
dog = hangdoctor.Watchdog(timeout=5, kill=True, output_dir="out")
if sys.argv[1:]:
    dog.start()
threading.Thread(target=declare).start()
open("pid.a", "w").write(str(os.getpid()))
lock = threading.Lock()
with lock, lock: pass
"""


@pytest.mark.parametrize(
    "line",
    [
        "python declares.py & hangdoctor watch $! {options} --heartbeat beat",
        "python declares.py & hangdoctor watch $! {options} --log job.log --progress 'step (\\d+)'",
        "hangdoctor run {options} --heartbeat beat -- python declares.py",
        "python declares.py dog",
    ],
    ids=["heartbeat", "log", "run", "beat"],
)
def test_not_even_a_proof_fires_while_declared_progress_flows(box, line):
    (box.folder / "declares.py").write_text(DECLARES)
    box.type(line.format(options="--timeout 5 --kill --output-dir out"))
    # A proof would have fired within 10 s.
    wait_for(lambda: "step 200\n" in box.text() or box.bundles("out"), box.text)
    assert box.bundles("out") == []
    (box.folder / "stop").touch()
    box.wait_for_text(f"SIGTERM to pid {box.pid('a')} ")
