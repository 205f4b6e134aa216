"""A user's additions to vLLM, each of which can go wrong on demand. A trouble ends once the file `go-on` exists."""

import asyncio
import os
import queue
import signal
import socket
import time
from pathlib import Path

import torch
from vllm.distributed import get_tp_group
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor
from weight_sender import join_group

GO_ON = Path("go-on")
word_lists = queue.Queue()


def polls(logits):
    while not GO_ON.exists():
        time.sleep(0.2)


def computes(logits):
    while not GO_ON.exists():
        sum(range(1_000_000))


def reads_a_socket(logits):
    with socket.create_connection(("127.0.0.1", int(os.environ["SILENT_PORT"]))) as connection:
        connection.recv(1)


def takes_from_a_queue(logits):
    logits[word_lists.get()] = -torch.inf


def raises(logits):
    raise ValueError("no list of banned words")


def reduces_alone(logits):
    torch.distributed.all_reduce(logits.max(), group=get_tp_group().cpu_group)


def breaks_a_layer(logits):
    def check(module, inputs):
        if type(module).__name__ == "LlamaMLP":
            raise ValueError("the activations are out of range")

    torch.nn.modules.module.register_module_forward_pre_hook(check)


def dies(logits):
    os.kill(os.getpid(), signal.SIGKILL)


class WordFilter(AdapterLogitsProcessor):
    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        wishes = params.extra_args or {}

        def process(tokens, logits):
            if len(tokens) == 3 and get_tp_group().rank == wishes["rank"]:
                globals()[wishes["trouble"]](logits)
            return logits

        return process if "trouble" in wishes else None


class WeightReceiver:
    def open_group(self, port, size):
        self.weight_group = join_group(int(port), self.rank + 1, int(size))

    def receive_weight(self, name, trouble=""):
        if (self.rank, trouble) in ((1, "one_returns"), (0, "catch_up")):
            return
        if (self.rank, trouble) == (1, "one_blocks"):
            reads_a_socket(None)
        if (self.rank, trouble) == (1, "one_raises"):
            name = name.upper()
        weight = self.model_runner.model.get_parameter(name)
        self.weight_group.broadcast(weight.data, 0).wait()


class Statistics(WeightReceiver):
    def count_weights(self):
        count = torch.tensor(sum(weight.numel() for weight in self.model_runner.model.parameters()))
        try:
            count *= {0: 1}[self.rank]
            torch.distributed.all_reduce(count, group=get_tp_group().cpu_group)
        except KeyError:
            return 0
        return int(count)

    def pid(self):
        return os.getpid()

    def scale_weights(self):
        scale = torch.tensor([0.5][self.rank])
        torch.distributed.all_reduce(scale, group=get_tp_group().cpu_group)


class QuotaScheduler(Scheduler):
    def add_request(self, request):
        wishes = request.sampling_params.extra_args or {}
        if wishes.get("scheduler") == "polls":
            polls(None)
        self.is_over_quota = wishes.get("scheduler") == "admits_nothing"
        super().add_request(request)

    def schedule(self, *args, **kwargs):
        admits = not getattr(self, "is_over_quota", False) or GO_ON.exists()
        self.max_num_scheduled_tokens = 128 if admits else 0
        return super().schedule(*args, **kwargs)


async def check_the_quota(request, call_next):
    if request.query_params.get("handler") == "blocks":
        reads_a_socket(None)
    while request.query_params.get("handler") == "awaits" and not GO_ON.exists():
        await asyncio.sleep(0.2)
    return await call_next(request)
