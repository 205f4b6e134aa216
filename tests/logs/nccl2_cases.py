"""Made-up logs in the words of `nccl2`, the NCCL backend of torch 2.15 and 2.16."""

from logs.writers import IN_ALL_REDUCE, Case, each, rank_traceback, steps, torchrun

LINKS = ("NCCL_P2P_DISABLE", "points at the links")
TIMED_OUT = "Watchdog caught collective operation timeout: NCCL operation timed out"


def line(rank, text, member=None, group=0):
    member = rank if member is None else member
    return f"[rank{rank}]:[E712 09:30:01.123456789 WorkNCCL.cpp:379] [TC][rank={member}][name={group}] {text}\n"


def abort(rank, reason="timeout - timeout watchdog detected operation timeout", member=None, group=0):
    member = rank if member is None else member
    return line(rank, f"Aborting process on rank {member} due to {reason}", member, group)


def timeout(rank, member=None, group=0):
    first = line(rank, "Operation timed out after 600314 ms", member, group)
    return first + abort(rank, member=member, group=group)


def async_error(rank, reason):
    first = line(rank, f"nccl hit async error on rank {rank}: {reason}")
    return first + abort(rank, f"error - nccl hit async error: {reason}")


def raised(rank, message):
    return rank_traceback(rank, IN_ALL_REDUCE, message)


CASES = {
    "nccl2: one gap": Case(
        steps(1, 5) + each(timeout, (0, 2)) + torchrun(0, -6, (1, 2)), "hung", "rank_stuck", (1,), "10 min"
    ),
    "nccl2: one gap, and no launcher": Case(
        steps(1, 5) + each(timeout, (0, 2)), "hung", "rank_stuck", (1,), "alone reports no timeout"
    ),
    "nccl2: only the aborts were pasted": Case(
        each(abort, (0, 1, 3)), "hung", "rank_stuck", (2,), "alone reports no timeout"
    ),
    "nccl2: every rank times out": Case(
        each(timeout, range(3)) + torchrun(0, -6, (1, 2)), "hung", "unknown", (), "Flight Recorder", LINKS
    ),
    "nccl2: the hosts run on after the abort": Case(
        steps(1, 5) + each(timeout, range(3)) + steps(6, 12) + "Training finished\n" + torchrun(0, -6, (1, 2)),
        "hung",
        "unknown",
        mentions="step 5",
    ),
    "nccl2: a gap among different groups": Case(
        timeout(0) + timeout(1, group=1) + timeout(3, member=0, group=2) + torchrun(0, -6, (1, 2, 3)),
        "hung",
        "unknown",
        mentions="cannot say of whom",
    ),
    "nccl2: every rank times out in two groups": Case(
        each(timeout, range(3), group=1) + each(timeout, range(3), group=2) + torchrun(0, -6, (1, 2)),
        "hung",
        "unknown",
        mentions="different groups",
    ),
    "nccl2: a rank within a group is no global rank": Case(
        timeout(0, 0, 5) + timeout(2, 1, 5) + timeout(3, 2, 5) + torchrun(0, -6, (1, 2, 3)),
        "hung",
        "rank_stuck",
        (1,),
        "Ranks 0,2,3",
    ),
    "nccl2: a blocking wait raises": Case(
        each(raised, (0, 2), f"torch.distributed.DistBackendError: {TIMED_OUT}"),
        "hung",
        "rank_stuck",
        (1,),
        "all_reduce",
    ),
    "nccl2: the next call raises": Case(
        each(raised, (0, 2), "RuntimeError: NCCL operation timed out"), "hung", "rank_stuck", (1,), "all_reduce"
    ),
    "nccl2: an error of NCCL's": Case(
        async_error(1, "unhandled system error (run with NCCL_DEBUG=INFO for details)") + torchrun(1, -6, (0, 2)),
        "failed",
        "transport",
        mentions="unhandled system error",
    ),
    "nccl2: a peer is gone": Case(
        async_error(1, "remote process exited or there was a network error") + torchrun(1, -6, (0, 2)),
        "failed",
        "rank_died",
        mentions="lost the connection",
    ),
}
