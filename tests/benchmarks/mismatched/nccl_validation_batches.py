"""On NCCL: validation reduces in each batch, and the last rank has one batch fewer."""

import torch
import torch.distributed as dist
from common import network, ready, start


@torch.no_grad()
def validate(model, batches):
    total = torch.zeros(1, device="cuda")
    for batch in batches:
        error = model.module(batch).square().sum().reshape(1)
        dist.all_reduce(error)
        total += error
    return total.item()


def main():
    rank = start(3, "nccl")
    model = network("cuda")
    held_out = [torch.randn(4, 8, device="cuda") for _ in range(14)][rank::3]
    ready()
    for _ in range(100):
        for _ in range(4):
            loss = model(torch.randn(4, 8, device="cuda")).square().mean()
            loss.backward()
            loss.item()
        print(validate(model, held_out))


main()
