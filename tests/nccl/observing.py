"""A simulated job as evidence: its dumps, or what `whyhang run` would see on its nodes. Both use the real reader."""

from msgspec.structs import replace
from nccl.simulator import FILE, STUCK_LINE, SYNC_LINE, frames_at

from whyhang.model.code import Frame, Snippet
from whyhang.model.evidence import Evidence, Gpu, Machine, Stall
from whyhang.model.process import Activity, Process, Rendezvous, Syscall, Thread
from whyhang.readers.flight_recorder import read_history

QUIET_S = 200.0
STALL = Stall(QUIET_S, samples=8, patience_s=120.0, watched_for_s=QUIET_S)
SPINNING = Activity(30.0, cpu=1.0, still_for_s=QUIET_S, computed_ago_s=0.0)
ASLEEP = Activity(30.0, still_for_s=QUIET_S)
SOURCE = (Snippet(FILE, SYNC_LINE, "    loss.item()"), Snippet(FILE, STUCK_LINE, "    tokenizer.load()"))


def as_dumps(job, unseen=(), only_active=False):
    processes = (
        Process(rank.number, job.layout.size, uses_gpu=True, history=_history(rank, only_active=only_active))
        for rank in job.ranks
        if rank.number not in unseen
    )
    return Evidence("dumps", tuple(processes))


def as_run(job, unseen=(), recorder=True, gpus_per_node=1, silent=()):
    """Return what `whyhang run` would see. Without a `recorder` it knows what was issued, but not what finished."""
    processes = []
    gpus = {}
    for rank in job.ranks:
        if rank.number not in unseen:
            node, device = divmod(rank.number, gpus_per_node)
            process = _process(job, rank, recorder=recorder, node=node, device=device)
            processes.append(process)
            gpus.setdefault(process.host, []).append(_gpu(rank, process))
    machines = tuple(
        Machine(host, gpus=tuple(own), silent_for_s=QUIET_S if host in silent else None) for host, own in gpus.items()
    )
    command = ("torchrun", "train.py")
    return Evidence("run", tuple(processes), machines, command, taken_at=1e9, stall=STALL, snippets=SOURCE)


def _history(rank, now=None, **options):
    return read_history(rank.recorder.dump(**options), rank.number, now=now)


def _process(job, rank, recorder, node, device):
    history = _history(rank)
    ident = history.groups[0].threads[0] if history.groups and history.groups[0].threads else None
    if not recorder:
        groups = tuple(replace(log, completed=None) for log in history.groups)
        history = replace(history, source="probe", groups=groups, pending=(), completion_known=False)
    stuck = rank.line == STUCK_LINE
    thread = Thread(
        tuple(Frame(*frame) for frame in frames_at(rank.line)),
        "MainThread",
        tid=1000 + device,
        ident=ident,
        main=True,
        activity=ASLEEP if stuck else SPINNING,
        syscall=Syscall("futex") if stuck else None,
    )
    return Process(
        rank.number,
        job.layout.size,
        host=f"node{node}",
        pid=1000 + device,
        state="alive",
        probed=True,
        uses_gpu=True,
        devices=(device,),
        step=rank.step - 1,
        rendezvous=Rendezvous("node0:29500", local=False, joined=True),
        threads=(thread,),
        history=history,
    )


def _gpu(rank, process):
    return Gpu(
        index=process.devices[0],
        name="V100",
        utilisation_percent=100 if rank.stream else 0,
        power_w=75.0 if rank.stream else 55.0,
        power_limit_w=300.0,
        memory_used_mb=9000,
        memory_total_mb=32768,
        pids=(process.pid,),
        memory_busy_percent=0,
    )


def in_call(name):
    """A main thread that spins inside one of `torch.distributed`'s functions."""
    stack = (Frame("/env/site-packages/torch/distributed/distributed_c10d.py", 2000, name), Frame(FILE, 12, "main"))
    return Thread(stack, main=True, activity=SPINNING)


def waiting_in(name, history):
    return Process(threads=(in_call(name),), history=history, uses_gpu=True)


def job_of(*ranks):
    """A stalled run on one node, whose ranks are these processes in order."""
    meeting = Rendezvous("tcp://a:29500", joined=True)
    processes = (
        replace(
            p,
            rank=n,
            world_size=len(ranks),
            host="a",
            pid=n + 10,
            state="alive",
            probed=True,
            rendezvous=p.rendezvous or meeting,
        )
        for n, p in enumerate(ranks)
    )
    return Evidence("run", tuple(processes), (Machine("a"),), taken_at=1e9, stall=STALL)
