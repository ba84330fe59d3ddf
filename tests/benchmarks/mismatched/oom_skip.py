"""Rank 0 runs out of memory on one batch, leaves out its update, and goes on to validate."""

import torch
import torch.distributed as dist
from common import ready, start


class Runner:
    def __init__(self, rank):
        self.rank = rank
        self.model = torch.nn.Linear(8, 1)
        self.num_ooms = 0
        self.num_updates = 0
        self.tokens_seen = 0

    def forward_backward(self, sample):
        if len(sample) > 500:
            raise torch.OutOfMemoryError("CUDA out of memory")
        self.model(sample).sum().backward()

    def train_step(self, sample):
        try:
            self.forward_backward(sample)
        except torch.OutOfMemoryError:
            self.num_ooms += 1
            self.model.zero_grad()
            return
        dist.all_reduce(self.model.weight.grad)
        self.num_updates += 1
        self.tokens_seen += len(sample)

    def validate(self):
        scores = [None] * dist.get_world_size()
        dist.all_gather_object(scores, {"bleu": 0.3})

    def run(self, samples):
        for sample in samples:
            self.train_step(sample)
        self.validate()


def main():
    start(3)
    ready()
    rank = dist.get_rank()
    lengths = [20 + 7 * rank + 3 * index for index in range(8)]
    if rank == 0:
        lengths[5] = 900
    Runner(rank).run([torch.randn(length, 8) for length in lengths])


main()
