"""A Lightning data module gives each rank whole shards, and they do not come out even."""

import lightning
import torch
from common import launch, ready


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def on_train_epoch_end(self):
        self.trainer.strategy.barrier()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Shards(lightning.LightningDataModule):
    def setup(self, stage):
        self.shards = [torch.randn(16, 8) for _ in range(5)][self.trainer.global_rank :: self.trainer.world_size]

    def train_dataloader(self):
        ready()
        return torch.utils.data.DataLoader(torch.cat(self.shards), batch_size=4)


def main():
    launch(2)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", use_distributed_sampler=False, max_epochs=9, **quiet
    )
    trainer.fit(Model(), datamodule=Shards())


main()
