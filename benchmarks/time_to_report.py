"""Seconds from the onset of a hang to its report, for each job in tests/jobs.

A job that can be proven hung runs with no option; the others with the limits that their tests use.
Usage: python benchmarks/time_to_report.py [JOB...]
"""

import re
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from harness import Box
from jobs.catalogue import HANGS, Hang

NCCL_TIMEOUT_S = 600
"""PyTorch's default."""


def measure(hang: Hang) -> float:
    """Return the seconds from when the last rank hung to the report."""
    with tempfile.TemporaryDirectory() as folder:
        box = Box(Path(folder))
        try:
            run = box.run(*hang.command(), options=[] if hang.proof else hang.limits)
            run.wait_for_verdict("hung")
            reported = time.time()
            assert run.finding["cause"] == hang.cause, run.stderr
            return reported - max(map(float, re.findall(r"onset (\d+\.\d+)", run.stdout)))
        finally:
            box.close()


def main() -> None:
    names = sys.argv[1:]
    for hang in HANGS:
        if names and hang.name not in names:
            continue
        seconds = measure(hang)
        if hang.proof:
            basis = "proof"
            sooner = f"{NCCL_TIMEOUT_S / seconds:.0f}x sooner than NCCL's time-out"
        else:
            basis = " ".join(hang.limits)
            sooner = ""
        print(f"{hang.cause:20} {hang.name:20} {seconds:5.1f} s  {basis:28} {sooner}", flush=True)


if __name__ == "__main__":
    main()
