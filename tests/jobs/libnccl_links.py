"""Hangs that only NCCL's communicators explain, on NVIDIA's libnccl with no torch and no RANK."""

import itertools
import queue

import direct_nccl as nccl
from scenario import main, ready, scenario

ON_NCCL = {"waits_in": "collective", "ready": 3, "spins": True}
# Every rank waits in the helper, whose line is not this file's.
IN_THE_HELPER = "the ranks wait in direct_nccl.py, and NCCL keeps no call site"


@scenario(cause="transport", rank=1, says="does not reach rank 2", no_line=IN_THE_HELPER, **ON_NCCL)
def dead_link():
    def worker(rank, size):
        world = nccl.Communicator(rank, size)
        world.all_gather(1 << 20)
        world.synchronize()
        nccl.meet("warm", rank, size)
        if rank == 2:
            nccl.cut_incoming_data()
        nccl.meet("cut", rank, size)
        world.all_gather(1 << 20)
        ready()
        world.synchronize()

    nccl.launch(worker, own_node=True)


@scenario(cause="rank_mismatch", rank=2, says="AllGather", no_line=IN_THE_HELPER, **ON_NCCL)
def skip_in_one_of_two_communicators():
    def worker(rank, size):
        attention = nccl.Communicator(rank, size)
        experts = nccl.Communicator(rank, size, "experts", attention.stream)
        for step in range(4):
            if (step, rank) != (3, 2):
                experts.all_gather(4096)
            attention.all_reduce(4096)
            if step == 3:
                ready()
            attention.synchronize()

    nccl.launch(worker)


@scenario(cause="rank_mismatch", rank=0, says="sends and receives wait", no_line=IN_THE_HELPER, **ON_NCCL)
def both_receive_first():
    def worker(rank, size):
        world = nccl.Communicator(rank, size)
        if rank == 2:
            ready()
            queue.Queue().get()
        # A pair's first exchange connects it, and blocks the host.
        for first, second in [(world.send, world.recv) if rank else (world.recv, world.send), (world.recv, world.send)]:
            world.synchronize()
            first(1 << 18, 1 - rank)
            second(1 << 18, 1 - rank)
        ready()
        world.synchronize()

    nccl.launch(worker, own_node=True)


@scenario("progressing", ready=3)
def late_rank_at_work():
    def worker(rank, size):
        world = nccl.Communicator(rank, size)
        if rank == 1:
            ready()
            checksum = 0
            for step in itertools.count():
                checksum = (checksum * 31 + step) % 1_000_003
        world.all_reduce(4096)
        ready()
        world.synchronize()

    nccl.launch(worker)


if __name__ == "__main__":
    main(globals())
