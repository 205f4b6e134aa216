"""ranked_server.py KIND [WORD...]. Rank 0 runs a server of idle_server.py, and passes each request to the other ranks.

| Word | Effect |
|---|---|
| tensor, recv | How a request is passed on. The default is `broadcast_object_list` |
| queued, aside, apart | Handlers put requests on a queue: for the main thread, for another, or from another process |
| nccl | The backend. The default is gloo |
| impatient | Collectives time out after 15 s |

/stuck blocks rank 0 before it has passed the request on, and /midway after. /worker_blocks, /worker_dies and
/worker_works trouble the last rank. With /forgets, rank 0 answers without the second half of its message.
"""

import datetime
import multiprocessing
import os
import queue
import sys
import threading
import time

import idle_server
import torch
import torch.distributed as dist

KIND, *WORDS = sys.argv[1:]
PATHS = ["ok", "stuck", "midway", "worker_blocks", "worker_dies", "worker_works", "forgets"]
DEVICE = f"cuda:{os.environ['RANK']}" if "nccl" in WORDS else "cpu"
ONE_AT_A_TIME = threading.Lock()


def pass_on(path):
    number = torch.tensor([PATHS.index(path)]).to(DEVICE)
    if "recv" in WORDS:
        dist.send(number, 1)
    elif "tensor" in WORDS:
        dist.broadcast(number, 0)
    else:
        dist.broadcast_object_list([path], 0)


def next_request():
    number = torch.tensor([0]).to(DEVICE)
    rank = dist.get_rank()
    if "recv" in WORDS:
        dist.recv(number, rank - 1)
        if rank + 1 < dist.get_world_size():
            dist.send(number, rank + 1)
    elif "tensor" in WORDS:
        dist.broadcast(number, 0)
    else:
        message = [None]
        dist.broadcast_object_list(message, 0)  # <- next
        return message[0]
    return PATHS[number.item()]


def compute():
    scores = torch.tensor([1.0]).to(DEVICE)
    dist.all_reduce(scores)
    return scores.item()


def lead(path):
    with ONE_AT_A_TIME:
        if path == "stuck":
            threading.Event().wait()  # <- stuck
        pass_on(path)
        if path == "forgets":
            return "ok"
        dist.broadcast(torch.tensor([1, 2]).to(DEVICE), 0)
        if path == "midway":
            threading.Event().wait()  # <- midway
        compute()
    return "ok"


def trouble(path):
    if path == "worker_blocks":
        threading.Event().wait()  # <- worker_blocks
    if path == "worker_dies":
        os._exit(3)
    end = time.monotonic() + 8
    while path == "worker_works" and time.monotonic() < end:
        sum(range(10_000))


def follow():
    while True:
        path = next_request()
        if path is None:
            break
        dist.broadcast(torch.tensor([0, 0]).to(DEVICE), 0)  # <- forgets
        if dist.get_rank() == dist.get_world_size() - 1:
            trouble(path)
        compute()


def take_from(requests, answers):
    while True:
        path = requests.get()
        answers.put(lead(path))


def serve():
    serve_requests = getattr(idle_server, f"serve_{KIND}")
    if not {"queued", "aside", "apart"}.intersection(WORDS):
        idle_server.answer = lead
        serve_requests()
        return
    context = multiprocessing.get_context("fork")
    make_queue = context.Queue if "apart" in WORDS else queue.Queue
    requests, answers = make_queue(), make_queue()

    def hand_over(path):
        requests.put(path)
        return answers.get()

    idle_server.answer = hand_over
    if "aside" in WORDS:
        threading.Thread(target=take_from, args=(requests, answers), daemon=True).start()
        serve_requests()
    else:
        (context.Process if "apart" in WORDS else threading.Thread)(target=serve_requests, daemon=True).start()
        take_from(requests, answers)


if "nccl" in WORDS:
    torch.cuda.set_device(DEVICE)
limit = {"timeout": datetime.timedelta(seconds=15)} if "impatient" in WORDS else {}
dist.init_process_group("nccl" if "nccl" in WORDS else "gloo", **limit)
compute()
if dist.get_rank() == 0:
    serve()
else:
    follow()
