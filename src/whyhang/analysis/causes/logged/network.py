"""Ranks that cannot find each other at start-up, and links that fail later."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from whyhang.analysis.causes.logged.facts import ALL_LOGS, TAKE_STACKS, Claim, Log, number, ranks_of, who
from whyhang.analysis.causes.machine import cite
from whyhang.model.diagnosis import Cause, Finding, Verdict
from whyhang.model.evidence import Event

_INTERFACE = "Name the interface that joins the nodes, as in NCCL_SOCKET_IFNAME=eth0, and check the firewall."
_SAME_JOB = "Check that every node was started, with the same MASTER_ADDR, MASTER_PORT and world size."
_FABRIC = (
    "Test the fabric between the two hosts with `ibstat` and `ib_write_bw`; on RoCE, check NCCL_IB_GID_INDEX.",
    "Check that the peer was still alive. NCCL_IB_DISABLE=1 rules InfiniBand out; NCCL_IB_TIMEOUT=22 waits longer.",
)
# Most specific first: one fault often prints several of these.
_WARNINGS: dict[str, tuple[Cause, str, tuple[str, ...]]] = {
    "nccl_duplicate": (
        "rendezvous",
        "Two ranks use the same GPU.",
        ("Call torch.cuda.set_device(local_rank) before the first collective, and start no more ranks than GPUs.",),
    ),
    "nccl_rank_twice": (
        "rendezvous",
        "Two processes claim the same rank.",
        ("Give each node its own node rank, and start each rank once: by srun or by a launcher, not by both.",),
    ),
    "nccl_shm": (
        "transport",
        "NCCL cannot get shared memory: /dev/shm is too small or full.",
        (
            "Give the container more: --shm-size=1g or --ipc=host; in Kubernetes, a Memory emptyDir at /dev/shm.",
            "NCCL_SHM_DISABLE=1 avoids it, at some cost in speed.",
        ),
    ),
    "nccl_shm_missing": (
        "transport",
        "NCCL cannot attach to a peer's shared memory: the segment is not in /dev/shm.",
        (
            "Let the ranks of a node share one /dev/shm (--ipc=host), and set RemoveIPC=no in logind.conf.",
            "Check that the peer was still alive. NCCL_SHM_DISABLE=1 avoids shared memory, at some cost in speed.",
        ),
    ),
    "nccl_nvls": (
        "transport",
        "NCCL cannot set up NVLink SHARP (NVLS), which points at the Fabric Manager or the NVSwitches.",
        ("NCCL_NVLS_ENABLE=0 runs without it. Have the node's Fabric Manager checked and restarted.",),
    ),
    "ib_queue": ("transport", "An InfiniBand queue had a fatal error. The fault may be at either end.", _FABRIC),
    "nccl_memlock": (
        "transport",
        "NCCL cannot register memory for InfiniBand, mostly because the limit on locked memory is low.",
        ("Raise it: `ulimit -l unlimited`, or --ulimit memlock=-1 in Docker.",),
    ),
    "nccl_interface": ("transport", "NCCL finds no network interface to use.", (_INTERFACE,)),
    "nccl_verbs": ("transport", "NCCL cannot set up an InfiniBand connection.", _FABRIC),
}
_DOCKER_BRIDGE = re.compile(r"172\.1[78]\.0\.")
_RETRIES_EXCEEDED = 12


def nccl_warnings(log: Log) -> Iterator[Claim]:
    # Where even NCCL's start-up lines follow the time-outs, its output was buffered and the order says nothing.
    time_outs = log.not_before(log.of("timeout"), log.of("link", "version"))

    def before_time_outs(kind: str) -> list[Event]:
        return log.not_after(log.of(kind), time_outs)

    if events := before_time_outs("ib_event"):
        hosts = sorted({event.host for event in events if event.host})
        summary = (
            f"The InfiniBand adapter of {', '.join(hosts[:4]) or 'a host'} reports a {events[0].values.get('what')}."
        )
        step = "Check that host's adapter, cable and switch port (`ibstat`, `dmesg -T`), and run without it meanwhile."
        ranks = ranks_of(events)
        yield Claim("failed", Finding("transport", "likely", summary, ranks, evidence=cite(events), next_steps=(step,)))
    for kind, (cause, summary, steps) in _WARNINGS.items():
        if events := before_time_outs(kind):
            yield Claim("failed", Finding(cause, "likely", summary, evidence=cite(events, 2), next_steps=steps))
    if events := before_time_outs("ib_completion"):
        # The other codes are mostly the flush that follows a 12.
        events.sort(key=lambda event: number(event, "code") != _RETRIES_EXCEEDED)
        first, code = events[0], number(events[0], "code")
        summary = (
            f"An InfiniBand transfer between {first.host or 'this host'} and {first.values.get('peer', 'a peer')} "
            + (
                "ended in a timeout: the peer did not answer."
                if code == _RETRIES_EXCEEDED
                else f"failed (status {code})."
            )
            + " The fault may be at either end or between them."
        )
        yield Claim("failed", Finding("transport", "likely", summary, evidence=cite(events), next_steps=_FABRIC))
    if events := before_time_outs("nccl_connect"):
        events.sort(key=lambda event: "peer" not in event.values)
        peer = events[0].values.get("peer", "its peer")
        summary = f"NCCL cannot connect to {peer}: {events[0].values.get('reason', 'it timed out')}."
        if _DOCKER_BRIDGE.match(peer):
            summary += " That looks like the address of a Docker bridge (docker0), which other nodes cannot reach."
        steps = (_INTERFACE, "If the address is right, look in that node's log for a rank that had already ended.")
        yield Claim("failed", Finding("transport", "likely", summary, evidence=cite(events), next_steps=steps))
    if events := before_time_outs("nccl_cuda"):
        summary = f"A CUDA call inside NCCL failed: {events[0].values.get('reason')}."
        steps = ("Check free GPU memory, the driver's version, and `dmesg -T`; `whyhang doctor` tests the machine.",)
        yield Claim("failed", Finding("gpu_fault", "possible", summary, evidence=cite(events), next_steps=steps))


def _claim(verdict: Verdict, summary: str, events: list[Event], *steps: str) -> Claim:
    waiting = ranks_of(events)
    return Claim(
        verdict, Finding("rendezvous", "likely", summary, (), waiting, evidence=cite(events), next_steps=steps)
    )


def failed_rendezvous(log: Log) -> Iterator[Claim]:
    if events := log.of("port_taken"):
        step = "End what is left of the earlier job (`ss -ltnp` shows it), or choose another MASTER_PORT."
        yield _claim("failed", "The store cannot listen: its address is already in use.", events, step)
    if events := log.of("store_timeout"):
        yield _head_count(log, events)
    if events := log.of("connect_timeout", "connect_failed"):
        verdict: Verdict = "hung" if log.of("connect_timeout") else "failed"
        yield _unreachable(verdict, [*events[:1], *log.of("connect_retry", "name_unknown")[:1], *events[1:]])
    if events := log.of("mesh_failed"):
        step = "Name the interface that joins the nodes, as in GLOO_SOCKET_IFNAME=eth0, and check /etc/hosts."
        yield _claim("failed", "Gloo's ranks met at the store but cannot connect to each other.", events, step)
    if log.time_outs:
        return
    if events := [
        e for e in log.of("key_timeout") if not re.search("reset|closed|Broken|recv", e.values.get("how", ""))
    ]:
        summary = "A rank waited at the store until its timeout for another, which had not come to make the group."
        if any("root" in event.values for event in events):
            summary += " It waited for the ncclUniqueId from the group's first rank, which is busy elsewhere or gone."
        yield _claim("hung", summary, events, TAKE_STACKS, "If one rank works alone at start-up, raise the timeout.")
    if events := log.not_after(log.of("agent_rendezvous"), log.of("exit", "stopped")):
        verdict = "hung" if events[0].values.get("how") == "Timeout" else "failed"
        summary = "The launchers of the nodes did not meet, or lost the rendezvous endpoint."
        step = (
            "Check that all --nnodes nodes were started, with the same --rdzv-id and an endpoint that each can reach."
        )
        yield _claim(verdict, summary, events, step, ALL_LOGS)


def unfinished_rendezvous(log: Log) -> Iterator[Claim]:
    """Waits that would be noise if anything followed them."""
    if (events := log.errors("rendezvous")) and not log.of("key_timeout", "store_wait", "connect_retry"):
        summary = f"{who(ranks_of(events))} could not join the others at start-up: {events[0].values.get('message')}"
        yield _claim("failed", summary, events, _SAME_JOB, "Look in rank 0's log for an earlier error.")
    elif events := log.of("store_wait"):
        yield _head_count(log, events)
    elif events := log.of("nccl_retry"):
        summary = f"NCCL keeps trying to connect to a peer ({events[0].values.get('reason')}), and nothing follows."
        yield Claim("hung", Finding("transport", "possible", summary, evidence=cite(events), next_steps=(_INTERFACE,)))
    elif events := log.of("connect_retry", "name_unknown"):
        yield _unreachable("hung", events)
    elif (events := log.of("member_started")) and len(ranks_of(events)) < (world := number(events[-1], "world") or 0):
        summary = f"{who(ranks_of(events))} of {world} began to initialise, and the log shows no others."
        step = "Under Slurm, --ntasks-per-node must equal the devices of a node, and the command must start with srun."
        yield _claim("hung", summary, events, _SAME_JOB, step)


def _head_count(log: Log, events: list[Event]) -> Claim:
    joined, world = number(events[-1], "joined") or 0, number(events[-1], "world") or 0
    if joined > world:
        summary = f"The store counts {joined} workers in a world of {world}: it is stale, or shared with another job."
        step = "End what is left of earlier jobs or use another port or store file, and call init_process_group once."
        return _claim("hung", summary, events[-2:], step)
    summary = f"Only {joined} of {world} ranks joined the rendezvous ({joined}/{world}); the rest never arrived."
    everyone = [*events, *log.of("store_wait")]
    claim = _claim("hung", summary, everyone, _SAME_JOB, "Look in the missing ranks' logs for an earlier error.")
    present = set(ranks_of(everyone))
    if len(present) == joined and world - joined == 1 and not log.of("folded"):
        absent = tuple(set(range(world)) - present)[:1]
        summary += f" All but {who(absent).lower()} say that they wait."
        return Claim("hung", replace(claim.finding, summary=summary, culprit_ranks=absent))
    return claim


def _unreachable(verdict: Verdict, events: list[Event]) -> Claim:
    address, port = events[0].values.get("address"), events[0].values.get("port")
    reason = next((event.values["reason"] for event in events if "reason" in event.values), "timed out")
    summary = (
        f"{who(ranks_of(events))} cannot reach the store at {address}:{port} ({reason})."
        " One side's log cannot say which side is at fault."
    )
    step = f"From that node, check that {address} resolves (DNS, /etc/hosts) and that no firewall blocks port {port}."
    return _claim(verdict, summary, events, step, f"Check in its log that rank 0 started. {_SAME_JOB}")
