"""with_stages.py NAME [healthy], under torchrun: a pipeline, and checkpoints that a thread writes."""

import sys
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

NAME, HEALTHY = sys.argv[1], "healthy" in sys.argv

dist.init_process_group("gloo")
rank, writers = dist.get_rank(), dist.new_group()
layer, folder = nn.Linear(8, 8), tempfile.gettempdir()
stage = PipelineStage(layer, rank, 2, torch.device("cpu"))
schedule = ScheduleGPipe(stage, n_microbatches=2, loss_fn=nn.functional.mse_loss)
for step in range(4):
    batch = torch.randn(4, 8)
    inputs, target = ([batch], None) if rank == 0 else ([], batch)
    schedule.step(*inputs, target=target)
    if NAME == "lone_eval" and step == 2 and (rank == 1 or HEALTHY):
        schedule.eval(*inputs, target=target)  # <- lone_eval
    if NAME == "lone_save" and step == 2 and (rank == 1 or HEALTHY):
        saving = dcp.async_save(layer.state_dict(), checkpoint_id=folder, process_group=writers)  # <- lone_save
        saving.result()
    dist.barrier()
