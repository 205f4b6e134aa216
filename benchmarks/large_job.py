"""Times `whyhang explain` on the evidence of a simulated job, as its nodes would save it.

    python benchmarks/large_job.py [--ranks 16384] [--faults stuck,skip,device] [--keep FOLDER]

The tests' simulator says what each device has left in its queue. Each node has a launcher and 8 ranks, and each rank
has 3 threads, 2 loader workers and about 2,000 recorded calls of 24 frames.
"""

import argparse
import collections
import functools
import json
import sys
import tempfile
from pathlib import Path

from msgspec.structs import replace
from read_dumps import measure

from whyhang.model.code import Frame
from whyhang.model.evidence import Evidence, Gpu, Machine
from whyhang.model.history import Call, GroupLog, History, Pending, pack_calls
from whyhang.model.process import Process, Rendezvous, Syscall, Thread
from whyhang.model.ranks import format_ranks
from whyhang.model.storage import SUFFIX, save

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from nccl.observing import ASLEEP, SOURCE, SPINNING, STALL
from nccl.simulator import STUCK_LINE, Fault, Job, Layout, frames_at

GPUS = 8
STAGES = 16
WORKERS = 2
STEPS = 200
LAUNCHER_PID = 900
ORDER_KEPT = 256
"""How many of the latest calls a history keeps the order of, across its groups."""
PACKAGES = "/opt/venv/lib/python3.12/site-packages"
COMMAND = ("/opt/venv/bin/python", "-u", "/job/train.py", "--config", "large.yaml", "--seed", "1")
SETTINGS = {f"NCCL_SETTING_{number}": "1" for number in range(16)} | {"MASTER_ADDR": "node0", "MASTER_PORT": "29500"}
CAUSES = {"stuck": "rank_stuck", "skip": "collective_mismatch", "device": "gpu_fault"}
VERSIONS = {"python": "3.12.8", "torch": "2.9.0", "nccl": "2.27.5", "numpy": "2.2.1"}


def pid_on(device: int) -> int:
    """Return the pid of a rank. Its workers have the next ones."""
    return 1000 + 10 * device


def library(file: str, function: str, depth: int) -> tuple[Frame, ...]:
    """Return `depth` made-up frames of an installed package."""
    return tuple(Frame(f"{PACKAGES}/{file}", 100 + line, function) for line in range(depth))


@functools.cache
def stack_at(line: int, op: str | None = None) -> tuple[Frame, ...]:
    inner, outer = (Frame(*frame) for frame in frames_at(line))
    call = library("torch/distributed/distributed_c10d.py", op, 1) if op else ()
    program = Frame(outer.file, 60, "<module>")  # A stack with no such root is an exit handler's.
    return (*call, inner, *library("torch/nn/modules/module.py", "_call_impl", 20), outer, program)


def history_of(job: Job, rank, members: dict[str, str]) -> History:
    """Return the history of the simulator's one step, as if `STEPS` sound ones had gone before it."""
    ops = rank.step_ops
    calls = tuple(Call(op.name, (op.size,), "bfloat16", stack_at(op.line, op.name)) for op in ops)
    index_by_line = {op.line: index for index, op in enumerate(ops)}
    last_step = [index_by_line[entry["frames"][1]["line"]] for entry in rank.recorder.entries]
    order = list(range(len(ops))) * STEPS + last_step
    collectives_per_step = collections.Counter(op.group for op in ops if op.peer is None)

    pending = []
    for op, entry in rank.unfinished:
        seq = None
        if op.peer is None:
            seq = entry["collective_seq_id"] + STEPS * collectives_per_step[op.group]
        call = calls[index_by_line[op.line]]
        pending.append(Pending(group=job.names[op.group], call=call, seq=seq, peer=op.peer, age_s=STALL.quiet_for_s))

    logs = []
    for group in dict.fromkeys(op.group for op in ops):
        name = job.names[group]
        collectives = {index for index, op in enumerate(ops) if op.group == group and op.peer is None}
        recent = [index for index in order if index in collectives]
        completed = min((one.seq - 1 for one in pending if one.group == name and one.seq), default=len(recent))
        logs.append(
            GroupLog(
                name=name,
                description=group,
                ranks=members[group],
                backend="nccl",
                issued=len(recent),
                completed=completed,
                recent=pack_calls(recent),
                threads=(1,),
            )
        )
    return History(
        source="flight_recorder",
        calls=calls,
        groups=tuple(logs),
        pending=tuple(pending),
        order=pack_calls(order[-ORDER_KEPT:]),
    )


