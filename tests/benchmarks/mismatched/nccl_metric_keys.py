"""On NCCL: the metrics are reduced one by one, and only one rank has an auxiliary loss."""

import torch
import torch.distributed as dist
from common import network, ready, start


class Metrics:
    def __init__(self):
        self.sums = {}

    def add(self, name, value):
        self.sums[name] = self.sums.get(name, 0) + value.detach()

    def reduce(self):
        for name in sorted(self.sums):
            dist.all_reduce(self.sums[name])
        return {name: value.item() for name, value in self.sums.items()}


def main():
    rank = start(2, "nccl")
    model, metrics = network("cuda"), Metrics()
    ready()
    for step in range(1, 100_000):
        loss = model(torch.randn(4, 8, device="cuda")).square().mean()
        loss.backward()
        metrics.add("loss", loss)
        if (rank, step) == (0, 7):
            metrics.add("router_loss", loss)
        if step % 5 == 0:
            print(metrics.reduce())


main()
