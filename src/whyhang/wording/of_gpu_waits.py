"""Hosts that wait for their GPUs, and GPUs that do not get to a collective."""

from whyhang.wording.steps import GET_INSIDE, TRACK_STARTS
from whyhang.wording.templates import Words

WORDS = {
    "blocked_on_own_gpu": Words(
        "{Ranks:is/are} blocked on earlier work of {ranks:=its GPU/their GPUs}, and never issued the {call:op}."
    ),
    "waits_for_gpu": Words(
        shows="{Crowd:waits/wait} for the GPU at {stack}. No collective of torch's is seen unfinished there."
    ),
    "never_began": Words(
        "{Ranks:has/have} issued the {call:op}, but {ranks:=its GPU/their GPUs} never began it: earlier work there "
        "does not end. It has begun on {others}."
    ),
    "none_began": Words(
        "Every member has issued the same {call:op}, and no GPU has begun it: earlier work does not end on any of them."
    ),
    "find_the_kernel": Words(
        tries="Rerun with CUDA_LAUNCH_BLOCKING=1, so that [{ranks:stops/stop}|each rank stops] at the launch that does "
        "not end. It may be a kernel that loops, or a library's own call of NCCL.\n"
        "Look for Xid lines in `dmesg`[ on {hosts}]."
    ),
    "shared_gpu": Words(
        "{Ranks} both use GPU {number}.",
        tries="Keep each rank to a GPU of its own: a collective that waits on a GPU can hold up another process's work "
        "there. Look for `replicate`, DataParallel, or a tensor that is moved to another rank's device.",
    ),
    "link_or_kernel": Words(
        "[{Ranks} have all issued|Every member has issued] the same {call:op}, and nothing moves. Either a link "
        "delivers nothing, or one GPU is stuck in an earlier kernel and has not begun it.",
        tries=TRACK_STARTS,
    ),
    "order_unknown": Words(
        "{Ranks} each issued a {call:op} before the other half of their exchange. Unless they did so in one batch, "
        "they wait for each other. The dumps have no stacks, which would show that.",
        tries="Pair each send with a recv: let every other rank receive first, or use `batch_isend_irecv`.",
    ),
    "transfer_or_kernel": Words(
        "The send and the recv between {ranks} are both issued, and nothing moves. Either the link delivers nothing, "
        "or one GPU is stuck in an earlier kernel and has not begun its half.",
        tries=TRACK_STARTS,
    ),
    "hosts_apart": Words(
        "[{Ranks:waits/wait} in another place than all the others.|The ranks wait in different places.] A host runs "
        "ahead of its GPU, so these lines do not show which collective is unfinished.",
        tries=f"{GET_INSIDE}, to compare the calls of every group and find the first that differs.",
    ),
    "may_be_spinning": Words(
        tries="A host that waits for its GPU spins, and looks the same. Native frames tell them apart, at the price of "
        "a short pause: `whyhang attach --native {pids:first}`."
    ),
}
