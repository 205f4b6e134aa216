"""Times `whyhang explain` beside torchfrtrace on the same Flight Recorder dumps.

    python benchmarks/read_dumps.py [--ranks 512] [--scale 10] [--no-baseline]

One real dump is recorded from DDP on gloo, so its frames and its pickling are torch's own. It is relabelled as NCCL's,
because torchfrtrace cannot read gloo's, and copied for each rank. One rank lacks the last collective.
"""

import argparse
import io
import json
import os
import pickle
import pickletools
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

CULPRIT = 3
RECORD = """
import sys, torch, torch.distributed as dist
dist.init_process_group("gloo", init_method="file://" + sys.argv[1] + ".store", rank=0, world_size=1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8)))
def step(depth):
    if depth:
        return step(depth - 1)
    loss = model(torch.ones(4, 8)).sum()
    loss.backward()
    dist.all_reduce(loss.detach())
for _ in range(700):
    step(12)
open(sys.argv[1], "wb").write(torch._C._distributed_c10d._dump_fr_trace())
"""


def record(folder: Path) -> dict:
    subprocess.run([sys.executable, "-c", RECORD, folder / "recorded"], check=True)
    return pickle.loads((folder / "recorded").read_bytes())


def write_dumps(dump: dict, ranks: int, folder: Path) -> None:
    config = {"0": {"name": "0", "desc": "default_pg", "ranks": str(list(range(ranks)))}}
    entries = [
        {**entry, "profiling_name": sys.intern(entry["profiling_name"].replace("gloo", "nccl")), "state": "completed"}
        for entry in dump["entries"]
    ]
    waiting = [*entries[:-1], {**entries[-1], "state": "scheduled", "retired": False}]
    of_a_waiting_rank = pickled({**dump, "pg_config": config, "entries": waiting})
    of_the_culprit = pickled({**dump, "pg_config": config, "entries": entries[:-1]})
    folder.mkdir()
    for rank in range(ranks):
        (folder / f"trace_{rank}").write_bytes(of_the_culprit if rank == CULPRIT else of_a_waiting_rank)


def pickled(dump: dict) -> bytes:
    """Pickle a dump as torch does: protocol 2, remembering only what is used again."""
    stream = io.BytesIO()
    pickle.dump(dump, stream, protocol=2)
    return pickletools.optimize(stream.getvalue())


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    megabytes: float
    """The peak of resident memory, summed over the command's processes."""
    output: str

    def __str__(self) -> str:
        return f"{self.wall_s:6.1f} s {self.cpu_s:6.1f} CPU-s {self.megabytes:6.0f} MB"

    def beside(self, other: "Cost") -> str:
        return f"{self}  {self.wall_s / other.wall_s:.1f}x the time, {self.cpu_s / other.cpu_s:.1f}x the CPU"


def children_cpu_s() -> float:
    times = os.times()
    return times.children_user + times.children_system


def measure(command: list, folder: Path) -> Cost:
    """Run a command, and return what it cost. Its output passes through a file in `folder`."""
    cpu_before_s = children_cpu_s()
    with (folder / "output").open("w+") as output:
        started = time.perf_counter()
        peak = 0
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)
        while True:
            try:
                peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children(recursive=True)]))
                process.wait(0.1)
                break
            except (psutil.TimeoutExpired, psutil.NoSuchProcess):
                continue
        seconds = time.perf_counter() - started
        output.seek(0)
        return Cost(wall_s=seconds, cpu_s=children_cpu_s() - cpu_before_s, megabytes=peak / 1e6, output=output.read())


def explain(dumps: Path) -> Cost:
    report = dumps.parent / "report.json"
    command = [sys.executable, "-m", "whyhang", "explain", "--json", report, dumps]
    cost = measure(command, dumps.parent)
    assert report.exists(), cost.output
    assert json.loads(report.read_text())["findings"][0]["culprit_ranks"] == [CULPRIT], cost.output
    return cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=512)
    parser.add_argument("--scale", type=int, default=10, help="also run whyhang on this many times the ranks")
    parser.add_argument("--no-baseline", action="store_true", help="leave out torchfrtrace, which takes a minute")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        dump = record(folder)
        write_dumps(dump, options.ranks, folder / "dumps")
        size_kb = (folder / "dumps" / "trace_0").stat().st_size // 1000
        print(f"{len(dump['entries'])} entries a dump, {len(dump['entries'][-1]['frames'])}+ frames each, {size_kb} kB")
        ours = explain(folder / "dumps")
        print(f"whyhang       {options.ranks:6} ranks {ours}", flush=True)
        if not options.no_baseline:
            command = [Path(sys.executable).with_name("torchfrtrace"), folder / "dumps", "--prefix", "trace_"]
            theirs = measure(command, folder)
            assert f"{{{CULPRIT}}}" in theirs.output, theirs.output[-2000:]
            print(f"torchfrtrace  {options.ranks:6} ranks {theirs.beside(ours)}", flush=True)
        if options.scale > 1:
            ranks = options.ranks * options.scale
            write_dumps(dump, ranks, folder / "more")
            print(f"whyhang       {ranks:6} ranks {explain(folder / 'more').beside(ours)}")


if __name__ == "__main__":
    main()
