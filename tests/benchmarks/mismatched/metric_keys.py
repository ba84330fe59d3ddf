"""Metrics are reduced key by key, and only rank 1's shard has a rare class."""

from collections import defaultdict

import torch
import torch.distributed as dist
from common import ready, start


def reduce_metrics(metrics):
    reduced = {}
    for name in sorted(metrics):
        value = torch.tensor(metrics[name])
        dist.all_reduce(value)
        reduced[name] = value.item() / dist.get_world_size()
    return reduced


def evaluate(labels):
    metrics = defaultdict(float)
    for label in labels:
        metrics[f"accuracy/{label}"] += torch.rand(1).item()
    results = reduce_metrics(metrics)
    dist.barrier()
    return results


start(3)
ready()
torch.manual_seed(dist.get_rank())
shard = ["cat", "dog", "cat", "bird", "dog", "zebra" if dist.get_rank() == 1 else "cat"]
evaluate(shard)
