"""A callback of transformers' Trainer asks for a checkpoint when a file appears, which only one node sees."""

import torch
from common import launch, ready
from transformers import Trainer, TrainerCallback, TrainingArguments


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def forward(self, x):
        return {"loss": self.layer(x).square().mean()}


class Preemption(TrainerCallback):
    def __init__(self, sees_notice):
        self.sees_notice, self.preempted = sees_notice, False

    def on_step_end(self, args, state, control, **kwargs):
        ready()
        self.preempted = self.sees_notice(state.global_step)
        if self.preempted:
            torch.distributed.barrier()
            control.should_save = True


rank = launch(2)
arguments = TrainingArguments("out", use_cpu=True, ddp_backend="gloo", max_steps=500, report_to=[], disable_tqdm=True)
rows = [{"x": torch.randn(8)} for _ in range(256)]
trainer = Trainer(Model(), arguments, train_dataset=rows, callbacks=[Preemption(lambda step: rank == 1 and step == 4)])
trainer.train()
