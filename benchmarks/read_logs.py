"""How long `whyhang explain` takes on a large training log, against a bare Python loop over its lines.

Usage: python benchmarks/read_logs.py [--megabytes 1000] [--prose]
"""

import argparse
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MAX_RATIO = 10
MAX_MEGABYTES = 200
LOOP = "import sys\nfor line in open(sys.argv[1], encoding='utf-8'): pass"
EXPLAIN = """
import sys
from pathlib import Path
from whyhang.analysis.diagnose import diagnose
from whyhang.readers.logs import read_logs
diagnosis = diagnose(read_logs([Path(sys.argv[1])]))
assert diagnosis.findings[0].culprit_ranks == (5,), diagnosis
"""
TIMEOUT = (
    "[rank{0}]:[E301 12:00:00.000000000 ProcessGroupNCCL.cpp:616] [Rank {0}] Watchdog caught collective operation"
    " timeout: WorkNCCL(SeqNum=90210, OpType=ALLREDUCE, NumelIn=64, NumelOut=64, Timeout(ms)=600000) ran for 600010"
    " milliseconds before timing out.\n"
)


def write_log(path: Path, megabytes: int, prose: bool) -> None:
    """Eight ranks train, with bars, checkpoints and warnings; at the end all but rank 5 time out."""
    rng, step = random.Random(0), 0
    words = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(2, 9))) for _ in range(5000)]
    with path.open("w", encoding="utf-8") as log:
        while log.tell() < megabytes * 1e6:
            for _ in range(1000):
                step += 1
                stamp = f"2025-03-01 {step // 3600 % 24:02}:{step // 60 % 60:02}:{step % 60:02},{step % 997:03}"
                numbers = f"loss {rng.random():.4f} | lr {rng.random() / 1e4:.2e} | grad_norm {rng.random() * 9:.3f}"
                tail = " ".join(rng.choices(words, k=8)) if prose else f"{rng.randrange(10**5)} tokens/s"
                log.write(f"[rank{step % 8}]: {stamp} INFO train: step {step} | {numbers} | {tail}\n")
            log.write("".join(f"\rEval: {n}%|{'█' * (n // 10):10}| {n}/100 [00:{n // 2:02}<00:09]" for n in range(99)))
            log.write(f"\nSaved checkpoints/{rng.getrandbits(64):x}.pt\ntrain.py:88: UserWarning: lr is very small\n")
        log.writelines(TIMEOUT.format(rank) for rank in range(8) if rank != 5)


def best_time(code: str, path: Path) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", code, path], check=True)
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--prose", action="store_true", help="different words on every line: the slow case")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "train.log")
        write_log(path, options.megabytes, options.prose)
        loop_s, explain_s = best_time(LOOP, path), best_time(EXPLAIN, path)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6
    ratio = explain_s / loop_s
    print(f"{options.megabytes} MB: loop {loop_s:.2f} s, explain {explain_s:.2f} s, {ratio:.1f} times, {peak:.0f} MB")
    return int(peak > MAX_MEGABYTES or (ratio > MAX_RATIO and not options.prose))


if __name__ == "__main__":
    sys.exit(main())