def processes_of(job: Job, rank, members: dict[str, str]) -> list[Process]:
    """Return a rank's process and its loader's workers."""
    node, device = divmod(rank.number, GPUS)
    pid = pid_on(device)
    idle = Thread(library("tqdm/_monitor.py", "run", 4), activity=ASLEEP, syscall=Syscall("futex", timed=True))
    main = Thread(stack_at(rank.line), name="MainThread", tid=pid, ident=1, main=True, activity=SPINNING)
    if rank.line == STUCK_LINE:
        main = replace(main, activity=ASLEEP, syscall=Syscall("futex"))
    fetching = library("torch/utils/data/_utils/worker.py", "_worker_loop", 12)
    worker = replace(idle, stack=fetching, main=True, syscall=Syscall("poll", timed=True))
    base = Process(host=f"node{node}", command=COMMAND, state="alive", probed=True, versions=VERSIONS)
    trainer = replace(
        base,
        rank=rank.number,
        world_size=job.layout.size,
        pid=pid,
        parent=LAUNCHER_PID,
        uses_gpu=True,
        devices=(device,),
        step=STEPS,
        rendezvous=Rendezvous("node0:29500", local=False, joined=True),
        threads=(main, idle, idle),
        history=history_of(job, rank, members),
        environment=SETTINGS | {"RANK": str(rank.number), "LOCAL_RANK": str(device)},
    )
    workers = (replace(base, pid=pid + 1 + n, parent=pid, forked=True, threads=(worker,)) for n in range(WORKERS))
    return [trainer, *workers]


def gpu_of(rank) -> Gpu:
    device = rank.number % GPUS
    return Gpu(
        index=device,
        name="H100",
        utilisation_percent=100 if rank.stream else 0,
        power_w=120.0,
        power_limit_w=700.0,
        memory_used_mb=70000,
        memory_total_mb=81559,
        pids=(pid_on(device),),
    )


def write_nodes(job: Job, folder: Path) -> None:
    """Save the evidence of each node."""
    members = {group: format_ranks(ranks) for group, ranks in job.members.items()}
    agent = Thread(
        library("torch/distributed/elastic/agent/server/api.py", "_invoke_run", 8), main=True, activity=ASLEEP
    )
    folder.mkdir(parents=True)
    for node in range(job.layout.size // GPUS):
        host = f"node{node}"
        ranks = job.ranks[node * GPUS : (node + 1) * GPUS]
        processes = [Process(host=host, pid=LAUNCHER_PID, state="alive", threads=(agent,))]
        for rank in ranks:
            processes += processes_of(job, rank, members)
        evidence = Evidence(
            source="run",
            processes=tuple(processes),
            machines=(Machine(host, {"kernel": "6.8.0", "driver": "570.86"}, tuple(map(gpu_of, ranks))),),
            command=COMMAND,
            taken_at=1e9,
            stall=STALL,
            snippets=SOURCE,
        )
        save(evidence, folder / f"{host}{SUFFIX}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=16384, help=f"a multiple of {GPUS * STAGES}")
    parser.add_argument("--faults", default=",".join(CAUSES))
    parser.add_argument("--keep", type=Path, help="write the evidence here, and leave it")
    options = parser.parse_args()
    layout = Layout(GPUS, options.ranks // (GPUS * STAGES), STAGES, experts=True)
    culprit = options.ranks // 2 + 3
    for kind in options.faults.split(","):
        with tempfile.TemporaryDirectory() as temporary:
            scratch = Path(temporary)
            folder = (options.keep or scratch) / kind
            report = scratch / "report.json"
            write_nodes(Job(layout, [Fault(kind, culprit, 3)], steps=0), folder)
            size = sum(file.stat().st_size for file in folder.iterdir()) / 1e6
            command = [sys.executable, "-m", "whyhang", "explain", "--json", report, folder]
            cost = measure(command, scratch)
            assert report.exists(), cost.output
            first = json.loads(report.read_text())["findings"][0]
            assert (first["cause"], first["culprit_ranks"]) == (CAUSES[kind], [culprit]), cost.output
            lines = sum(len(line) // 120 + 1 for line in cost.output.splitlines())
            print(f"{cost.output}{kind}: {size:.0f} MB of files, {cost}, {lines} lines of 120 columns\n", flush=True)


if __name__ == "__main__":
    main()
