"""Prints what torch.compile, export and TorchScript make of a model, and how often they compile."""

import copy
import io
import logging
import os
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.backends.debugging import aot_eager


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.GELU())

    def forward(self, batch):
        return batch + self.layers(batch)


class Broken(Block):
    def forward(self, batch):
        hidden = self.layers(batch)
        torch._dynamo.graph_break()
        logging.getLogger("model").info("halfway")
        return hidden.sin()


class Synchronised(Block):
    def forward(self, batch):
        hidden = self.layers(batch)
        dist.barrier()
        dist.all_reduce(hidden.detach(), async_op=True).wait()
        return hidden.sin()


def count(name, target, use, **options):
    sizes = []

    def backend(graph, inputs):
        sizes.append(sum(node.op.startswith("call") for node in graph.graph.nodes))
        return aot_eager(graph, inputs)

    torch._dynamo.reset()
    compiled = torch.compile(target, backend=backend, **options)
    results = [use(compiled) for _ in range(3)]
    print(name, "graphs", sizes, results)


def train(model):
    loss = model(torch.ones(2, 4)).sum()
    loss.backward()
    return loss.item().hex()


def whole_step():
    optimizer.zero_grad()
    loss = plain(torch.ones(2, 4)).sum()
    loss.backward()
    optimizer.step()
    return loss


torch.manual_seed(0)
dist.init_process_group("gloo", init_method="file://" + os.path.join(tempfile.mkdtemp(), "s"), rank=0, world_size=1)
plain = nn.Sequential(Block(), Block())
optimizer = torch.optim.SGD(plain.parameters(), lr=0.01)
count("fullgraph", plain, train, fullgraph=True)
count("break", nn.Sequential(Block(), Broken(), Block()), train)
count("ddp", nn.parallel.DistributedDataParallel(copy.deepcopy(plain)), train)
count("collectives", Synchronised(), train)
count("step", whole_step, lambda step: step().item().hex())
print("fx", torch.fx.symbolic_trace(plain).code)
print("export", [str(node.target) for node in torch.export.export(plain, (torch.ones(2, 4),)).graph.nodes])
if hasattr(torch.jit, "script"):  # Torch 2.16 has none.
    print("script", torch.jit.script(plain).code)
torch.save(plain, saved := io.BytesIO())
print("pickled", len(saved.getvalue()))
dist.destroy_process_group()
