"""What the sample jobs share. `python locks.py NAME` runs one; a line that ends in `# here` is the one to blame."""

import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path


def scenario(state="hung", **expected):
    """`state` is one or several. `expected` has `cause`, `waits_in`, `proven` and `confidence`, as in the verdict, and:

    rank      the culprit's
    says      text in the report
    no_line   why no line of the job is to blame, although it is hung or has a cause
    outsider  the culprit is the process whose PID the job writes to the file `blamed`
    ready     how many times it calls ready()
    spins     it never stops running, although it is hung
    flags     for `hangdoctor attach`
    target    the PID to attach to is the one that the job writes to the file `target`
    live      of a job in an on_*.py file: the `frameworks` extra has its library, so it is run, and not only replayed
    torch     it imports torch, in a file whose other jobs do not
    shell     a shell starts some of its programs, which cannot then consent to be read under Yama
    """

    def mark(function):
        function.expected = dict(expected, state=state)
        return function

    return mark


def ready():
    Path(f"ready.{os.urandom(8).hex()}").touch()


def thread(target, *arguments, daemon=True, name=None):
    started = threading.Thread(target=target, args=arguments, daemon=daemon, name=name)
    started.start()
    return started


def outside(code):
    """Runs code in a process that is no part of the job, and returns its PID and the first line that it prints."""
    detach = "import os\nif os.fork(): os._exit(0)\nprint(os.getpid(), flush=True)\n"
    unranked = {name: value for name, value in os.environ.items() if "RANK" not in name}
    with subprocess.Popen([sys.executable, "-u", "-c", detach + code], stdout=subprocess.PIPE, env=unranked) as child:
        return int(child.stdout.readline()), child.stdout.readline().decode().strip()


def store(answers=0, delay_s=0.0):
    """The port of a server that answers each client so many times, and then no more."""
    code = f"""
import socket, threading, time
def serve(client):
    for _ in range({answers}):
        client.recv(64); time.sleep({delay_s}); client.sendall(b"x" * 64)
    time.sleep(1e6)
server = socket.create_server(("127.0.0.1", 0))
print(server.getsockname()[1])
while True: threading.Thread(target=serve, args=server.accept()[:1]).start()
"""
    return int(outside(code)[1])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def compute(seconds):
    end, total = time.process_time() + seconds, 0
    while time.process_time() < end:
        total += sum(range(1000))
    return total


def launch(size, **variables):
    """Returns the rank in each rank. The launcher starts them, waits, and ends none when another fails."""
    if "RANK" in os.environ:
        return int(os.environ["RANK"])
    common = dict(os.environ, WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), **variables)
    ranks = [
        subprocess.Popen([sys.executable, *sys.argv], env=dict(common, RANK=str(rank), LOCAL_RANK=str(rank)))
        for rank in range(size)
    ]
    for rank in ranks:
        rank.wait()
    sys.exit()


def forked_ranks(size, backend):
    """Returns the rank in each rank, with its process group made. They share one import of torch, and have no RANK."""
    import torch.distributed as dist

    address = f"tcp://127.0.0.1:{free_port()}"
    for rank in range(size):
        if not os.fork():
            dist.init_process_group(backend, address, rank=rank, world_size=size)
            return rank
    for _ in range(size):
        os.wait()
    sys.exit()


def main(namespace):
    namespace[sys.argv[1]]()
