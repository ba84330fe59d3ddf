"""Each rank derives its gradient accumulation from its free memory, and one has less."""

import torch
import torch.distributed as dist
from common import network, ready, start


def plan(free_gib):
    micro_batch = 8 if free_gib > 30 else 4
    return {"micro_batch": micro_batch, "accumulate": 16 // micro_batch, "lr": 0.01}


def train(model, config):
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"])
    for index in range(1000):
        model(torch.randn(config["micro_batch"], 8)).square().mean().backward()
        if (index + 1) % config["accumulate"] == 0:
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            dist.broadcast(norm, 0)
            optimizer.step()
            optimizer.zero_grad()


rank = start(3)
model = network()
ready()
train(model, plan(22 if rank == 2 else 38))
