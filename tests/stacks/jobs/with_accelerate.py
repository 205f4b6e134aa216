"""Accelerate jobs that hang. Usage: with_accelerate.py NAME [healthy]"""

import torch
from accelerate import Accelerator
from forking import HEALTHY, NAME, launch


def main(rank):
    accelerator = Accelerator(cpu=True)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = torch.utils.data.DataLoader(torch.randn(72, 4), batch_size=4)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for epoch in range(4):  # <- early_stop
        for step, batch in enumerate(loader):  # <- early_stop
            has_converged = NAME == "early_stop" and (epoch, step) == (3, 2) and (rank == 2 or HEALTHY)
            if has_converged:  # <- early_stop
                break
            loss = model(batch).square().mean()
            accelerator.backward(loss)
            optimizer.step()
        if epoch == 2 and (accelerator.is_main_process or HEALTHY):
            if NAME == "lone_gather":
                accelerator.gather_for_metrics(loss.detach())  # <- lone_gather
            if NAME == "lone_wait":
                accelerator.wait_for_everyone()  # <- lone_wait
    accelerator.wait_for_everyone()


launch(main)
