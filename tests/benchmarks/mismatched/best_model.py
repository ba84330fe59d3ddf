"""A flat script saves the best model by each rank's own accuracy, and saving has a barrier."""

import torch
import torch.distributed as dist
from common import ready, start

start(3)
ready()
ddp_rank = dist.get_rank()
master_process = ddp_rank == 0
seed_offset = ddp_rank
torch.manual_seed(1337 + seed_offset)
model = torch.nn.Linear(8, 1)
accuracies = [[0.52, 0.61, 0.66, 0.7], [0.55, 0.63, 0.62, 0.7], [0.5, 0.6, 0.64, 0.7]][ddp_rank]
best = {"acc": 0.0, "epoch": -1}

for epoch in range(4):
    for _ in range(5):
        loss = model(torch.randn(4, 8)).pow(2).mean()
        loss.backward()
        dist.all_reduce(model.weight.grad)
        train_loss = loss.item()
    results = {"acc": accuracies[epoch], "loss": train_loss}
    if results["acc"] > best["acc"]:
        if master_process:
            print("saving the best model")
        dist.barrier()
        best = {"acc": results["acc"], "epoch": epoch}
