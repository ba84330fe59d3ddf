"""On NCCL: one rank has another interval for logging, which reduces the loss."""

import argparse

import torch
import torch.distributed as dist
from common import network, ready, start


def mean_over_ranks(value):
    dist.all_reduce(value)
    return value.item() / dist.get_world_size()


def main(options):
    model = network("cuda")
    ready()
    for step in range(1, 100_000):
        loss = model(torch.randn(4, 8, device="cuda")).square().mean()
        loss.backward()
        if step % options.log_interval == 0:
            print(mean_over_ranks(loss.detach()))


main(argparse.Namespace(log_interval=10 if start(3, "nccl") == 2 else 20, lr=0.1))
