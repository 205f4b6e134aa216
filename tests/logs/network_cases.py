"""Made-up logs of failed starts, and of NCCL's own lines."""

from logs.writers import (
    C10D,
    DONE,
    GAI,
    IN_BARRIER,
    MAIN,
    NOISE,
    SITE,
    Case,
    calls,
    each,
    init,
    nccl,
    rank_traceback,
    steps,
    store_wait,
    timeout,
    traceback,
    warn,
)

IN_INIT = [MAIN, (C10D, 900, "init_process_group"), (SITE + "torch/distributed/rendezvous.py", 170, "_create_store")]


def _store_error(message):
    return traceback(IN_INIT, f"torch.distributed.DistStoreError: {message}")


def _ras(ahead, behind):
    size = ahead + len(behind)
    return (
        f"Group Comms Nodes Ranks Ranks Ranks Status Errors\n0 1 1 {size} {size} {size} RUNNING MISMATCH\n"
        f"#0-0 (ab12) MISMATCH\n  Communicator ranks have different AllReduce operation counts\n"
        f"  {ahead} ranks have launched up to operation 31\n  {len(behind)} ranks have launched up to operation 30\n"
    ) + "".join(f"  Rank {r} -- GPU {r} managed by process {800 + r} on node 192.0.2.4\n" for r in behind)


