"""Made-up logs that look like a fault of the links, and the lines that tell whether it is one."""

from logs.writers import DONE, Case, each, header, init, nccl, steps, timeout, torchrun, warn

TORCH = (2, 14)
ENDED = torchrun(0, -6, (1, 2))
LINKS = ("NCCL_P2P_DISABLE", "points at the links")
NO_NVLS = "Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2097152 : CUDA error 1 'invalid argument'."
NO_QUEUE_PAIR = "Call to ibv_modify_qp failed with 110 Connection timed out, on dev mlx5_0:1, curr state INIT"
SURVIVED = {
    "NVLS": f"{NO_NVLS} Proceeding without NVLS support.",
    "a queue pair": f"{NO_QUEUE_PAIR}, retrying 1/35 after 100 msec of sleep",
    "a CUDA error": "init.cc:210 Cuda failure 'invalid argument'",
}


def timeouts(ranks, **options):
    return each(timeout, ranks, torch=TORCH, **options)


def refused(rank):
    text = f"memory allocation failed with OOM on device {rank} while trying to allocate 4194304 bytes (free: 9)."
    return f"{header(rank).replace('[E', '[W')}{text}\n"


def survived(text):
    return nccl(0, f"NCCL INFO {text}") + each(init, range(3), 3)


RANK_2_DIFFERS = timeouts((0, 1)) + timeouts([2], numel=1) + ENDED

CASES = {
    "one GPU never began the call": Case(
        timeouts((0, 2), started=77) + timeouts([1], started=76) + ENDED,
        "hung",
        "rank_stuck",
        (1,),
        "its GPU never began it",
        LINKS,
    ),
    "no GPU began the call": Case(
        timeouts(range(3), started=76) + ENDED, "hung", "unknown", (), "CUDA_LAUNCH_BLOCKING", LINKS
    ),
    "every GPU began the call": Case(
        timeouts(range(3), started=77) + ENDED, "hung", "transport", (), "points at the links", ("ENABLE_TIMING",)
    ),
    "starts are not tracked": Case(
        timeouts(range(3)) + ENDED, "hung", "transport", (), "TORCH_NCCL_ENABLE_TIMING=1", ("arrived", "no rank")
    ),
    "starts are tracked on some ranks only": Case(
        timeouts((0, 2), started=77) + timeouts([1]) + ENDED, "hung", "transport", (), "stuck in an earlier kernel"
    ),
    "every rank sends": Case(timeouts(range(3), op="SEND") + ENDED, "hung", "group_cycle", (), "in a send", LINKS),
    "every rank receives": Case(timeouts(range(3), op="RECV") + ENDED, "hung", "group_cycle", (), "in a recv", LINKS),
    "a batch beside a call of another size": Case(
        timeouts([0], op="COALESCED", numel=96) + timeouts((1, 2), op="_ALLGATHER_BASE") + ENDED,
        "hung",
        "collective_mismatch",
        (),
        "COALESCED 77, _ALLGATHER_BASE 77",
        LINKS,
    ),
    "batches of different sizes": Case(
        timeouts([0], op="COALESCED", numel=96) + timeouts((1, 2), op="COALESCED") + ENDED,
        "hung",
        "unknown",
        (),
        "different sizes",
        LINKS,
    ),
    "one number in two groups": Case(
        timeouts((0, 1), group=1) + timeouts([2], group=2) + ENDED, "hung", "unknown", (), "different groups", LINKS
    ),
    **{
        f"every rank times out at one number in two groups, on torch 2.{minor}": Case(
            each(timeout, range(3), torch=(2, minor), group=1)
            + each(timeout, range(3), numel=64, torch=(2, minor), group=2)
            + ENDED,
            "hung",
            "unknown",
            (),
            "different groups",
            LINKS,
        )
        for minor in (6, 14)
    },
    "the headline gives the sizes": Case(
        RANK_2_DIFFERS, "hung", "collective_mismatch", (2,), "all_reduce [1], where ranks 0,1 called all_reduce [4096]"
    ),
    # The allocator's warning.
    "the suspect ran out of memory": Case(
        steps(1, 5) + refused(2) + RANK_2_DIFFERS, "hung", "collective_mismatch", (2,), "rank 2 also ran out of memory"
    ),
    "the suspect ran out of memory on the second try too": Case(
        steps(1, 5) + refused(2) * 2 + RANK_2_DIFFERS, "hung", "swallowed_exception", (2,), "out-of-memory error"
    ),
    "a bystander ran out of memory": Case(
        steps(1, 5) + refused(0) + RANK_2_DIFFERS, "hung", "collective_mismatch", (2,), "4096", ("out of memory",)
    ),
    "the suspect ran out of memory long ago": Case(
        refused(2) + steps(1, 5) + RANK_2_DIFFERS, "hung", "collective_mismatch", (2,), "4096", ("out of memory",)
    ),
    "a failed allocation names no culprit": Case(
        steps(1, 5) + refused(1) + timeouts((0, 1), group=1) + timeouts([2], group=2) + ENDED,
        "hung",
        "unknown",
        mentions="may be harmless",
    ),
    "the log ends with an allocation that failed twice": Case(
        steps(1, 5) + refused(1) * 2, "unknown", "swallowed_exception", (), "rank 1 runs out of memory"
    ),
    "the log ends with an allocation that failed once": Case(
        steps(1, 5) + refused(1), "unknown", "unknown", (), "advances until its log ends"
    ),
    "a failed allocation in a job that finishes": Case(steps(1, 5) + refused(1) + DONE, "healthy"),
    # NCCL's INFO lines about failures that it gets over.
    **{
        f"NCCL gets over {name}": Case(survived(text), "unknown", "unknown", (), "NCCL initialised without an error")
        for name, text in SURVIVED.items()
    },
    **{
        f"NCCL gets over {name}, and a rank is late": Case(
            survived(text) + timeouts((0, 2)), "hung", "rank_stuck", (1,), "alone reports no timeout"
        )
        for name, text in SURVIVED.items()
    },
    "NCCL gives up on a queue pair": Case(
        nccl(0, f"NCCL INFO {SURVIVED['a queue pair']}") + warn(0, NO_QUEUE_PAIR),
        "failed",
        "transport",
        mentions="NCCL WARN Call to ibv_modify_qp",
    ),
}
