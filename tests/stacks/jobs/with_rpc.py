"""with_rpc.py WAY... [healthy]. Rank 0 is a parameter server, and each other rank calls it in one way.

At step 2 the handler waits for a gradient that nobody sends. In the healthy twin it computes for a while. The last rank
has nothing to do, and like the server waits in `rpc.shutdown()`.
"""

import os
import sys
import tempfile
import threading
import time

import torch
import torch.distributed.rpc as rpc

WAYS = [word for word in sys.argv[1:] if word != "healthy"]
HEALTHY = "healthy" in sys.argv
WORK_S = float(os.environ.get("WORK_S", 7))
gradients = threading.Condition()


def push(step):
    end = time.monotonic() + WORK_S
    while step == 2 and HEALTHY and time.monotonic() < end:
        sum(range(1000))
    with gradients:
        gradients.wait_for(lambda: step != 2 or HEALTHY)  # <- stuck
    return step


@rpc.functions.async_execution
def push_in_a_batch(step):
    result = torch.futures.Future()
    if step != 2 or HEALTHY:
        threading.Thread(target=lambda: result.set_result(push(step))).start()
    return result


def relay(step):
    return rpc.rpc_sync("worker0", push, (step,))


class Server:
    def push(self, step):
        return push(step)


def ask(way, step):
    if way == "sync":
        return rpc.rpc_sync("worker0", push, (step,))
    if way == "future":
        return rpc.rpc_async("worker0", push, (step,)).wait()
    if way == "futures":
        return torch.futures.wait_all([rpc.rpc_async("worker0", push, (step,))])
    if way == "to_here":
        return rpc.remote("worker0", push, (step,)).to_here()
    if way == "proxy":
        return rpc.remote("worker0", Server).rpc_sync().push(step)
    if way == "relayed":
        return rpc.rpc_sync(f"worker{len(WAYS) + 1}", relay, (step,))
    if way == "batched":
        return rpc.rpc_sync("worker0", push_in_a_batch, (step,))  # <- batched
    if way == "naps":
        for _ in range(8):
            rpc.rpc_sync("worker0", time.sleep, (0.5,))
        return None
    assert way == "forgotten"
    return rpc.rpc_async("worker0", push, (step,))


def work(rank, store):
    transports = None if "SHARED_MEMORY" in os.environ else ["uv"]  # By default each worker spins on a core.
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{store}", rpc_timeout=3600, _transports=transports)
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=len(WAYS) + 2, rpc_backend_options=options)
    if 0 < rank <= len(WAYS):
        for step in range(3):
            print("asking", flush=True)
            ask(WAYS[rank - 1], step)
    rpc.shutdown()


os.environ["TP_SOCKET_IFNAME"] = "lo"
torch.multiprocessing.start_processes(work, (f"{tempfile.mkdtemp()}/store",), len(WAYS) + 2, start_method="fork")
