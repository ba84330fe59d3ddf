"""The standard library's own pools, with a fault put into a worker on a line that a seed chooses.

No rule was written for the line that blocks, so only general mechanisms can name it. Each round of a program needs all
of its tasks, so any fault stalls it.
"""

import contextlib
import fcntl
import os
import random
import signal
import socket

import psutil
import pytest

from tests.support import needs
from tests.support.harness import ROOT, wait_for

pytestmark = [needs.time, needs.to_read_any_program]

WORK = """
import asyncio, concurrent.futures as futures, difflib, itertools, multiprocessing, time
def work(n):
    time.sleep(0.01)
    return difflib.SequenceMatcher(None, str(3 ** (90 + n)), str(7 ** 50)).ratio()
def rounds():
    for number in itertools.count():
        if number == 1:
            ready()
        yield range(8)
        print("round", number, flush=True)
multiprocessing.set_start_method("fork")
"""
PROGRAMS = {
    "pool": """
with multiprocessing.Pool(2) as pool:
    for items in rounds():
        pool.map(work, items, 1)
""",
    "process executor": """
with futures.ProcessPoolExecutor(2) as pool:
    for items in rounds():
        list(pool.map(work, items))
""",
    "thread executor": """
with futures.ThreadPoolExecutor(2) as pool:
    for items in rounds():
        futures.wait([pool.submit(work, n) for n in items])
""",
    "event loop": """
async def main():
    for items in rounds():
        await asyncio.gather(*(asyncio.to_thread(work, n) for n in items))
asyncio.run(main())
""",
}
CAUSES = {
    "ask_a_server": "socket_wait",
    "lock_a_file": "file_lock",
    "read_a_fifo": "storage_stall",
    "take_an_abandoned_lock": "lock_abandoned",
    "stop": "stopped",
}


@contextlib.contextmanager
def injected(lab, fault, victim, lines):
    """Put the fault in, and lift it afterwards. An abandoned lock cannot be lifted."""
    os.mkfifo(lab.folder / "fifo")
    with open(lab.folder / "index", "w") as index, socket.socket(socket.AF_UNIX) as server:
        fcntl.flock(index, fcntl.LOCK_EX)
        server.bind(str(lab.folder / "server"))
        server.listen()
        (lab.folder / "order").write_text(f"{fault} {lines}")
        os.kill(victim, signal.SIGUSR2)
        wait_for(lambda: lab.text("struck"), "the fault to strike")
        with server.accept()[0] if fault == "ask_a_server" else contextlib.nullcontext() as caller:
            if caller:
                caller.recv(100)
            lab.wait_until_still()
            yield
    os.kill(victim, signal.SIGCONT)
    if fault == "read_a_fifo":
        os.close(os.open(lab.folder / "fifo", os.O_WRONLY))


def start(lab, program):
    hook = {"PYTHONPATH": str(ROOT / "tests/support/injection"), "INJECTION_FOLDER": str(lab.folder)}
    return lab.script(WORK + PROGRAMS[program], still=False, env=hook)


def advances(lab):
    rounds = lab.text().count("round")
    lab.wait_for_text("round", count=rounds + 2)


@pytest.mark.parametrize("fault", CAUSES)
@pytest.mark.parametrize("program", PROGRAMS)
def test_the_fault_is_named_and_the_job_goes_on_once_it_is_lifted(lab, program, fault):
    dice, job = random.Random(f"{program} {fault}"), start(lab, program)
    victim = dice.choice(sorted(child.pid for child in psutil.Process(job.pid).children()) or [job.pid])
    with injected(lab, fault, victim, lines=round(500 ** dice.random())):
        verdict = lab.verdict("attach", job.pid, "--timeout", 1)
    blamed = os.getpid() if fault == "lock_a_file" else victim
    assert (verdict["state"], verdict["cause"], verdict["culprit"]["pid"]) == ("hung", CAUSES[fault], blamed), (
        lab.text("struck"),
        verdict["summary"],
    )
    if fault != "take_an_abandoned_lock":
        advances(lab)


@pytest.mark.parametrize("program", PROGRAMS)
def test_with_no_fault_it_is_healthy(lab, program):
    assert lab.attach(start(lab, program), window=2)["state"] in ("progressing", "slow")
