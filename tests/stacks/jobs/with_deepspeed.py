"""with_deepspeed.py NAME [healthy], under torchrun. With `healthy`, one rank is only late at the same place."""

import os
import sys
import tempfile
import time

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

NAME, HEALTHY = sys.argv[1], "healthy" in sys.argv
# DeepSpeed 0.20.3 would compile this extension for minutes. Without it, every collective goes through gloo.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.vision, self.head = nn.Linear(16, 32), nn.Linear(32, 32), nn.Linear(32, 1)

    def forward(self, batch, has_image):
        hidden = self.text(batch)
        if has_image:
            hidden = self.vision(hidden)  # <- skipped_module
        return self.head(hidden)


deepspeed.init_distributed("gloo")
zero = {"stage": 2} if NAME != "skipped_module" else {"stage": 3, "stage3_param_persistence_threshold": 0}
config = {"train_micro_batch_size_per_gpu": 4, "zero_allow_untested_optimizer": True, "zero_optimization": zero}
net = Net()
engine, *_ = deepspeed.initialize(model=net, optimizer=torch.optim.AdamW(net.parameters()), config=config)
for step in range(8):
    is_odd = step == 5 and dist.get_rank() == 1
    end = time.monotonic() + 7
    while is_odd and HEALTHY and time.monotonic() < end:
        sum(range(1000))
    loss = engine(torch.randn(4, 16), HEALTHY or not is_odd or NAME != "skipped_module").mean()  # <- skipped_module
    loss *= float("nan") if is_odd and NAME == "skipped_step" else 1
    if not torch.isfinite(loss):  # <- skipped_step
        continue
    engine.backward(loss)
    engine.step()
    if NAME == "lone_checkpoint" and step == 5 and (dist.get_rank() == 0 or HEALTHY):
        engine.save_checkpoint(tempfile.gettempdir())  # <- lone_checkpoint
    if step == 5:
        engine.eval()  # No call of the builtin, which would keep the probe from reading `step`.
        dist.barrier()
        engine.train()
dist.barrier()
