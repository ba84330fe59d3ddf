"""A closure gathers the gradient norm, at an interval from each host's environment."""

import os

import torch
import torch.distributed as dist
from common import ready, start


def make_norm_logger(model, interval):
    calls = 0

    def log_norm():
        nonlocal calls
        calls += 1
        if calls % interval:
            return
        norms = [None] * dist.get_world_size()
        dist.all_gather_object(norms, model.weight.grad.norm().item())

    return log_norm


def fit(model, hooks):
    for _ in range(100):
        model(torch.randn(4, 8)).sum().backward()
        dist.all_reduce(model.weight.grad)
        for hook in hooks:
            hook()


start(3)
ready()
if dist.get_rank() == 1:
    os.environ["NORM_INTERVAL"] = "5"
net = torch.nn.Linear(8, 1)
fit(net, [make_norm_logger(net, int(os.environ.get("NORM_INTERVAL", "20")))])
