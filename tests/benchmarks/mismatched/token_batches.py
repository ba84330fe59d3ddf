"""Batches are filled to a token budget, so equal shards make unequal numbers of batches."""

import torch
import torch.distributed as dist
from common import ready, start
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader


class TokenBatchSampler:
    def __init__(self, lengths, max_tokens, rank, world_size):
        self.batches = [[]]
        tokens = 0
        for index in range(rank, len(lengths), world_size):
            if tokens + lengths[index] > max_tokens:
                self.batches.append([])
                tokens = 0
            self.batches[-1].append(index)
            tokens += lengths[index]

    def __iter__(self):
        yield from self.batches

    def __len__(self):
        return len(self.batches)


def main():
    start(2)
    ready()
    lengths = [30 + 15 * (index % 2) + index % 5 for index in range(48)]
    dataset = [torch.randn(length, 8) for length in lengths]
    sampler = TokenBatchSampler(lengths, 140, dist.get_rank(), dist.get_world_size())
    train_loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=torch.cat)
    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    for epoch in range(3):
        total_loss = 0.0
        for batch in train_loader:
            loss = model(batch).mean()
            loss.backward()
            total_loss += loss.item()
        print(epoch, total_loss)
        dist.barrier()


main()
