"""Lightning jobs that hang. Usage: with_lightning.py NAME STRATEGY [healthy]"""

import sys

import lightning
import torch

NAME, STRATEGY = sys.argv[1:3]
HEALTHY = "healthy" in sys.argv


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        is_short = NAME == "short_stream" and torch.distributed.get_rank() == 1 and not HEALTHY
        return iter(torch.randn(16 if is_short else 24, 4))


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, index):
        return self.layer(batch).square().mean()

    def on_train_epoch_end(self):
        if NAME == "short_stream":
            self.log("score", 1.0, sync_dist=True)
        if self.current_epoch == 1 and (self.trainer.is_global_zero or HEALTHY):
            if NAME == "lone_checkpoint":
                self.trainer.save_checkpoint("last.ckpt")  # <- lone_checkpoint
            if NAME == "lone_gather":
                self.all_gather(torch.ones(3))  # <- lone_gather
            if NAME == "lone_log":
                self.log("score", 1.0, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
trainer = lightning.Trainer(accelerator="cpu", devices=3, strategy=STRATEGY, max_epochs=3, **quiet)
trainer.fit(Model(), torch.utils.data.DataLoader(Stream(), batch_size=4))  # <- lone_log
