"""FSDP2 jobs that hang. Usage: with_fsdp.py NAME [healthy]"""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint
from forking import HEALTHY, NAME, launch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.head = torch.nn.Linear(6, 6), torch.nn.Linear(6, 3)

    def forward(self, batch, has_labels):
        hidden = self.trunk(batch)
        if has_labels:
            return self.head(hidden).sum()  # <- skipped_head
        return hidden.sum()


def main(rank):
    dist.init_process_group("gloo")
    model, mesh = Model(), init_device_mesh("cpu", (3,))
    for module in (model.head, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(8):
        model(torch.randn(2, 6), HEALTHY or (NAME, rank, step) != ("skipped_head", 1, 5)).backward()
        optimizer.step()
    if rank == 0 or HEALTHY:
        if NAME == "lone_weights":
            model.head.weight.full_tensor().tolist()  # <- lone_weights
        if NAME == "lone_checkpoint":
            dist.checkpoint.save(model.state_dict(), checkpoint_id="last")  # <- lone_checkpoint
    dist.barrier()


launch(main)
