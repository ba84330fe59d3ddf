"""One node's disk has an older checkpoint, so its rank resumes at another step and saves at other times."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from common import network, ready, start


@dataclass
class State:
    start_step: int
    save_every: int = 20


class Trainer:
    def __init__(self, state):
        self.model, self.state = network(), state

    def save(self):
        dist.barrier()

    def fit(self):
        for step in range(self.state.start_step, 10_000):
            self.model(torch.randn(4, 8)).square().mean().backward()
            if (step + 1) % self.state.save_every == 0:
                self.save()


rank = start(3)
trainer = Trainer(State(start_step=190 if rank == 1 else 200))
ready()
trainer.fit()
