"""Ranks that leave records of their collectives: real Flight Recorder dumps from gloo, and a stand-in RAS service."""

import ctypes
import json
import math
import os
import socket
import sys
import time
from pathlib import Path

from scenario import launch, main, ready, scenario, thread


def dump(rank):
    from torch._C import _distributed_c10d as c10d

    Path(f"trace_{rank}").write_bytes(c10d._dump_fr_trace())
    Path(f"trace_{rank}.json").write_bytes(c10d._dump_fr_trace_json())


def dump_when_poked(rank):
    os.mkfifo(name := f"{os.environ['TORCH_NCCL_DEBUG_INFO_PIPE_FILE']}{rank}.pipe")
    pipe = os.open(name, os.O_RDWR)
    sys.modules["torch"]._C._distributed_c10d._dump_fr_trace()  # the first is slow
    ready()
    while os.read(pipe, 1):
        dump(rank)


def diverge(last_call):
    rank = launch(
        3, TORCH_FR_DUMP_TEMP_FILE=os.path.abspath("trace_"), TORCH_NCCL_DEBUG_INFO_PIPE_FILE=os.path.abspath("poke")
    )
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    dist.all_reduce(torch.ones(4))
    work = last_call(rank, dist, torch.ones(4))
    thread(dump_when_poked, rank)
    (work.wait if work else lambda: time.sleep(1e6))()


@scenario(
    cause="rank_mismatch",
    rank=1,
    ready=3,
    says="rank 1 called broadcast of float32[4] as collective 2",
    flags=["--ask-nccl"],
)
def one_rank_broadcasts():
    diverge(
        lambda rank, dist, tensor: (
            dist.broadcast(tensor, 0, async_op=True) if rank == 1 else dist.all_reduce(tensor, async_op=True)  # here
        )
    )


def one_rank_stays_away():
    diverge(lambda rank, dist, tensor: None if rank == 2 else dist.all_reduce(tensor, async_op=True))


def serve_ras(server):
    counts = {0: 41, 1: 40}
    ranks = [
        {"rank": rank, "host": "127.0.0.1", "pid": 1, "collective_counts": {"AllReduce": count}}
        for rank, count in counts.items()
    ]
    while True:
        with server.accept()[0] as client, client.makefile("rw") as stream, open("asked", "a") as asked:
            for line in stream:
                asked.write(line)
                status = json.dumps({"communicators": [{"hash": "0xab", "size": 2, "ranks": ranks}]})
                stream.write(status if "STATUS" in line else "SERVER PROTOCOL 2\n" if "CLIENT" in line else "OK\n")
                stream.flush()
                if "STATUS" in line:
                    break


def init_process_group():
    ready()
    time.sleep(1e6)


def with_ras():
    rank = launch(2)
    ctypes.CDLL(os.environ["NCCL_LIBRARY"])
    if rank == 0 and not os.environ.get("SERVED_ELSEWHERE"):
        thread(serve_ras, socket.create_server(("127.0.0.1", int(os.environ["NCCL_RAS_ADDR"].split(":")[1]))))
    if rank == 1 and os.environ.get("STILL_STARTING"):
        init_process_group()
    cuda = ctypes.CDLL("libcuda.so.1")
    cuda.cuCtxSetFlags(4)
    cuda.standinLaunch(ctypes.c_double(math.inf))
    ready()
    cuda.cuStreamSynchronize(None)


if __name__ == "__main__":
    main(globals())