START_UP = {
    "no network": Case(
        traceback(IN_INIT, "RuntimeError: Network is unreachable"), "failed", "rendezvous", (), "Network is unreachable"
    ),
    "too few at the store": Case(store_wait(0, 8, 1) * 3, "hung", "rendezvous", (), "1 of 8"),
    "all but one at the store": Case(each(store_wait, (0, 1, 3), 4, 3), "hung", "rendezvous", (2,), "All but rank 2"),
    "too many at the store": Case(store_wait(0, 4, 8) * 3, "hung", "rendezvous", (), "stale"),
    "too few clients": Case(
        _store_error("Timed out after 901 seconds waiting for clients. 1/3 clients joined."),
        "hung",
        "rendezvous",
        (),
        "1/3",
    ),
    "no server": Case(
        _store_error("The client socket has timed out after 900s while trying to connect to (gpu-a, 29500)."),
        "hung",
        "rendezvous",
        (),
        "29500",
    ),
    "an unknown name": Case(GAI * 4, "hung", "rendezvous", (), "Name or service not known"),
    "a port in use": Case(
        traceback(IN_INIT, "RuntimeError: Address already in use"), "failed", "rendezvous", (), "already in use"
    ),
    "one member of two": Case(
        "Initializing distributed: GLOBAL_RANK: 0, MEMBER: 1/2\n", "hung", "rendezvous", (), "srun"
    ),
    "interrupted at start-up": Case(traceback(IN_INIT, "KeyboardInterrupt"), "hung", "rendezvous", (), "MASTER_ADDR"),
    "no unique id": Case(
        rank_traceback(
            3,
            IN_BARRIER,
            "torch.distributed.DistBackendError: [3] is setting up NCCL communicator and retrieving ncclUniqueId from"
            " [0] via c10d key-value store by key '0', but store->get('0') got error: Socket Timeout",
        ),
        "hung",
        "rendezvous",
        (),
        "ncclUniqueId",
    ),
}
NCCL = {
    "a Docker bridge": Case(
        warn(0, "Connect to 172.17.0.1<4100> failed : Connection refused"), "failed", "transport", (), "docker0"
    ),
    "no shared memory": Case(
        warn(0, "Call to posix_fallocate failed : No space left on device")
        + traceback(IN_BARRIER, "RuntimeError: NCCL error in: ProcessGroupNCCL.cpp:825, unhandled system error"),
        "failed",
        "transport",
        (),
        "shm-size",
    ),
    "an old completion error": Case(
        warn(0, "NET/IB : Got completion with error 12, opcode 1, len 0, vendor err 129"),
        "failed",
        "transport",
        (),
        "129",
    ),
    "a port error is the writer's": Case(
        init(5, 8) + warn(5, "NET/IB : mlx5_0:1 Got async event : port error"), "failed", "transport", (5,), "gpu-a"
    ),
    "initialised, then nothing": Case(NOISE, "unknown", "unknown", (), "initialised without an error"),
    "one never initialises": Case(each(init, (0, 1, 3), 4, "Init START"), "unknown", "unknown", (), "rank 2"),
    "calls of another size": Case(
        each(init, range(3), 3) + each(calls, (0, 2), [8, 8, 8]) + calls(1, [8, 8, 3]),
        "hung",
        "collective_mismatch",
        (1,),
        "count 3",
    ),
    "calls that agree": Case(
        each(init, range(3), 3) + each(calls, range(3), [8, 4]),
        "unknown",
        "unknown",
        (),
        "initialised without an error",
    ),
    "calls with no start-up lines": Case(
        each(calls, (0, 2), [8, 8, 8]) + calls(1, [8, 8, 3]), "hung", "collective_mismatch", (), "process 801"
    ),
    "one is a call behind": Case(
        each(init, range(3), 3) + each(calls, (0, 2), [8, 8, 8]) + calls(1, [8, 8]),
        "unknown",
        "rank_stuck",
        (1,),
        "never issued the",
    ),
    "no route": Case(
        warn(0, "socketPollConnect: Connect to 192.0.2.4<4100> returned 113(No route to host) errno 115"),
        "failed",
        "transport",
        (),
        "No route",
    ),
    "retries, then nothing": Case(
        nccl(0, "NCCL INFO Call to connect returned Connection refused, retrying") * 3,
        "hung",
        "transport",
        (),
        "keeps trying to connect",
    ),
    "retries that succeed": Case(
        nccl(0, "NCCL INFO Call to connect returned Connection refused, retrying") + NOISE + steps(1, 9) + DONE,
        "healthy",
    ),
    "a rank twice": Case(
        warn(0, "Bootstrap Root : rank 1 of 8 ranks has already checked in"),
        "failed",
        "rendezvous",
        (),
        "claim the same rank",
    ),
    "only the first lines": Case(
        nccl(0, "NCCL INFO Bootstrap : Using eth0:192.0.2.4<0>"), "unknown", "unknown", (), "before any `Init COMPLETE`"
    ),
    "a screenshot's letters": Case(
        init(5, 8).replace("nccl", "ncc1").replace("nranks", "nranlks")
        + warn(5, "NET/IB : Got async event : port error"),
        "failed",
        "transport",
        (5,),
        "port error",
    ),
    "a warning from a late buffer": Case(
        timeout(1)
        + nccl(1, "NCCL INFO Bootstrap : Using eth0:192.0.2.4<0>")
        + warn(1, "Connect to 172.17.0.1<4100> failed : Connection timed out"),
        "hung",
        "transport",
        (),
        "cannot connect",
    ),
    "RAS finds one rank behind": Case(_ras(3, [1]), "hung", "rank_stuck", (1,), "stopped at AllReduce"),
    "RAS catches a running job": Case(_ras(6, [0, 3]), "unknown", "rank_stuck", (0, 3), "stopped at AllReduce"),
}
# The wordings of NCCL 2.23 to 2.30.7.
RECENT = {
    name: Case(warn(0, line), "failed", cause, (), mentions)
    for name, (line, cause, mentions) in {
        "one GPU twice, 2.30.3": (
            "Multiple ranks detected using the same GPU on this node.",
            "rendezvous",
            "set_device",
        ),
        "one GPU twice, 2.30.7": ("Multiple Ranks are using the same GPU/Partition.", "rendezvous", "set_device"),
        "a fatal adapter": ("NET/IB : mlx5_0:1 async fatal event: local catastrophic error", "transport", "adapter"),
        "a fatal queue": (
            "NET/IB : mlx5_0:1 async fatal event on QP (0x7f00): access error",
            "transport",
            "either end",
        ),
        "a missing segment": (
            "Error while attaching to shared memory segment /dev/shm/nccl-ab (size 0), error: No such file (2)",
            "transport",
            "RemoveIPC",
        ),
        "no NVLS": (
            "Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2097152",
            "transport",
            "NVLS_ENABLE=0",
        ),
        "a peer that reset its connection": (
            "Net : Call to recv failed : Connection reset by peer",
            "rank_died",
            "lost the connection",
        ),
        "a peer that stopped answering": (
            "ncclOsSocketProgressOpt: Call to recv from 192.0.2.4<4410> failed : Connection timed out",
            "rank_died",
            "peer at 192.0.2.4",
        ),
    }.items()
} | {
    "an all_to_all against an all_reduce": Case(
        each(init, range(3), 3)
        + each(calls, (0, 2), [8, 8])
        + "AlltoAll".join(calls(1, [8, 8]).rsplit("AllReduce", 1)),
        "hung",
        "collective_mismatch",
        (1,),
        "AlltoAll",
    )
}

CASES = RECENT | START_UP | NCCL
