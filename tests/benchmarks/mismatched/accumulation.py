"""Rank 2's smaller GPU gets half the micro-batch, so it accumulates twice as long between syncs."""

import contextlib
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from common import ready, start
from torch.nn.parallel import DistributedDataParallel


@dataclass
class OptimConfig:
    lr: float = 3e-4
    grad_accum_steps: int = 1


@dataclass
class Config:
    device_index: int
    micro_batch_size: int
    global_batch_size: int = 48
    optim: OptimConfig = field(default_factory=OptimConfig)


def train(cfg, model):
    optimizer = torch.optim.SGD(model.parameters(), lr=cfg.optim.lr)
    for micro_step in range(12):
        is_boundary = (micro_step + 1) % cfg.optim.grad_accum_steps == 0
        with contextlib.nullcontext() if is_boundary else model.no_sync():
            model(torch.randn(cfg.micro_batch_size, 8)).sum().backward()
        if is_boundary:
            optimizer.step()
            optimizer.zero_grad()
    dist.barrier()


start(3)
ready()
config = Config(device_index=dist.get_rank(), micro_batch_size=[8, 8, 4][dist.get_rank()])
config.optim.grad_accum_steps = config.global_batch_size // (3 * config.micro_batch_size)
train(config, DistributedDataParallel(torch.nn.Linear(8, 1)))
