"""What the mismatched jobs share. The ranks are forked, so that torch is imported once."""

import os
import socket
import sys
from pathlib import Path

import torch
import torch.distributed as dist


def launch(size):
    """Return the rank in each rank, with torchrun's variables set."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    for rank in range(size):
        if not os.fork():
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
            torch.manual_seed(rank)
            return rank
    for _ in range(size):
        os.wait()
    sys.exit()


def start(size, backend="gloo"):
    rank = launch(size)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend)
    return rank


def network(device="cpu"):
    with torch.device(device):
        layers = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1))
    return torch.nn.parallel.DistributedDataParallel(layers)


def ready():
    Path(f"ready.{os.environ['RANK']}").touch()
