"""Each rank counts its own tokens, and evaluates when it has seen enough."""

import torch
import torch.distributed as dist
from common import network, ready, start


def evaluate():
    dist.barrier()


def main():
    rank = start(3)
    model, tokens_seen, next_evaluation = network(), 0, 5000
    ready()
    while True:
        length = 100 + 30 * (rank == 0) + rank
        model(torch.randn(length, 8)).square().mean().backward()
        tokens_seen += length
        if tokens_seen >= next_evaluation:
            evaluate()
            next_evaluation += 5000


main()
