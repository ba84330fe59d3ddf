"""Who is waited for and who only stands by: polls for other parties, locks handed over, helpers and subgroups."""

import itertools
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
import time
import timeit
from concurrent.futures import ThreadPoolExecutor

from scenario import launch, main, ready, scenario, thread

fork = multiprocessing.get_context("fork")
HEALTHY = ["progressing", "slow"]


def stall():
    ours, _theirs = socket.socketpair()
    ready()
    ours.recv(1)  # here


def work():
    ready()
    for _part in range(10**6):
        time.sleep(0.05)


def count_until(finished):
    rounds = 0
    while not finished.done():
        rounds += 1
        print("round", rounds, flush=True)
        time.sleep(0.1)


def count_while_alive(party):
    for rounds in itertools.count():
        if not party.is_alive():
            break
        print("round", rounds, flush=True)
        time.sleep(0.1)


def started(target):
    process = fork.Process(target=target)
    process.start()
    return process


@scenario(cause="socket_wait")
def counts_for_a_stalled_thread():
    count_while_alive(thread(stall))


@scenario(cause="socket_wait")
def counts_for_a_stalled_process():
    count_while_alive(started(stall))


@scenario(cause="socket_wait")
def counts_for_a_stalled_future():
    count_until(ThreadPoolExecutor().submit(stall))


@scenario(cause="socket_wait")
def redraws_a_bar_for_a_stalled_pool():
    from tqdm import tqdm

    result, bar = fork.Pool(1).apply_async(stall), tqdm(total=1)
    while not result.ready():
        result.wait(0.1)
        bar.refresh()


@scenario(cause="socket_wait", spins=True)
def spins_for_a_stalled_thread():
    party = thread(stall)
    while party.is_alive():
        pass


@scenario(HEALTHY)
def counts_for_a_working_thread():
    count_while_alive(thread(work))


@scenario(HEALTHY)
def counts_for_a_working_process():
    count_while_alive(started(work))


@scenario(HEALTHY)
def counts_for_a_working_future():
    count_until(ThreadPoolExecutor().submit(work))


@scenario("unknown")
def works_while_a_quiet_helper_lives():
    helper, results = thread(stall), []
    while helper.is_alive():
        results.append(len(results))
        time.sleep(0.1)


@scenario(cause="socket_wait", says="thread spinner showed activity")
def stalls_beside_a_spinner():
    def spin():
        while True:
            for stroke in "|/-":
                sys.stderr.write(f"\r{stroke}")
                time.sleep(0.1)

    thread(spin, name="spinner")
    stall()


@scenario("unknown", cause="socket_wait")
def stalls_beside_a_thread_that_writes_a_file():
    def record():
        with open("usage.csv", "w", buffering=1) as out:
            for step in itertools.count():
                out.write(f"{step}\n")
                time.sleep(0.1)

    thread(record)
    stall()


@scenario(cause="socket_wait", spins=True, shell=True)
def stalls_beside_a_shell_sidecar():
    if not os.environ.get("BESIDE"):
        script = 'while true; do date >> gpu.log; sleep 0.2; done & BESIDE=1 "$@"'
        os.execvp("bash", ["bash", "-c", script + "; true", "bash", sys.executable, *sys.argv])
    stall()


@scenario(cause="socket_wait", shell=True)
def stalls_in_a_pipeline():
    if not os.environ.get("BESIDE"):
        os.execvp("bash", ["bash", "-c", 'BESIDE=1 timeout 1h "$@" | tee log', "bash", sys.executable, *sys.argv])
    stall()


@scenario(HEALTHY, shell=True)
def shell_runs_one_step_after_another():
    ready()
    step = "import socket; a, b = socket.socketpair(); a.settimeout(0.6); a.recv(1)"
    os.execvp("bash", ["bash", "-c", 'while true; do "$@" 2>/dev/null; done', "bash", sys.executable, "-c", step])


@scenario("unknown")
def each_timer_starts_the_next():
    def tick():
        threading.Timer(0.2, tick).start()

    tick()
    ready()
    threading.Event().wait()


def hand_over(lock, start):
    def upload():
        work()
        lock.release()

    lock.acquire()
    start(upload)
    lock.acquire()


@scenario(HEALTHY)
def lock_is_handed_to_a_thread():
    hand_over(threading.Lock(), thread)


@scenario(HEALTHY)
def lock_is_handed_to_a_process():
    hand_over(fork.Lock(), started)


@scenario(proven=False)  # nothing shows that the child is meant to release it, so the waiter is blamed
def lock_is_handed_to_a_stalled_process():
    lock = fork.Lock()
    lock.acquire()
    started(lambda: (stall(), lock.release()))
    lock.acquire()  # here


@scenario(cause="lock_cycle", proven=True)
def process_lock_in_a_with_beside_work():
    lock = fork.Lock()
    started(work)
    with lock:
        with lock:  # here
            pass


@scenario(["progressing", "unknown"], torch=True)
def waits_for_the_compile_pool():
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=os.path.abspath("inductor"), TORCHINDUCTOR_COMPILE_THREADS="2")
    from torch._inductor.async_compile import AsyncCompile

    pool = AsyncCompile.process_pool()
    pool.submit(os.getpid).result()
    kernel = pool.submit(timeit.timeit, "sorted(range(99))", number=10**10)
    ready()
    kernel.result()


def outlive_rank_2(status, then):
    rank = launch(3)
    import torch.distributed as dist

    dist.init_process_group("gloo")
    pair = dist.new_group([0, 1])
    dist.barrier()
    if rank == 2:
        os._exit(status)
    while sum("Z" in state for state in siblings()) < 1:
        time.sleep(0.02)
    then() if rank else ready()
    dist.barrier(pair)


def siblings():
    return subprocess.check_output(["ps", "-o", "stat=", "--ppid", str(os.getppid())], text=True).split()


@scenario(HEALTHY, ready=2, torch=True)
def subgroup_works_after_a_rank_has_finished():
    outlive_rank_2(0, work)


@scenario(cause="socket_wait", rank=1, ready=2, torch=True)
def subgroup_stalls_after_a_rank_has_finished():
    outlive_rank_2(0, stall)


@scenario(cause="socket_wait", rank=1, proven=False, ready=2, torch=True)
def subgroup_stalls_after_a_rank_has_failed():
    """The records show that the pair does not need the rank that has failed."""
    outlive_rank_2(1, stall)


if __name__ == "__main__":
    main(globals())
