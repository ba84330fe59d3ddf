"""An agent learns once its buffer is full enough, and one rank's episodes are longer."""

from collections import deque

import torch
import torch.distributed as dist
from common import network, ready, start


class Agent:
    def __init__(self):
        self.policy, self.memory, self.warm_up = network(), deque(maxlen=1000), 64

    def can_learn(self):
        return len(self.memory) >= self.warm_up

    def learn(self):
        self.policy(torch.stack(list(self.memory)[:16])).square().mean().backward()


def main():
    rank = start(3)
    agent = Agent()
    ready()
    for _ in range(1000):
        for _ in range(25 if rank == 2 else 15):
            agent.memory.append(torch.randn(8))
        if agent.can_learn():
            agent.learn()
        dist.barrier()


main()
