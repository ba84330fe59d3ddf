"""Processes that have crashed, are gone, or were stopped by their terminal."""

import multiprocessing
import os
import pty
import queue
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from scenario import main, ready, scenario

fork, forkserver = multiprocessing.get_context("fork"), multiprocessing.get_context("forkserver")

LEAVES_AN_ORPHAN = """
import os, signal, time
if os.fork() == 0:
    with open("blamed", "w") as file:
        file.write(str(os.getpid()))
    open("ready.orphan", "w").close()
    {}
"""


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@scenario(outsider=True, says="keeps open", ready=2, shell=True, no_line="the orphan has its own")
def orphan_keeps_the_pipe():
    child = subprocess.Popen([sys.executable, "-c", LEAVES_AN_ORPHAN.format("signal.pause()")], stdout=subprocess.PIPE)
    child.wait()
    ready()
    child.communicate()


@scenario("progressing", ready=2, shell=True)
def orphan_writes_to_the_pipe():
    work = "for part in range(10**9): print(sum(range(10**5)), flush=True)"
    child = subprocess.Popen([sys.executable, "-c", LEAVES_AN_ORPHAN.format(work)], stdout=subprocess.PIPE)
    child.wait()
    ready()
    child.communicate()


@scenario(cause="child_died", waits_in="subprocess", says="no worker process is left")
def pool_closed_before_its_results():
    with fork.Pool(2) as pool:
        results = pool.map_async(time.sleep, [10**6] * 2)
    ready()
    results.get()  # here


@scenario(cause="child_died", waits_in="subprocess")
def joins_a_pool_that_lost_a_task():
    pool = fork.Pool(1)
    pool.apply_async(die)
    pool.apply(ready)
    pool.close()
    pool.join()  # here


def serve(tasks, results):
    for number in iter(tasks.get, None):
        if number == 2:
            ready()
            die()
        results.put(number)


@scenario(cause="child_died", says="SIGKILL")
def survivor_waits_for_work():
    tasks, results = fork.SimpleQueue(), fork.SimpleQueue()
    for _ in range(2):
        fork.Process(target=serve, args=(tasks, results)).start()
    for number in range(4):
        tasks.put(number)
        results.get()  # here


@scenario(cause="child_died", says="a child that is gone")
def child_of_a_fork_server_killed():
    tasks, results = forkserver.SimpleQueue(), forkserver.SimpleQueue()
    forkserver.Process(target=serve, args=(tasks, results)).start()
    tasks.put(2)
    results.get()  # here


@scenario(cause="child_died", says="crashed with RuntimeError at departures.py", no_line="no frame is the job's")
def crashed_with_a_full_queue():
    tasks, worker = fork.Queue(), fork.Process(target=die)
    worker.start()
    tasks.put(bytes(10**6))
    worker.join()
    ready()
    raise RuntimeError("the worker died")


@scenario(cause="queue_starved", says="failed with ZeroDivisionError at departures.py")
def fails_inside_a_with_block():
    def consume():
        ready()
        batches.get()  # here

    batches = queue.Queue()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(consume)
        batches.put(1 / 0)


@scenario(cause="stopped", says="stopped by SIGTTIN", outsider=True)
def child_reads_the_terminal_in_the_background():
    if pty.fork()[0]:
        os.wait()
    if not (job := os.fork()):
        os.setpgid(0, 0)
        os.system("echo $$ > blamed; exec cat")  # here
    os.waitpid(job, os.WUNTRACED)  # as a shell does, after which the kernel forgets that process's signal
    ready()
    os.waitpid(job, 0)


if __name__ == "__main__":
    main(globals())
