"""A detector's loss is reduced only where the batch has boxes."""

import torch
import torch.distributed as dist
from common import ready, start


def box_loss(targets):
    if targets["boxes"].shape[0] == 0:
        return torch.zeros(())
    count = torch.tensor(float(len(targets["boxes"])))
    dist.all_reduce(count)
    return targets["boxes"].sum() / count


def main():
    rank = start(3)
    ready()
    for step in range(1000):
        targets = {"boxes": torch.rand(0 if (rank, step) == (1, 9) else 3 + rank, 4), "image": torch.rand(3, 8, 8)}
        box_loss(targets)
        dist.barrier()


main()
