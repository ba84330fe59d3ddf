from dataclasses import dataclass

import torch
import torch.distributed as dist

from stopping_kit import comm


@dataclass
class Control:
    should_stop: bool = False
    should_log: bool = False


class Trainer:
    def __init__(self, model, validate, callbacks, max_epochs):
        self.model = model
        self.validate = validate
        self.callbacks = callbacks
        self.max_epochs = max_epochs
        self.control = Control()
        self.global_rank = dist.get_rank()
        self.is_main = self.global_rank == 0
        self.global_step = 0
        self.history = []

    def train_epoch(self):
        for _ in range(3):
            self.model(torch.randn(4, 8)).sum().backward()
            comm.average_gradients(self.model)
            self.global_step += 1

    def fit(self):
        for epoch in range(self.max_epochs):
            self.train_epoch()
            metrics = self.validate(epoch)
            self.history.append(metrics)
            for callback in self.callbacks:
                callback.on_epoch_end(self, metrics)
            if self.control.should_stop:
                break
        self.teardown()

    def teardown(self):
        comm.synchronize()
