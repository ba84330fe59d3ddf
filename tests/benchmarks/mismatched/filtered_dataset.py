"""Each rank drops its own over-long samples, and so has another number of batches."""

import torch
import torch.distributed as dist
from common import network, ready, start
from torch.utils.data import DataLoader, Dataset


class Captions(Dataset):
    def __init__(self, lengths, longest):
        self.samples = [length for length in lengths if length <= longest]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return torch.full((8,), float(self.samples[index]))


def train_one_epoch(model, loader):
    for batch in loader:
        model(batch).square().mean().backward()


def main():
    rank = start(2)
    model = network()
    loader = DataLoader(Captions([10 + index * (1 + rank) for index in range(40)], longest=60), batch_size=4)
    ready()
    for _ in range(5):
        train_one_epoch(model, loader)
        dist.barrier()


main()
