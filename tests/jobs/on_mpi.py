"""mpi4py under Open MPI, whose ranks wait by spinning."""

import os
import socket
import sys
import threading
import time

from scenario import main, ready, scenario, store


def world(size):
    """Returns the communicator in each rank."""
    if "OMPI_COMM_WORLD_RANK" not in os.environ:
        flags = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", str(size)]
        os.execvp("mpirun", ["mpirun", *flags, sys.executable, *sys.argv])
    from mpi4py import MPI

    MPI.COMM_WORLD.barrier()
    return MPI.COMM_WORLD


def fetch():
    with socket.create_connection(("127.0.0.1", store())) as server:
        ready()
        return server.recv(1)  # here


@scenario(cause="rank_mismatch", waits_in="collective", ready=2, spins=True, says="every rank is in recv", live=True)
def both_receive():
    comm = world(2)
    ready()
    comm.recv(source=1 - comm.rank)  # here


@scenario(cause="socket_wait", waits_in="collective", rank=1, ready=2, spins=True, live=True)
def straggler():
    comm = world(2)
    fetch() if comm.rank else ready()
    comm.allreduce(1)


@scenario("progressing", ready=2, live=True)
def root_prepares():
    comm = world(2)
    ready()
    total = 0
    for number in range(0 if comm.rank else 10**12):
        total += number
    comm.bcast(total)


def fail_on_rank_1(comm):
    """The other rank is ready once the failed one has shut its interpreter down, which closes this connection."""
    if comm.rank:
        server = socket.create_server(("127.0.0.1", 0))
        comm.send(server.getsockname()[1], dest=0)
        sys.modules["__main__"].kept = server.accept()
        raise ValueError("a bad batch")
    with socket.create_connection(("127.0.0.1", comm.recv(source=1))) as link:
        link.recv(1)
    ready()


@scenario(cause="rank_exited", rank=1, spins=True, says="ValueError: a bad batch", no_line="its interpreter has ended")
def left_into_finalize():
    comm = world(2)
    fail_on_rank_1(comm)
    comm.allreduce(1)


@scenario(cause="socket_wait", waits_in="collective", rank=1, ready=2, spins=True)
def polls_for_a_straggler():
    comm = world(2)
    fetch() if comm.rank else ready()
    while not comm.Iprobe(source=1):
        time.sleep(0.01)


@scenario("unknown", ready=2, says="messages are still passing")
def only_communicates():
    comm = world(2)
    ready()
    while True:
        comm.Barrier()


@scenario(cause="rank_mismatch", rank=0, ready=3, spins=True)
def root_gathers_alone():
    comm = world(3)
    ready()
    if comm.rank == 0:
        comm.gather(1)  # here
    comm.Barrier()


@scenario(cause="prompt", rank=0, ready=2, spins=True)
def root_asks_a_question():
    comm = world(2)
    ready()
    comm.bcast(None if comm.rank else input("overwrite? "))  # here


@scenario(("progressing", "slow"), ready=3)
def master_hands_out_tasks():
    comm = world(3)
    ready()
    for task in range(10**6):
        if comm.rank:
            time.sleep(comm.recv(source=0))
            comm.send(comm.rank, dest=0)
        else:
            comm.send(0.3, dest=task + 1 if task < 2 else comm.recv())


@scenario(cause="queue_starved", live=True)
def starves_beside_its_own_daemon():
    """Importing it is enough, as Lightning does."""
    from mpi4py import MPI

    assert MPI.COMM_WORLD.size == 1
    ready()
    threading.Event().wait()  # here


if __name__ == "__main__":
    main(globals())
