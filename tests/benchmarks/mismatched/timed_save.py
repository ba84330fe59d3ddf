"""Each rank asks its own clock whether a checkpoint is due, and rank 0's timer began earlier."""

import time

import torch
import torch.distributed as dist
from common import ready, start

CONFIG = {"checkpoint": {"every_seconds": 1800, "keep": 3}, "train": {"steps": 50}}


def save_checkpoint(model, step):
    state = {"model": model.state_dict(), "step": step}
    dist.barrier()
    return state


def main():
    start(3)
    ready()
    rank = dist.get_rank()
    model = torch.nn.Linear(8, 1)
    last_save = time.time() - [1800, 1500, 1500][rank]
    for step in range(CONFIG["train"]["steps"]):
        t0 = time.perf_counter()
        model(torch.randn(4, 8)).sum().backward()
        dist.all_reduce(model.weight.grad)
        step_time = time.perf_counter() - t0
        print(step, step_time)
        elapsed = time.time() - last_save
        if elapsed > CONFIG["checkpoint"]["every_seconds"]:
            save_checkpoint(model, step)
            last_save = time.time()


main()
