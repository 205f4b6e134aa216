"""A Ray Train job in which the last worker waits for a file. It keeps no rank in a variable."""

import os
import sys
import time

import ray.train.torch
import torch


def train(config):
    model = ray.train.torch.prepare_model(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(10):
        if step == 5 and ray.train.get_context().get_world_rank() == 1:
            open(os.path.join(config["folder"], "stuck"), "w").close()
            while not os.path.exists(os.path.join(config["folder"], "go")):
                time.sleep(0.1)  # <- sleeps
        model(torch.ones(4)).sum().backward()
        optimizer.step()


if __name__ == "__main__":
    ray.init(address="auto")
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"folder": sys.argv[1]},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=os.path.join(sys.argv[1], "results")),
    ).fit()
