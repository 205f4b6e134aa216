"""with_ray.py NAME [healthy]. A driver, two learners in a gloo group, and an actor that makes rollouts."""

import os
import sys
import tempfile
import threading
import time

import ray

NAME, HEALTHY = sys.argv[1], "healthy" in sys.argv


def compute():
    end = time.monotonic() + 12
    while time.monotonic() < end:
        sum(range(1000))


@ray.remote(num_cpus=0)
class Learner:
    def join(self, rank, store):
        import torch.distributed as dist

        dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)

    def update(self, batch):
        import torch

        reward = batch["reward"]  # <- raised
        torch.distributed.all_reduce(torch.tensor(reward))


@ray.remote(num_cpus=0)
class Sampler:
    def __init__(self):
        self.engine = threading.Lock()

    def sample(self, is_odd):
        with self.engine:
            if is_odd:
                compute() if HEALTHY else self.reload()
        return {"reward": 1.0}

    def reload(self):
        with self.engine:  # <- stuck
            pass


@ray.remote(num_cpus=8)
def evaluate():
    pass


folder = tempfile.mkdtemp(dir="/tmp")  # Ray's sockets need a short path.
print(folder, flush=True)
ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=100 << 20, _node_ip_address="127.0.0.1",
         _temp_dir=folder)  # fmt: skip
learners, sampler = [Learner.remote() for _ in range(2)], Sampler.remote()
ray.get([learner.join.remote(rank, os.path.join(folder, "store")) for rank, learner in enumerate(learners)])
for step in range(4):
    batch = ray.get(sampler.sample.remote(step == 2 and NAME == "stuck"))
    first = learners[0].update.remote(batch)
    if step == 2 and NAME == "too_large":
        ray.get([first, learners[1].update.remote(batch), evaluate.remote()])  # <- too_large
    if step == 2 and NAME == "uncalled":
        compute() if HEALTHY else ray.get(first)  # <- uncalled
    second = learners[1].update.remote({} if step == 2 and NAME == "raised" else batch)
    ray.get(first)
    ray.get(second)
