"""Each rank stops early on its own validation loss."""

import torch
import torch.distributed as dist
from common import network, ready, start


class EarlyStopping:
    def __init__(self, patience):
        self.patience, self.best, self.bad_epochs = patience, float("inf"), 0

    def update(self, loss):
        if loss < self.best:
            self.best, self.bad_epochs = loss, 0
        else:
            self.bad_epochs += 1
        return self.bad_epochs >= self.patience


def main():
    rank = start(4)
    model, stopper = network(), EarlyStopping(patience=2)
    ready()
    for epoch in range(50):
        for _ in range(3):
            model(torch.randn(4, 8)).square().mean().backward()
        validation_loss = 1 / (1 + (min(epoch, 2) if rank == 3 else epoch)) + rank / 100
        if stopper.update(validation_loss):
            break
    dist.barrier()


main()
