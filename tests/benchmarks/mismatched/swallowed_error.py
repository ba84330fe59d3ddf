"""One rank cannot decode a sample, counts that and goes on, so it ends its epoch a step early."""

import torch
import torch.distributed as dist
from common import network, ready, start


def decode(record):
    if record == 13:
        raise ValueError("truncated image")
    return torch.randn(4, 8)


def main():
    rank = start(3)
    model, corrupt, total_loss = network(), 0, 0.0
    records = list(range(rank, 24, 3))
    ready()
    for record in records:
        try:
            images = decode(record)
        except ValueError:
            corrupt += 1
            continue
        loss = model(images).square().mean()
        loss.backward()
        total_loss += loss.item()
    dist.barrier()
    print(total_loss, corrupt)


main()
