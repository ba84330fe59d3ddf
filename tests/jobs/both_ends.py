"""Waits that name nobody, beside a member that is stopped or blocked; and threads that only look busy.

The code that waits is in site-packages/foreman.py.
"""

import fcntl
import importlib
import multiprocessing
import os
import random
import signal
import socket
import sys
import threading
import time
from pathlib import Path

from scenario import main, outside, ready, scenario, store, thread

fork = multiprocessing.get_context("fork")
HEALTHY = ["progressing", "slow"]


def foreman():
    sys.path.insert(0, str(Path(__file__).with_name("site-packages")))
    return importlib.import_module("foreman")


def collect_from(*workers):
    library = foreman()
    for worker in workers:
        fork.Process(target=worker).start()
    library.Foreman().collect()


def idle():
    fork.SimpleQueue().get()


def stop():
    ready()
    os.kill(os.getpid(), signal.SIGSTOP)  # here


def work():
    ready()
    for _part in range(10**6):
        time.sleep(0.05)


def ask():
    link = socket.create_connection(("127.0.0.1", store()))
    link.sendall(b"item 7")
    ready()
    link.recv(64)  # here


def open_a_fifo():
    os.mkfifo("part")
    ready()
    Path("part").read_bytes()  # here


def take_an_abandoned_lock():
    lock = threading.Lock()
    thread(lock.acquire).join()
    ready()
    lock.acquire()  # here


def in_a_thread(function):
    def worker():
        thread(function)
        idle()

    return worker


@scenario(cause="stopped", spins=True)
def polls_beside_a_stopped_worker():
    collect_from(idle, stop)


@scenario(cause="socket_wait", spins=True)
def polls_beside_a_thread_on_a_socket():
    collect_from(idle, in_a_thread(ask))


@scenario(cause="storage_stall", spins=True, says="a named pipe")
def polls_beside_a_thread_on_a_fifo():
    collect_from(idle, in_a_thread(open_a_fifo))


@scenario(cause="lock_abandoned", spins=True)
def polls_beside_a_thread_on_an_abandoned_lock():
    collect_from(idle, in_a_thread(take_an_abandoned_lock))


@scenario(cause="file_lock", spins=True, outsider=True, no_line="the holder is outside the job")
def polls_beside_a_thread_on_a_file_lock():
    holder, _ = outside("import fcntl, signal; fcntl.flock(f := open('index', 'w'), 2); print(); signal.pause()")
    Path("blamed").write_text(str(holder))

    def lock():
        with Path("index").open() as index:
            ready()
            fcntl.flock(index, fcntl.LOCK_EX)

    collect_from(idle, in_a_thread(lock))


@scenario(HEALTHY, ready=2)
def polls_beside_a_stopped_worker_and_one_that_works():
    collect_from(work, stop)


@scenario(HEALTHY)
def polls_beside_a_long_poll():
    library = foreman()
    thread(library.watch, store())
    ready()
    library.Foreman().collect()


@scenario(HEALTHY)
def library_crawls_beside_a_stopped_helper():
    fork.Process(target=stop).start()
    foreman().crawl(range(10**6))


@scenario(HEALTHY)
def library_crawls_beside_a_thread_on_a_socket():
    thread(ask)
    foreman().crawl(range(10**6))


@scenario("unknown", cause="stopped", says="may be working")
def library_may_crawl_or_poll_beside_a_stopped_helper():
    fork.Process(target=stop).start()
    foreman().crawl_all_links()


@scenario(HEALTHY)
def works_beside_a_thread_on_a_socket():
    thread(ask)
    done = 0
    while done < 10**6:
        done += 1
        time.sleep(0.05)


@scenario(cause="socket_wait", spins=True)
def library_retries_a_silent_server():
    never_accepts = "import signal, socket; s = socket.create_server(('127.0.0.1', 0)); print(s.getsockname()[1])"
    library, (_, port) = foreman(), outside(f"{never_accepts}; signal.pause()")
    ready()
    library.fetch(int(port))  # here


def free_cell(is_blocked):
    while is_blocked[random.randrange(16)]: pass  # noqa: E701  # fmt: skip  # here


@scenario("unknown", cause="busy_loop", says="keeps drawing random values")
def draws_cells_of_a_full_grid():
    ready()
    free_cell([True] * 16)


@scenario("progressing")
def draws_cells_of_a_grid_with_one_free():
    ready()
    for _episode in range(10**9):
        free_cell([False] + [True] * 15)


if __name__ == "__main__":
    main(globals())
