"""A variable of the environment is set on one node, and turns on a check that gathers."""

import os

import torch
import torch.distributed as dist
from common import network, ready, start

if start(2) == 1:
    os.environ["CHECK_GRADIENTS"] = "1"
CHECK_GRADIENTS = os.environ.get("CHECK_GRADIENTS") == "1"


def check(model):
    norms = [torch.zeros(()) for _ in range(dist.get_world_size())]
    dist.all_gather(norms, next(model.parameters()).grad.norm())


model = network()
ready()
for _ in range(1000):
    loss = model(torch.randn(4, 8)).square().mean()
    loss.backward()
    if CHECK_GRADIENTS:
        check(model)
