"""Evidence of a node whose ranks all wait in one collective."""

import random

from whyhang.model.code import Frame
from whyhang.model.evidence import Evidence, Machine, Stall
from whyhang.model.history import Call, GroupLog, History, Pending, pack_calls
from whyhang.model.process import Activity, Process, Rendezvous, Syscall, Thread

_IN_TORCH = "/env/site-packages/torch/distributed/distributed_c10d.py"
STILL = Activity(1.0, still_for_s=5.0)


def waiting(rank, world_size, host, op="all_reduce", noise=0):
    """`noise` is a number of earlier calls that do not compress."""
    dice = random.Random(rank)
    stack = (Frame(_IN_TORCH, 10, op), Frame("/proj/train.py", 20 if op == "all_reduce" else 30, "main"))
    earlier = [
        Call("broadcast", (1,), "int64", (Frame(f"/proj/{dice.randbytes(20).hex()}.py", 1, "f"),)) for _ in range(noise)
    ]
    call, seq = Call(op, (4,), "float32", stack), noise + 1
    log = GroupLog("0", None, f"0-{world_size - 1}", "gloo", seq, seq - 1, pack_calls(range(seq)))
    return Process(
        rank,
        world_size,
        host,
        100 + rank,
        state="alive",
        probed=True,
        rendezvous=Rendezvous("tcp://n0:29500", False, True),
        threads=(Thread(stack, main=True, ident=1, activity=STILL, syscall=Syscall("futex")),),
        history=History("flight_recorder", (*earlier, call), (log,), (Pending("0", call, seq, thread=1, age_s=6.0),)),
    )


def node(name, ranks, world_size, odd=(), taken_at=1000.0, noise=0, **more):
    processes = (waiting(rank, world_size, name, "barrier" if rank in odd else "all_reduce", noise) for rank in ranks)
    stall = Stall(6.0, 4, 120.0, watched_for_s=5.0)
    return Evidence("run", tuple(processes), (Machine(name),), taken_at=taken_at, stall=stall, node=name, **more)
