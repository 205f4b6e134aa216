"""The part of `whyhang doctor` that needs torch, run by the job's interpreter: Python 3.6+, torch 1.3+.

The hyphen in its name keeps it from being imported. Its one argument is a task in JSON, and it answers in marked lines.
"""

import datetime
import json
import os
import platform
import resource
import signal
import sys
import threading
import time
import traceback
from typing import Any, Callable  # noqa: UP035

MARK = "whyhang-doctor: "
FOR_EVER = datetime.timedelta(hours=24)
"""The time-out that torch is given. The deadline is the doctor's, so that a hang is not mistaken for a failure."""
SIZES = (1, 1 << 14, 1 << 22)
"""How many numbers each all_reduce sums. NCCL picks another protocol for each size."""


def say(**facts: Any) -> None:
    os.write(1, ("\n" + MARK + json.dumps(facts) + "\n").encode())


def describe(task: Any) -> None:
    say(versions={"python": platform.python_version()})
    import torch
    import torch.distributed as dist

    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for name in ("cuda", "hip"):
        if getattr(torch.version, name, None):
            versions[name] = getattr(torch.version, name)
    classes = {"gloo": "ProcessGroupGloo", "nccl": "ProcessGroupNCCL"}
    backends = [name for name in classes if hasattr(dist, classes[name])]
    if "nccl" in backends:
        import torch.cuda.nccl

        number = torch.cuda.nccl.version()
        if isinstance(number, int):  # Before torch 1.10: 2708 is 2.7.8, and 21003 is 2.10.3.
            major, rest = divmod(number, 10000 if number >= 10000 else 1000)
            number = (major, *divmod(rest, 100))
        versions["nccl"] = ".".join(str(part) for part in number[:3])
    say(versions=versions, backends=backends)
    if "cuda" in versions or "hip" in versions:
        try:
            torch.cuda.init()
            say(devices=torch.cuda.device_count())
        except (RuntimeError, AssertionError) as error:
            say(cuda_error=str(error))


def connect(host: str, port: int, serve: bool = False) -> Any:
    import torch.distributed as dist

    try:
        return dist.TCPStore(host, port, is_master=serve, timeout=FOR_EVER, wait_for_workers=False)
    except TypeError:  # An older torch, whose server waits for as many clients as it is told of.
        return dist.TCPStore(host, port, 1, serve)


def wait_until(condition: Callable[[], bool], deadline: float = float("inf")) -> bool:
    pause_s = 0.005
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.5, 0.5)
    return True


def relay(task: Any) -> None:
    """Carry messages between the doctors of several nodes, through the store that the job itself would use."""
    store = connect(task["host"], task["port"], task["serve"])
    say(stage="connected")

    def is_set(key: str) -> Callable[[], bool]:
        return lambda: bool(store.add(key + "/set", 0))

    for line in sys.stdin:
        request = json.loads(line)
        for key, value in request["put"].items():
            store.set(key, value)
            store.add(key + "/set", 1)
        deadline = time.monotonic() + request["wait_s"]
        say(values=[store.get(key).decode() if wait_until(is_set(key), deadline) else None for key in request["get"]])


def all_reduce(task: Any) -> None:
    import torch
    import torch.distributed as dist

    rank = task["rank"]
    size = task["size"]
    shared = connect(*task["address"]) if task["address"] else dist.FileStore(task["file"], size)
    store = dist.PrefixStore(task["name"], shared)

    def meet(name: str) -> None:
        store.add(name, 1)
        wait_until(lambda: bool(store.add(name, 0) >= size))

    meet("imported")
    say(stage="while setting up")
    device = torch.device("cpu")
    if task["trial"] == "nccl":
        device = torch.device("cuda", task["devices"][0])
        torch.cuda.set_device(device)
    dist.init_process_group(task["trial"], store=store, rank=rank, world_size=size, timeout=FOR_EVER)
    say(stage="in all_reduce")
    for count in SIZES:
        # Small whole numbers, whose sum is exact in any order.
        pattern = (torch.arange(count) % 13).float()
        tensor = (pattern + (rank % 7 + 1)).to(device)
        dist.all_reduce(tensor)
        if not torch.equal(tensor.cpu(), pattern * size + sum(other % 7 + 1 for other in range(size))):
            raise RuntimeError(f"all_reduce of {count} numbers gave a wrong sum")
    meet("summed")  # A rank that left now could break the connection of one that is still reading.


def replicate(task: Any) -> None:
    import torch

    say(stage="while setting up")
    devices = task["devices"]
    model = torch.nn.Linear(2048, 2048).cuda(devices[0])
    say(stage="in the broadcast")
    copies = torch.nn.parallel.replicate(model, devices)
    for place, copy in enumerate(copies):
        torch.cuda.synchronize(devices[place])
        if not torch.equal(copy.weight.detach().cpu(), model.weight.detach().cpu()):
            raise RuntimeError(f"the copy on cuda:{devices[place]} differs from the original")


def leave_with_the_doctor() -> None:
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    task = json.loads(sys.argv[1])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.alarm(task["limit_s"])
    if task["trial"] != "relay":
        threading.Thread(target=leave_with_the_doctor, daemon=True).start()
    try:
        actions = {"describe": describe, "relay": relay, "replicate": replicate}
        action = actions.get(task["trial"], all_reduce)
        action(task)
        say(stage="done")
    except Exception as error:
        say(error="".join(traceback.format_exception_only(type(error), error))[:4000])
    os._exit(0)  # Tearing a group down can hang too, and is not what is on trial.


if __name__ == "__main__":
    main()
