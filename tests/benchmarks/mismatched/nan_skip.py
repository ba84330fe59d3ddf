"""Rank 1 skips a batch whose loss is NaN, and so reaches the epoch's end one all-reduce short."""

import math

import torch
import torch.distributed as dist
from common import ready, start
from torch.nn.parallel import DistributedDataParallel


def train_one_epoch(model, batches, optimizer):
    stats = {"loss_sum": 0.0, "seen": 0, "skipped": 0}
    for inputs in batches:
        loss = model(inputs).pow(2).mean()
        loss_value = loss.item()
        if not math.isfinite(loss_value):
            stats["skipped"] += 1
            continue
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        stats["loss_sum"] += loss_value
        stats["seen"] += len(inputs)
    dist.barrier()
    return stats


start(3)
ready()
rank = dist.get_rank()
torch.manual_seed(rank)
data = [torch.randn(4, 8) for _ in range(10)]
if rank == 1:
    data[6][0, 0] = float("nan")
net = DistributedDataParallel(torch.nn.Linear(8, 1))
train_one_epoch(net, data, torch.optim.SGD(net.parameters(), lr=0.01))
