"""How long `whyhang explain` takes on a large training log, against a bare Python loop over its lines.

Usage: python benchmarks/read_logs.py [--megabytes 1000] [--style plain|prose|verbose] [--against COMMIT]
       python benchmarks/read_logs.py --hostile
"""

import argparse
import contextlib
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MAX_RATIO = 10
"""How many times as long as the bare loop a plain log may take."""
MAX_PEAK_MB = 200
MIN_SPEED_UP = 10
"""How many times as fast as the commit of `--against` this one must be."""
RUNS = 3
"""The fastest of so many runs counts."""

HOSTILE_BYTES = 50_000
SIZE_FACTOR = 4
MAX_GROWTH = 8
"""How many times as long a hostile input of `SIZE_FACTOR` times the size may take. Quadratic time would give 16."""
HOSTILE_UNITS = [*" 1a.[(-:>", "1, ", "1:", "1: ", "a.", " \n", "Error:", "Process 1: ", "rank 1 "]
SAMPLED_LINES = 150
SLOWEST_UNITS = 5

RANKS = 8
SILENT_RANK = 5
STEPS_BETWEEN_CHECKPOINTS = 1000
LOOP = "import sys\nfor line in open(sys.argv[1], encoding='utf-8'): pass"
ROOT = Path(__file__).parents[1]
TIMEOUT = (
    "[rank{0}]:[E301 12:00:00.000000000 ProcessGroupNCCL.cpp:616] [Rank {0}] Watchdog caught collective operation"
    " timeout: WorkNCCL(SeqNum=90210, OpType=ALLREDUCE, NumelIn=64, NumelOut=64, Timeout(ms)=600000) ran for 600010"
    " milliseconds before timing out.\n"
)
CALL = (
    "gpu-a:80{0}:90{0} [{0}] NCCL INFO AllReduce: opCount {1:x} sendbuff 0x7f00 recvbuff 0x7f00 count 64 datatype 7"
    " op 0 root 0 comm 0x55{0} [nranks=8] stream 0x99\n"
)


