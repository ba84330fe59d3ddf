"""Three ranks, each on a node of its own, whose every call of NCCL is known. tests/nccl_releases compares with it."""

import os
import time

import direct_nccl
from direct_nccl import BFLOAT16, FLOAT16, INT8, INT64, Communicator
from scenario import main, ready, thread

SHARED = {"Broadcast": 1, "Reduce": 2, "AllGather": 3, "ReduceScatter": 4, "AllReduce": 6}
"""How many of each all the ranks launch, in this order."""
UNMATCHED = (
    ("AllGather", 100_000, "int8"),
    ("Broadcast", 1111, "int8"),
    ("Reduce", 2222, "float16"),
    ("ReduceScatter", 3333, "int64"),
    ("AllReduce", 4444, "bfloat16"),
)
"""What ranks 0 and 1 then launch, and rank 2 does not."""
_DTYPES = {"int8": INT8, "float16": FLOAT16, "int64": INT64, "bfloat16": BFLOAT16}


def _launch(world, operation, count, dtype):
    functions = world.broadcast, world.reduce, world.all_gather, world.reduce_scatter, world.all_reduce
    dict(zip(SHARED, functions, strict=True))[operation](count, _DTYPES[dtype])


def _report_error(rank, world):
    while not (error := world.error()):
        time.sleep(0.05)
    direct_nccl.write_file(f"error.{rank}", str(error).encode())


def _worker(rank, size):
    world = Communicator(rank, size)
    if rank > 0:
        Communicator(2 - rank, 2, "pair")
    for operation, count in SHARED.items():
        for _ in range(count):
            _launch(world, operation, 1024, "float16")
    if os.environ["KERNELS_END"]:
        world.synchronize()
    for call in UNMATCHED if rank < 2 else ():
        _launch(world, *call)
    thread(_report_error, rank, world)
    ready()
    direct_nccl.wait_for_file("form")
    if rank == 0:
        Communicator(0, 4, "late")
    time.sleep(1e6)


def stops_in_a_collective():
    """Once the file `form` exists, rank 0 begins a communicator of four, which nobody joins."""
    direct_nccl.launch(_worker, own_node=True)


if __name__ == "__main__":
    main(globals())
