"""Sockets, named pipes, file locks and prompts."""

import fcntl
import os
import socket
import time
import urllib.request
from pathlib import Path

from scenario import main, outside, ready, scenario, store


def locked_by_another(call="flock"):
    pid, _ = outside(
        f"import fcntl, time\nheld = open('cache.lock', 'w')\nfcntl.{call}(held, fcntl.LOCK_EX)\nprint()\n"
        f"time.sleep(1e6)"
    )
    Path("blamed").write_text(str(pid))


@scenario(cause="socket_wait", waits_in="io", says="silent for")
def request_with_no_answer():
    port = store()
    ready()
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/")  # here


@scenario(cause="socket_wait", says="times out in")
def request_with_a_long_timeout():
    with socket.create_connection(("127.0.0.1", store()), timeout=600) as server:
        ready()
        server.recv(1)  # here


@scenario(cause="socket_wait", says="unsent")
def upload_that_nobody_reads():
    with socket.create_connection(("127.0.0.1", store())) as server:
        ready()
        server.sendall(bytes(10**8))  # here


@scenario(cause="socket_wait")
def connects_to_a_full_backlog():
    code = (
        "import socket, time\ns = socket.create_server(('127.0.0.1', 0), backlog=0)\nprint(s.getsockname()[1])\n"
        "time.sleep(1e6)"
    )
    address = "127.0.0.1", int(outside(code)[1])
    first = socket.create_connection(address)
    ready()
    socket.create_connection(address)  # here


@scenario(cause="storage_stall", says="shard")
def named_pipe_with_no_reader():
    os.mkfifo("shard")
    ready()
    open("shard", "w")  # here


@scenario(cause="file_lock", waits_in="io", says="cache.lock", outsider=True, no_line="another run holds the lock")
def posix_lock_of_another_run():
    locked_by_another("lockf")
    ready()
    with open("cache.lock", "w") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)


@scenario(cause="file_lock", outsider=True, no_line="another run holds the lock")
def polls_the_lock_of_another_run():
    locked_by_another()
    ready()
    with open("cache.lock", "w") as file:
        while True:
            try:
                return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.1)


@scenario(cause="file_lock", waits_in="io", outsider=True, no_line="another run holds the lock")
def filelock_of_another_run():
    import filelock

    locked_by_another()
    ready()
    with filelock.FileLock("cache.lock"):
        pass


@scenario(cause="file_lock")
def stale_soft_lock():
    import filelock

    Path("cache.lock").write_text("4242\nanother-node\n")  # filelock 4.1 removes an empty one after 2 s
    ready()
    with filelock.SoftFileLock("cache.lock"):  # here
        pass


@scenario(("progressing", "slow"), flags=["--window", 3])
def takes_turns_at_a_soft_lock():
    """Nearly all its time goes in polling for the lock, and all that it reads is the holder's name."""
    import filelock

    is_other = os.fork() == 0
    while is_other:
        with filelock.SoftFileLock("cache.lock"):
            time.sleep(0.4)
        time.sleep(0.06)
    for shard in range(10**6):
        with filelock.SoftFileLock("cache.lock").acquire(poll_interval=0.02):
            ready()
        time.sleep(0.1)


@scenario(cause="file_lock")
def stale_lock_folder():
    os.mkdir("cache.lock")
    ready()
    while True:
        try:
            return os.mkdir("cache.lock")  # here
        except FileExistsError:
            time.sleep(0.1)  # here


@scenario(cause="file_lock")
def own_file_lock_again():
    with open("cache.lock", "w") as first, open("cache.lock") as second:
        fcntl.flock(first, fcntl.LOCK_EX)
        ready()
        fcntl.flock(second, fcntl.LOCK_EX)  # here


@scenario(cause="prompt", waits_in="io")
def asks():
    ready()
    input("Overwrite? ")  # here


@scenario(cause="prompt")
def left_in_the_debugger():
    ready()
    breakpoint()  # here
    print("after")  # here


if __name__ == "__main__":
    main(globals())
