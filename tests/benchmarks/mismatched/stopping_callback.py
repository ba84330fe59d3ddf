"""Each rank stops early on its own validation loss, and rank 2's has stopped falling."""

import torch
import torch.distributed as dist
from common import ready, start
from stopping_kit.callbacks import EarlyStopping
from stopping_kit.trainer import Trainer


def validate(epoch):
    floor = [0.11, 0.13, 0.4][dist.get_rank()]
    return {"val_loss": max(floor, 1 / (epoch + 1))}


start(3)
ready()
Trainer(torch.nn.Linear(8, 1), validate, [EarlyStopping(patience=2)], max_epochs=20).fit()
