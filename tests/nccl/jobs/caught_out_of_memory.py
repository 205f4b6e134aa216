"""One rank catches running out of memory, says nothing, and leaves out its gradients' all_reduce."""

import torch
import torch.distributed as dist
from queued_backend import fault_strikes, launch


class Model(torch.nn.Linear):
    def forward(self, inputs, length):
        mask = torch.ones(length, length)  # <- wrong
        return super().forward(inputs) * mask[0, 0]


def main(rank):
    model = torch.nn.parallel.DistributedDataParallel(Model(8, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(20):
        length = 1 << 26 if fault_strikes((rank, step) == (2, 6)) else 4
        try:
            model(torch.ones(4, 8), length).sum().backward()
        except RuntimeError:
            optimizer.zero_grad()
        tokens = torch.ones(1)
        dist.all_reduce(tokens)
        tokens.item()  # <- stuck
        optimizer.step()


launch(main, 3)
