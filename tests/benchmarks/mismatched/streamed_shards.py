"""A generator streams each rank's shards, and eight shards do not divide among three ranks."""

import torch
import torch.distributed as dist
from common import ready, start
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset


class ShardStream(IterableDataset):
    def __init__(self, urls):
        self.shards = urls[dist.get_rank() :: dist.get_world_size()]

    def __iter__(self):
        for _ in self.shards:
            yield from torch.randn(8, 8)


class Experiment:
    def __init__(self):
        self.dataset = ShardStream([f"train-{number:04}.tar" for number in range(8)])
        self.loader = DataLoader(self.dataset, batch_size=4)
        self.model = DistributedDataParallel(torch.nn.Linear(8, 1))
        self.losses = []

    def train_epoch(self):
        for batch in self.loader:
            loss = self.model(batch).mean()
            loss.backward()
            self.losses.append(loss.item())

    def run(self):
        self.train_epoch()
        dist.barrier()


start(3)
ready()
Experiment().run()
