"""Trains until the file named by its argument exists."""

import os
import sys
import time

import torch

weight = torch.ones(4, requires_grad=True)
print("training")
while not os.path.exists(sys.argv[1]):
    weight.sum().backward()
    time.sleep(0.02)
print("finished")
