"""A Lightning callback takes its interval from the environment, which one node lacks."""

import lightning
import torch
from common import launch, ready


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Snapshots(lightning.Callback):
    def __init__(self, interval):
        self.interval = interval

    def on_train_start(self, trainer, module):
        ready()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (batch_idx + 1) % self.interval == 0:
            trainer.strategy.barrier()


rank = launch(2)
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", callbacks=[Snapshots(5 if rank else 50)], max_epochs=9, **quiet
)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(800, 8), batch_size=4))
