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
MAX_MEGABYTES = 200
HOSTILE_BYTES = 50_000
MAX_GROWTH = 8
LOOP = "import sys\nfor line in open(sys.argv[1], encoding='utf-8'): pass"
MIN_SPEED_UP = 10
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
    """Eight ranks train, with bars, checkpoints and warnings; at the end all but rank 5 time out."""
    rng, step = random.Random(0), 0
    words = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(2, 9))) for _ in range(5000)]
    with path.open("w", encoding="utf-8") as log:
        while log.tell() < megabytes * 1e6:
            for _ in range(1000):
                step += 1
                stamp = f"2025-03-01 {step // 3600 % 24:02}:{step // 60 % 60:02}:{step % 60:02},{step % 997:03}"
                numbers = f"loss {rng.random():.4f} | lr {rng.random() / 1e4:.2e} | grad_norm {rng.random() * 9:.3f}"
                tail = " ".join(rng.choices(words, k=8)) if style == "prose" else f"{rng.randrange(10**5)} tokens/s"
                log.write(f"[rank{step % 8}]: {stamp} INFO train: step {step} | {numbers} | {tail}\n")
                if style == "verbose":
                    log.write(CALL.format(step % 8, step // 8))
            log.write("".join(f"\rEval: {n}%|{'█' * (n // 10):10}| {n}/100 [00:{n // 2:02}<00:09]" for n in range(99)))
            log.write(f"\nSaved checkpoints/{rng.getrandbits(64):x}.pt\ntrain.py:88: UserWarning: lr is very small\n")
        log.writelines(TIMEOUT.format(rank) for rank in range(8) if rank != 5)


def best_time(*arguments: str | Path, source: Path = ROOT / "src") -> float:
    command, times = [sys.executable, *map(str, arguments)], []
    for _ in range(3):
        start = time.perf_counter()
        subprocess.run(command, stdout=subprocess.DEVNULL, env=os.environ | {"PYTHONPATH": str(source)}, check=False)
        times.append(time.perf_counter() - start)
    return min(times)


def explain_time(path: Path, source: Path) -> float:
    report = path.with_suffix(".json")
    seconds = best_time("-m", "whyhang", "explain", path, "--json", report, source=source)
    assert json.loads(report.read_text())["findings"][0]["culprit_ranks"] == [5]
    report.unlink()
    return seconds


def source_at(commit: str, folder: str) -> Path:
    packed = subprocess.run(["git", "-C", ROOT, "archive", commit, "src"], capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=packed, check=True)
    return Path(folder, "src")


def hostile() -> int:
    """Repeat the start of a known line without end, as would make a pattern backtrack. Time must grow with size."""
    sys.path.insert(0, str(ROOT / "tests"))
    from logs import writers
    from logs.cases import CASES

    from whyhang.model.errors import InputError
    from whyhang.readers.logs import make_parsers

    def seconds(text: str) -> float:
        start = time.process_time()
        with contextlib.suppress(InputError):
            writers.explain(Path(folder), cues + text)
        return time.process_time() - start

    rng = random.Random(0)
    texts = [case.text for case in CASES.values()]
    cues = "\n".join(cue for parser in make_parsers() for cue in sorted(parser.cues)) + "\n"
    lines = sorted({line for text in texts for line in text.splitlines() if line})
    units = [*" 1a.[(-:>", "1, ", "1:", "1: ", "a.", " \n", "Error:", "Process 1: ", "rank 1 "]
    for line in rng.sample(lines, 150):
        start = rng.randrange(len(line)) * rng.randrange(2)
        units.append(line[start : rng.randint(start + 1, len(line))] + rng.choice(("", "\n", " " * 150, "1" * 30)))
    with tempfile.TemporaryDirectory() as folder:
        times = sorted((seconds(unit * (HOSTILE_BYTES // len(unit))), unit) for unit in units)
        growth = [(seconds(unit * (4 * HOSTILE_BYTES // len(unit))) / took, took, unit) for took, unit in times[-5:]]
    for ratio, took, unit in growth:
        print(
            f"{took:.2f} s for {HOSTILE_BYTES // 1000} kB, {ratio:.1f} times that for 4 times the size: {unit[:60]!r}"
        )
    return int(max(growth)[0] > MAX_GROWTH)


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
        return hostile()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "train.log")
        write_log(path, options.megabytes, options.style)
        loop_s, explain_s = best_time("-c", LOOP, path), explain_time(path, ROOT / "src")
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6
        other_s = options.against and explain_time(path, source_at(options.against, folder))
    ratio = explain_s / loop_s
    print(f"{options.megabytes} MB: loop {loop_s:.2f} s, explain {explain_s:.2f} s, {ratio:.1f} times, {peak:.0f} MB")
    if other_s:
        print(f"{options.against}: {other_s:.2f} s, {other_s / explain_s:.1f} times as long")
    is_slow = other_s and other_s < MIN_SPEED_UP * explain_s
    return int(is_slow or peak > MAX_MEGABYTES or (ratio > MAX_RATIO and options.style == "plain"))


if __name__ == "__main__":
    sys.exit(main())
