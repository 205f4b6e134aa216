"""The time of one `attach` sample of 8 ranks and 64 loader workers, beside running py-spy on one after another.

Usage: python benchmarks/attach_sample.py
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from whyhang.collect.discovery import job_of
from whyhang.collect.sampler import Sampler
from whyhang.diagnosing import diagnose
from whyhang.model import Diagnosis, Evidence, Stall

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from harness import BIN, JOBS, PYTHON, Box

RANKS = 8
CULPRIT = 5
JOB = f"""
import sys, warnings
sys.path.insert(0, {str(JOBS)!r})
warnings.simplefilter("ignore")
from common import *
def main(rank):
    batches = iter(torch.utils.data.DataLoader(torch.ones(1000, 4), num_workers=8))
    dist.all_reduce(next(batches))
    onset()
    if rank == {CULPRIT}:
        time.sleep(3600)
launch(main, {RANKS})
"""


def as_a_stall(sample: Evidence) -> Diagnosis:
    """Diagnose a sample as if the user's limits had just run out."""
    stall = Stall(quiet_for_s=10, samples=2, patience_s=10, max_quiet_s=10)
    return diagnose(replace(sample, stall=stall))


def median_s(function: Callable[[], object], rounds: int = 7) -> float:
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        function()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        box = Box(Path(folder))
        try:
            started = box.start(PYTHON, box.write("job.py", JOB))
            started.wait_for_text("onset", times=RANKS)
            job = job_of(started.pid)
            sampler = Sampler(None, "attach")
            pids = [entry.pid for entry in job.processes()]
            ours = median_s(lambda: as_a_stall(sampler.sample(job.processes())))
            dump = [str(BIN / "py-spy"), "dump", "--nonblocking", "--pid"]
            serial = median_s(lambda: [subprocess.run([*dump, str(pid)], capture_output=True) for pid in pids])
            assert as_a_stall(sampler.sample(job.processes())).findings[0].culprit_ranks == (CULPRIT,)
        finally:
            box.close()
    print(
        f"{len(pids)} processes: {ours:.2f} s a sample, with its analysis; py-spy on one after another {serial:.2f} s"
    )
    print(f"ratio {ours / serial:.2f}")


if __name__ == "__main__":
    main()
