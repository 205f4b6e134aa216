"""One process, whose kernel never ends. Its host waits on a line that shows no sync."""

import torch

weights = torch.ones(8, device="cuda", requires_grad=True)
optimizer = torch.optim.SGD([weights], lr=0.01)
for step in range(10):
    torch.cuda._sleep(1 << 60 if step == 5 else 1000)
    loss = weights.sum()
    if loss:  # <-
        print("step", step)
    loss.backward()
    optimizer.step()
