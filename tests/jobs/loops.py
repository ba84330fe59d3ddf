"""Loops with no step counter, and waits inside libraries and at shutdown."""

import atexit
import itertools
import multiprocessing
import os
import queue
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from pathlib import Path

from scenario import main, outside, ready, scenario, thread


@scenario(["progressing", "unknown"])
def iterates_on_arrays():
    import numpy

    matrix, vectors = numpy.random.rand(2, 500, 500)
    ready()
    while not numpy.allclose(vectors, 0, atol=0):
        vectors = matrix @ vectors
        vectors /= vectors.max()


@scenario(["progressing", "slow"], says="`counts` changed")
def worker_counts_in_a_dict():
    stop, counts = threading.Event(), {"done": 0}

    def work():
        ready()
        while not stop.is_set():
            counts["done"] += 1
            stop.wait(0.1)  # here

    thread(work).join()


@scenario(cause="busy_loop", spins=True)
def reads_a_closed_socket():
    ours, theirs = socket.socketpair()
    theirs.close()
    data = b""
    ready()
    while len(data) < 10:  # here
        data += ours.recv(10)  # here


@scenario(cause="sleeping")
def polls_beside_an_animation():
    def animate():
        for stroke in itertools.cycle("|/-"):
            sys.stderr.write(f"\r{stroke}")
            time.sleep(0.1)

    thread(animate)
    ready()
    while not Path("marker").exists():  # here
        time.sleep(0.5)  # here


@scenario(cause="file_lock", outsider=True, no_line="another run holds the lock")
def database_of_another_run():
    lock = "held = sqlite3.connect('db', isolation_level=None); held.execute('begin exclusive')"
    holder, _ = outside(f"import sqlite3, time; {lock}; print(); time.sleep(1e6)")
    Path("blamed").write_text(str(holder))
    ready()
    sqlite3.connect("db", timeout=1e6).execute("create table runs(id)")


@scenario(cause="pipe_full")
def tool_with_no_line_of_its_own():
    tool = subprocess.Popen(["head", "-c", "1000000", "/dev/zero"], stdout=subprocess.PIPE)
    ready()
    tool.wait()  # here


@scenario(cause="lock_cycle", spins=True)
def callback_waits_for_its_pool():
    pool = multiprocessing.get_context("fork").Pool(1)

    def then(result):
        ready()
        pool.apply(int)  # here

    pool.apply_async(int, callback=then).get()


@scenario(cause="lock_abandoned")
def forked_during_a_buffered_write():
    reading, writing = os.pipe()
    stream = open(writing, "wb")
    thread(stream.write, b"x" * 10**6)
    os.read(reading, 1)
    if not os.fork():
        ready()
        stream.write(b"y")  # here
    thread(open(reading, "rb").read, 10**6 - 1).join()
    os.wait()


@scenario(cause="exit_blocked")
def exit_handler_waits():
    uploads = queue.Queue()
    uploads.put("checkpoint")

    def flush():
        ready()
        uploads.join()  # here

    atexit.register(flush)


if __name__ == "__main__":
    main(globals())
