"""Locks, the GIL and what fork does to them."""

import ctypes
import logging
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from scenario import compute, main, ready, scenario, store, thread

fork = multiprocessing.get_context("fork")


def cross(first, second):
    both = threading.Barrier(2)

    def take(outer, inner):
        with outer:
            both.wait()
            ready()
            with inner:  # here
                pass

    thread(take, second, first)
    take(first, second)


@scenario(cause="lock_cycle", waits_in="threading", proven=True, confidence="high", ready=2)
def two_locks():
    cross(threading.Lock(), threading.Lock())


@scenario(cause="lock_cycle", proven=True, ready=2)
def two_rlocks():
    cross(threading.RLock(), threading.RLock())


@scenario(cause="lock_cycle", ready=2)
def two_conditions():
    cross(threading.Condition(), threading.Condition(threading.Lock()))


@scenario(cause="lock_cycle", ready=2)
def two_process_locks():
    first, second, both = fork.Lock(), fork.Lock(), fork.Barrier(2)

    def take(outer, inner):
        with outer:
            both.wait()
            ready()
            with inner:  # here
                pass

    fork.Process(target=take, args=(second, first)).start()
    take(first, second)


class Account:
    def __init__(self):
        self.lock = threading.Lock()

    def transfer(self, other, both):
        self.lock.acquire()
        both.wait()
        ready()
        other.lock.acquire()  # here


@scenario(cause="lock_cycle", proven=False, ready=2, says="inferred")
def bare_acquires():
    one, two, both = Account(), Account(), threading.Barrier(2)
    for each in [thread(one.transfer, two, both), thread(two.transfer, one, both)]:
        each.join()


@scenario(cause="lock_cycle", proven=True)
def own_lock_again():
    lock = threading.Lock()

    def size():
        with lock:  # here
            return 0

    with lock:
        ready()
        size()


@scenario(cause="lock_cycle", proven=True, ready=2)
def joins_while_holding():
    lock = threading.Lock()

    def flush():
        ready()
        with lock:  # here
            pass

    with lock:
        ready()
        thread(flush).join()


@scenario(cause="lock_cycle", ready=2)
def logs_while_holding():
    lock, both = threading.Lock(), threading.Barrier(2)

    class State:
        def __str__(self):
            both.wait()
            ready()
            with lock:  # here
                return "state"

    logging.basicConfig()
    thread(logging.warning, "%s", State())
    with lock:
        both.wait()
        ready()
        logging.warning("updated")  # here


@scenario(cause="lock_cycle", ready=2)
def polls_deadlocked_threads():
    worker = thread(cross, threading.Lock(), threading.Lock())
    while worker.is_alive():
        print("still waiting", flush=True)
        time.sleep(0.1)


@scenario(cause="lock_cycle", ready=2)
def timed_join_of_deadlock():
    worker = thread(cross, threading.Lock(), threading.Lock())
    while worker.is_alive():
        worker.join(0.1)


@scenario(cause="socket_wait", waits_in="threading")
def holder_waits_on_a_socket():
    import socket

    lock, taken, port = threading.Lock(), threading.Event(), store()

    def refresh():
        with lock, socket.create_connection(("127.0.0.1", port)) as server:
            taken.set()
            server.recv(1)  # here

    thread(refresh)
    taken.wait()
    ready()
    with lock:
        pass


@scenario(cause="lock_abandoned", proven=True)
def rlock_of_an_ended_thread():
    lock = threading.RLock()
    thread(lock.acquire).join()
    ready()
    with lock:  # here
        pass


@scenario(cause="lock_abandoned")
def lock_of_an_ended_thread_beside_a_heartbeat():
    lock = threading.Lock()

    def tell():
        count = 0
        while True:
            count += 1
            print("up for", count, flush=True)
            time.sleep(0.2)

    thread(tell)
    thread(lock.acquire).join()
    ready()
    with lock:  # here
        pass


@scenario(cause="lock_abandoned", waits_in="subprocess")
def forked_inside_with():
    lock = threading.Lock()

    def child():
        ready()
        with lock:  # here
            pass

    with lock:
        worker = fork.Process(target=child)
        worker.start()
    worker.join()


@scenario(cause="lock_abandoned", waits_in="subprocess")
def thread_pool_after_fork():
    pool = ThreadPoolExecutor(1)
    pool.submit(int).result()

    def child():
        ready()
        pool.submit(int).result()  # here

    worker = fork.Process(target=child)
    worker.start()
    worker.join()


@scenario(cause="lock_abandoned", says="SIGKILL")
def process_lock_of_a_killed_child():
    lock = fork.Lock()

    def child():
        with lock:
            os.kill(os.getpid(), signal.SIGKILL)

    worker = fork.Process(target=child)
    worker.start()
    worker.join()
    ready()
    with lock:  # here
        pass


@scenario(cause="gil_held")
def native_wait_keeps_the_gil():
    def report():
        while True:
            time.sleep(0.01)

    thread(report)
    ready()
    ctypes.PyDLL(None).pause()  # here


@scenario(cause="gil_held", spins=True)
def regex_keeps_the_gil():
    import re

    def clean():
        ready()
        re.match(r"(a+)+$", "a" * 64 + "!")  # here

    worker = thread(clean)
    while worker.is_alive():
        worker.join(0.05)


@scenario("progressing")
def moving_contention():
    lock = threading.Lock()

    def work():
        for item in range(10**9):
            with lock:
                compute(0.05)

    workers = [thread(work) for _ in range(3)]
    ready()
    for each in workers:
        each.join()


@scenario("progressing")
def holder_computes():
    lock, taken = threading.Lock(), threading.Event()

    def build():
        with lock:
            taken.set()
            compute(1e6)

    thread(build)
    taken.wait()
    ready()
    with lock:
        pass


if __name__ == "__main__":
    main(globals())