def write_log(path: Path, megabytes: int, style: str) -> None:
    """Write the log of ranks that train, with bars, checkpoints and warnings, until all but one time out."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(2, 9))) for _ in range(5000)]
    step = 0
    with path.open("w", encoding="utf-8") as log:
        while log.tell() < megabytes * 1e6:
            for _ in range(STEPS_BETWEEN_CHECKPOINTS):
                step += 1
                log.write(training_line(rng, step, words if style == "prose" else None))
                if style == "verbose":
                    log.write(CALL.format(step % RANKS, step // RANKS))
            for percent in range(99):
                bar = "█" * (percent // 10)
                log.write(f"\rEval: {percent}%|{bar:10}| {percent}/100 [00:{percent // 2:02}<00:09]")
            log.write(f"\nSaved checkpoints/{rng.getrandbits(64):x}.pt\ntrain.py:88: UserWarning: lr is very small\n")
        log.writelines(TIMEOUT.format(rank) for rank in range(RANKS) if rank != SILENT_RANK)


def training_line(rng: random.Random, step: int, words: list[str] | None) -> str:
    """Return the line of one step, which ends with some of these words if there are any."""
    stamp = f"2025-03-01 {step // 3600 % 24:02}:{step // 60 % 60:02}:{step % 60:02},{step % 997:03}"
    numbers = f"loss {rng.random():.4f} | lr {rng.random() / 1e4:.2e} | grad_norm {rng.random() * 9:.3f}"
    tail = " ".join(rng.choices(words, k=8)) if words else f"{rng.randrange(10**5)} tokens/s"
    return f"[rank{step % RANKS}]: {stamp} INFO train: step {step} | {numbers} | {tail}\n"


def best_time_s(*arguments: str | Path, source: Path = ROOT / "src") -> float:
    """Return how long Python takes with these arguments."""
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(source)}
    times = []
    for _ in range(RUNS):
        start = time.perf_counter()
        subprocess.run(command, stdout=subprocess.DEVNULL, env=environment, check=False)
        times.append(time.perf_counter() - start)
    return min(times)


def explain_time_s(path: Path, source: Path) -> float:
    """Return how long `whyhang explain` takes, and check its answer."""
    report = path.with_suffix(".json")
    seconds = best_time_s("-m", "whyhang", "explain", path, "--json", report, source=source)
    assert json.loads(report.read_text())["findings"][0]["culprit_ranks"] == [SILENT_RANK]
    report.unlink()
    return seconds


def source_at(commit: str, folder: str) -> Path:
    """Unpack the source of a commit into a folder, and return its path."""
    packed = subprocess.run(["git", "-C", ROOT, "archive", commit, "src"], capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=packed, check=True)
    return Path(folder, "src")


def hostile_units(texts: list[str]) -> list[str]:
    """Return short texts to repeat without end: punctuation, and pieces of the lines in these logs."""
    rng = random.Random(0)
    lines = sorted({line for text in texts for line in text.splitlines() if line})
    units = list(HOSTILE_UNITS)
    for line in rng.sample(lines, SAMPLED_LINES):
        start = rng.choice((0, rng.randrange(len(line))))
        end = rng.randint(start + 1, len(line))
        units.append(line[start:end] + rng.choice(("", "\n", " " * 150, "1" * 30)))
    return units


def hostile_input_takes_linear_time() -> bool:
    """Repeat pieces of known lines, as would make a pattern backtrack, and check how the time grows with the size."""
    sys.path.insert(0, str(ROOT / "tests"))
    from logs import writers
    from logs.cases import CASES

    from whyhang.model.errors import InputError
    from whyhang.readers.logs import make_parsers

    cues = "".join(f"{cue}\n" for parser in make_parsers() for cue in sorted(parser.cues))

    def time_s(unit: str, size: int) -> float:
        text = cues + unit * (size // len(unit))
        with tempfile.TemporaryDirectory() as folder:
            start = time.process_time()
            with contextlib.suppress(InputError):
                writers.explain(Path(folder), text)
            return time.process_time() - start

    units = hostile_units([case.text for case in CASES.values()])
    times = sorted((time_s(unit, HOSTILE_BYTES), unit) for unit in units)
    growths = []
    for took_s, unit in times[-SLOWEST_UNITS:]:
        growth = time_s(unit, SIZE_FACTOR * HOSTILE_BYTES) / took_s
        growths.append(growth)
        print(
            f"{took_s:.2f} s for {HOSTILE_BYTES // 1000} kB,"
            f" {growth:.1f} times that for {SIZE_FACTOR} times the size: {unit[:60]!r}"
        )
    return max(growths) <= MAX_GROWTH


def long_log_is_read_in_time(megabytes: int, style: str, against: str | None) -> bool:
    """Time one long log, and check the time and the memory against their limits."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "train.log")
        write_log(path, megabytes, style)
        loop_s = best_time_s("-c", LOOP, path)
        explain_s = explain_time_s(path, ROOT / "src")
        peak_mb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6
        ratio = explain_s / loop_s
        print(f"{megabytes} MB: loop {loop_s:.2f} s, explain {explain_s:.2f} s, {ratio:.1f} times, {peak_mb:.0f} MB")
        if against:
            other_s = explain_time_s(path, source_at(against, folder))
            print(f"{against}: {other_s:.2f} s, {other_s / explain_s:.1f} times as long")
            if other_s < MIN_SPEED_UP * explain_s:
                return False
    if style == "plain" and ratio > MAX_RATIO:
        return False
    return peak_mb <= MAX_PEAK_MB


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument(
        "--style",
        choices=("plain", "prose", "verbose"),
        default="plain",
        help="prose: different words on every line; verbose: NCCL logs every collective",
    )
    parser.add_argument("--hostile", action="store_true", help="look for input whose time grows faster than its size")
    parser.add_argument("--against", metavar="COMMIT", help="time that commit too; this must be 10 times as fast")
    options = parser.parse_args()
    if options.hostile:
        passed = hostile_input_takes_linear_time()
    else:
        passed = long_log_is_read_in_time(options.megabytes, options.style, options.against)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
