"""A job's own timeout destroys the evidence. The watchdog comes before it, or keeps what is left."""

import sys

import pytest

import hangdoctor
from tests.support import needs
from tests.support.harness import HANGDOCTOR, wait_for
from tests.support.watching import SKIPS, metrics, once_its_step_is_known, verdicts, watch

RANKS = """
import datetime, os, socket, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
group = dist.new_group(timeout=datetime.timedelta(seconds=40))
near, far = socket.socketpair()
ready()
{loop}:
    if dist.get_rank() and os.path.exists("now"):
        {fault}
    dist.all_reduce(torch.ones(1), group=group)
    time.sleep(0.1 * dist.get_rank())
"""
STEPS, WORKS = "for step in range(10**9)", "for row in range(10**12): time.sleep(0.001)"
GLOO = "RuntimeError: [unbound_buffer.cc:78] Timed out waiting 1500ms for recv operation to complete"
SGLANG = "[2026-01-01 10:00:00 TP0] Watchdog timeout (self.watchdog_timeout=300)"
DIES = """
import os, sys, time
print({earlier!r}, flush=True)
ready()
for step in range(10**9):
    if os.path.exists("now"):
        {end}
    time.sleep(0.1)
"""


@needs.root
@pytest.mark.parametrize(
    ("program", "answer"),
    [
        (RANKS.format(loop=STEPS, fault="near.recv(1)"), ("hung", "socket_wait", 1)),
        *((RANKS.format(loop=loop, fault=WORKS), ("unknown", "unknown", 1)) for loop in (STEPS, "while True")),
        # Whichever rank's step the watchdog reads, in one of these it goes on rising while the other rank waits.
        *((SKIPS.format(rank=rank), ("unknown", "unknown", rank)) for rank in (0, 1)),
    ],
    ids=[
        "a rank stalls",
        "a rank works for too long",
        "and has the only counter",
        "rank 0 steps on",
        "rank 1 steps on",
    ],
)
def test_the_one_bundle_comes_before_a_collectives_timeout(lab, program, answer):
    lab.write(program)
    job = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "train.py"
    run = lab.start(*lab.own_network(), HANGDOCTOR, "run", "--kill", "--metrics", "job.prom", "--", *job)
    once_its_step_is_known(lab)
    assert run.wait(90) == 1 and "Bundle: " in lab.text().partition("Timed out waiting")[0], lab.text()[:3000]
    assert len(lab.bundles()) == 1
    verdict = lab.verdict("analyze", *lab.bundles())
    assert (verdict["state"], verdict["cause"], verdict["culprit"]["rank"]) == answer
    assert verdict["collectives"][0]["timeout_in_s"] > 0


@pytest.mark.parametrize(("line", "says"), [(GLOO, "a gloo collective timed out"), (SGLANG, "SGLang's watchdog")])
@needs.time
def test_run_leaves_a_bundle_of_a_job_that_died_of_a_timeout(lab, line, says):
    job = lab.write(
        DIES.format(
            earlier="started", end=f"print({line!r}, '\\nframe #0: main + 0x2d (0x5581 in python)' * 500); sys.exit(9)"
        )
    )
    run = lab.start(HANGDOCTOR, "run", "--metrics", "job.prom", "--", *job)
    once_its_step_is_known(lab)
    assert run.wait(60) == 9
    (bundle,) = lab.bundles()
    verdict, (snapshot,) = lab.verdict("analyze", bundle), hangdoctor.load(bundle).snapshots
    assert verdict["state"] == "hung" and says in verdict["summary"] and "the job has ended" in str(verdict["evidence"])
    assert "train.py" in lab.run("analyze", bundle, "--all").stdout and snapshot.processes
    assert hangdoctor.load(bundle).history.exit_status == 9


@pytest.mark.parametrize("earlier", ["started", GLOO], ids=["no timeout", "a timeout that it survived"])
def test_a_job_that_fails_for_another_reason_leaves_none(lab, earlier):
    job = lab.script(DIES.format(earlier=earlier, end="1 / 0"), still=False)
    watcher = watch(lab, job.pid, "--metrics", "job.prom")
    once_its_step_is_known(lab)
    assert watcher.wait(60) == 0 and lab.bundles("out") == []
    assert [key[0] for key in metrics(lab)] == ["hangdoctor_last_update_timestamp_seconds"]


def test_watchdog_keeps_the_log_of_an_exception_that_ends_the_job(lab):
    code = f"""import hangdoctor, psutil, time
def names_below():
    family = {{each.pid for each in psutil.Process().children(recursive=True)}}
    return [each.info["name"] for each in psutil.process_iter(["name"]) if each.pid in family]
with hangdoctor.Watchdog(timeout=60) as dog:
    while True:
        dog.beat()
        # That child marks the ends of the logs, once a look has found them.
        if "hangdoctor-step" in names_below():
            time.sleep(3)
            raise RuntimeError({GLOO!r})
        time.sleep(0.05)
"""
    assert lab.start(*lab.write(code)).wait(60) == 1
    wait_for(lambda: not lab.pids(), "the watcher to end")
    assert "a gloo collective timed out" in str(lab.verdict("analyze", *lab.bundles()))


@needs.root
def test_the_dumps_of_a_dead_job_name_the_rank(lab):
    """The ranks dump and die at once, as they do when NCCL's watchdog fires."""
    program = """
import os, pickle, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
ready()
for step in range(10**9):
    told = torch.tensor([float(os.path.exists("now"))])
    dist.all_reduce(told)
    if told:
        break
    time.sleep(0.1)
rank, dump = dist.get_rank(), torch._C._distributed_c10d._dump_fr_trace
# gloo marks a call as finished only after it has returned.
while not pickle.loads(dump())["entries"][-1]["retired"]:
    time.sleep(0.01)
pending = dist.barrier(async_op=True) if rank == 0 else None
with open(f"dump_{rank}", "wb") as file:
    file.write(dump())
open(f"dumped_{rank}", "w").close()
while not os.path.exists(f"dumped_{1 - rank}"):
    time.sleep(0.01)
os._exit(1)
"""
    lab.write(program)
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "train.py"
    job = lab.start(*lab.own_network(), *torchrun, env={"TORCH_FR_DUMP_TEMP_FILE": "dump_"})
    lab.wait_until_ready(still=False)
    watcher = watch(lab, job.pid, "--metrics", "job.prom")
    once_its_step_is_known(lab)
    assert watcher.wait(60) == 0
    (verdict,) = verdicts(lab)
    assert (verdict["culprit"]["rank"], verdict["collectives"][0]["read_from"]) == (1, "dump")
