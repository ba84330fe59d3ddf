"""Healthy jobs in which something is blocked, stopped or killed by design, and their twins that are hung.

The packages' code is in site-packages/timetable.py.
"""

import fcntl
import importlib
import multiprocessing
import os
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scenario import main, outside, ready, scenario, store, thread

fork = multiprocessing.get_context("fork")
STANDBY = "may be a standby"


def timetable():
    sys.path.insert(0, str(Path(__file__).with_name("site-packages")))
    return importlib.import_module("timetable")


def serve():
    socketserver.ThreadingTCPServer(("127.0.0.1", 0), socketserver.StreamRequestHandler).serve_forever()


def become_leader():
    outside("import fcntl, signal; fcntl.flock(f := open('leader', 'w'), 2); print(); signal.pause()")
    with Path("leader").open() as lock:
        ready()
        fcntl.flock(lock, fcntl.LOCK_EX)


def kill_a_slow_tool():
    tool = subprocess.Popen(["sleep", "1000"])
    tool.kill()
    os.waitid(os.P_PID, tool.pid, os.WEXITED | os.WNOWAIT)
    ready()
    return tool


def stop():
    ready()
    os.kill(os.getpid(), signal.SIGSTOP)  # here


@scenario("unknown", says=STANDBY)
def server_beside_a_standby_for_a_lock():
    thread(become_leader)
    serve()


@scenario("unknown", says=STANDBY)
def parked_beside_a_timer_and_a_standby():
    threading.Timer(1800, print).start()
    thread(become_leader)
    threading.Event().wait()


@scenario(cause="file_lock", no_line="the holder is outside the job")
def parked_beside_nothing_but_a_wait_for_a_lock():
    thread(become_leader)
    threading.Event().wait()


@scenario("unknown", says=STANDBY)
def server_whose_executor_watches_for_ever():
    def watch(link):
        ready()
        while True:
            link.sendall(b"any news?")
            link.recv(64)

    ThreadPoolExecutor().submit(watch, socket.create_connection(("127.0.0.1", store())))
    serve()


@scenario(cause="socket_wait", spins=True)
def server_whose_executor_gets_no_reply():
    def fetch(link):
        link.sendall(b"item 7")
        ready()
        link.recv(64)  # here

    ThreadPoolExecutor().submit(fetch, socket.create_connection(("127.0.0.1", store())))
    serve()


def take_turns_to_accept(joined):
    def accept():
        with Path("turn").open("w") as turn:
            ready()
            fcntl.flock(turn, fcntl.LOCK_EX)
            os.write(has_the_turn, b".")
            listener.accept()

    listener, (first_turn, has_the_turn) = socket.create_server(("127.0.0.1", 0)), os.pipe()
    workers = [fork.Process(target=accept) for _ in range(2)]
    workers[0].start()
    os.read(first_turn, 1)
    workers[1].start()
    workers[joined].join()


@scenario("idle", ready=2)
def workers_take_turns_to_accept():
    take_turns_to_accept(joined=0)


@scenario("idle", ready=2)
def the_joined_worker_awaits_its_turn_to_accept():
    take_turns_to_accept(joined=1)


@scenario("idle", ready=2)
def the_joined_thread_awaits_its_turn_to_accept():
    def accept():
        ready()
        with turn:
            has_the_turn.set()
            listener.accept()

    listener, turn, has_the_turn = socket.create_server(("127.0.0.1", 0)), threading.Lock(), threading.Event()
    thread(accept)
    has_the_turn.wait()
    thread(accept).join()


@scenario("unknown")
def scheduler_beside_a_killed_tool():
    library, _tool = timetable(), kill_a_slow_tool()
    library.run_when_due(print)


@scenario("unknown", cause="stopped")
def scheduler_beside_a_stopped_worker():
    library = timetable()
    fork.Process(target=stop).start()
    library.run_when_due(print)


@scenario("unknown", says="is working")
def joins_a_paced_thread_beside_a_killed_tool():
    sender = thread(timetable().Actor().send_until, threading.Event())
    _tool = kill_a_slow_tool()
    sender.join()


@scenario("unknown", says="is working")
def works_between_timeouts_beside_a_standby():
    library = timetable()
    thread(become_leader)
    library.Actor().run()


@scenario("unknown", says="may be working")
def one_trial_is_paused_and_one_keeps_native_state():
    library = timetable()
    trials = [fork.Process(target=library.solve), fork.Process(target=stop)]
    for trial in trials:
        trial.start()
    library.supervise(trials[::-1])


@scenario(["progressing", "slow"])
def another_thread_drains_the_generator_that_has_the_lock():
    def scan(lock):
        with lock:
            yield from range(10**6)

    def drain(rows):
        for _row in rows:
            time.sleep(0.05)

    lock = threading.Lock()
    rows = scan(lock)
    next(rows)
    thread(drain, rows)
    ready()
    with lock:
        pass


if __name__ == "__main__":
    main(globals())
