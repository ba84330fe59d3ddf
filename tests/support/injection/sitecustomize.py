"""Blocks a program that knows nothing of it, on whichever line it has reached.

On SIGUSR2 it reads the file `order`: a fault, and a count of lines. The thread that runs the last one blocks.
Only lines below a function called `work` count, since a pool goes on without a worker that is between two tasks.
"""

import fcntl
import os
import signal
import socket
import sys
import threading
import traceback

FOLDER = os.environ["INJECTION_FOLDER"]
order = {}


def ask_a_server():
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(f"{FOLDER}/server")
        server.sendall(b"item 7")
        server.recv(100)


def lock_a_file():
    with open(f"{FOLDER}/index") as index:
        fcntl.flock(index, fcntl.LOCK_EX)


def read_a_fifo():
    with open(f"{FOLDER}/fifo", "rb") as fifo:
        fifo.read()


def take_an_abandoned_lock():
    lock = threading.Lock()
    holder = threading.Thread(target=lock.acquire)
    holder.start()
    holder.join()
    lock.acquire()


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


def _is_in_a_task(frame):
    return any(caller.f_code.co_name == "work" for caller, _ in traceback.walk_stack(frame))


def _arm(*_):
    with open(f"{FOLDER}/order") as file:
        fault, lines = file.read().split()
    order.update(pid=os.getpid(), fault=globals()[fault], lines=iter(range(int(lines), -1, -1)))


def _trace(frame, event, _):
    is_armed = order.get("pid") == os.getpid() and event == "line"
    if is_armed and _is_in_a_task(frame) and next(order["lines"], None) == 0:
        with open(f"{FOLDER}/struck", "w") as note:
            note.write(f"{frame.f_code.co_filename}:{frame.f_lineno}")
        order["fault"]()
    return _trace


signal.signal(signal.SIGUSR2, _arm)
threading.settrace(_trace)
sys.settrace(_trace)
