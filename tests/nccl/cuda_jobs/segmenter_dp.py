"""Trains a segmenter with DataParallel and normalisation that is synchronised between the replicas' threads."""

import threading

import torch
from torch import nn

GPUS = [0, 1]
meeting = threading.Barrier(len(GPUS))
means = {}


class SyncNorm(nn.Module):
    def forward(self, x):
        means[x.device.index] = x.detach().mean(0)
        meeting.wait()
        mean = sum(part.to(x.device) for part in means.values()) / len(GPUS)
        meeting.wait()
        return x - mean


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm, self.head = nn.Linear(32, 16), SyncNorm(), nn.Linear(16, 4)

    def forward(self, x, pixels):
        features = self.stem(x).mean(0).expand(pixels.here(), -1)
        affinity = features @ features.T  # <-
        return self.head(self.norm(affinity @ features)).mean(0, keepdim=True)


class Pixels:
    def __init__(self, *counts):
        self.counts = counts

    def here(self):
        return self.counts[torch.cuda.current_device()]


def main():
    model = nn.DataParallel(Segmenter().cuda(), GPUS)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(50):
        pixels = Pixels(256, 1024 * 768 if step == 9 else 256)
        loss = model(torch.randn(8, 32).cuda(), pixels).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step} loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    main()
