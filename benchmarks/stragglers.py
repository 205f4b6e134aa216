"""How right and how dear the search for stragglers is. Usage: stragglers.py [shares|even|cost]... [--jobs N]

The exit status is 1 if a limit is missed.
"""

import argparse
import concurrent.futures
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from whyhang.collect.paces import SampleHistory
from whyhang.collect.windows import Member

JOBS = Path(__file__).parent.parent / "tests" / "stragglers" / "jobs"
WHYHANG = str(Path(sys.executable).with_name("whyhang"))
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
PLANTED = [("plain", 0.008), ("plain", 0.02), ("plain", 0.05), ("plain", 0.2), ("tenth", 0.03), ("computing", 0.03)]

# One rank computes without a pause, and prints the time at which each step ends.
TIMED = """
import time, torch
layer = torch.nn.TransformerEncoderLayer(128, 4, 512)
model, tokens = torch.nn.TransformerEncoder(layer, 4), torch.randn(32, 2, 128)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
while True:
    optimizer.zero_grad()
    model(tokens).pow(2).mean().backward()
    optimizer.step()
    print(time.monotonic(), flush=True)
"""


def watch(*arguments):
    with tempfile.TemporaryDirectory() as folder:
        command = [
            WHYHANG,
            "run",
            "--dir",
            folder,
            "--json",
            f"{folder}/report",
            "--",
            sys.executable,
            *map(str, arguments),
        ]
        done = subprocess.run(command, env=ENVIRONMENT | {"TMPDIR": folder}, capture_output=True, text=True, check=True)
        return json.loads(Path(folder, "report").read_text()), done.stdout + done.stderr


def shares(_):
    """The truth is the late rank's own timing of its delay."""
    errors = []
    for name, delay_s in PLANTED:
        report, output = watch(JOBS / "paced.py", name, 3, 30, delay_s)
        truth = float(re.search(r"rank 1 lost (\S+)", output)[1])
        found = sum(one["share_of_time"] for one in report["stragglers"] if one["ranks"] == [1])
        print(f"{name}, {delay_s * 1e3:.0f} ms: {truth:.0%} planted, {found:.0%} found")
        errors.append(abs(found - truth))
    return max(errors) <= 0.1


def even(options):
    """Several at once, so that each has the others to make the machine busy."""
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        runs = list(pool.map(lambda seed: watch(JOBS / "even.py", seed), range(options.first, options.first + 50)))
    wrong = [seed for seed, (_, output) in enumerate(runs, options.first) if "the others up" in output]
    untold = sum(bool(report["gaps"]) for report, _ in runs)
    print(f"50 even jobs, {options.jobs} at a time: a rank is named in {wrong or 'none'}, and {untold} cannot tell")
    return not wrong


def cost(options):
    """Spells and rests in random order, in pairs. Each gives the mean of its steps."""
    job = subprocess.Popen([sys.executable, "-W", "ignore", "-c", TIMED], env=ENVIRONMENT, stdout=subprocess.PIPE)
    ends, sample_history, order, ratios = [], SampleHistory([Member(job.pid, 0, 2)], None), random.Random(0), []
    job.stdout.readline()
    threading.Thread(target=lambda: ends.extend(map(float, job.stdout)), daemon=True).start()

    def step_s(sampled):
        first = len(ends)
        sample_history.sample(0, threading.Event()) if sampled else time.sleep(2)
        return (ends[-1] - ends[first]) / (len(ends) - 1 - first)

    used = sum(psutil.Process().cpu_times()[:4])
    for _ in range(options.pairs):
        first = order.random() < 0.5
        one, two = step_s(first), step_s(not first)
        ratios.append(one / two - 1 if first else two / one - 1)
    core = (sum(psutil.Process().cpu_times()[:4]) - used) / (2 * options.pairs)
    job.kill(), job.wait()
    reach, ratios, middle = int(0.98 * len(ratios) ** 0.5), sorted(ratios), statistics.median(ratios)
    low, high = ratios[len(ratios) // 2 - reach], ratios[len(ratios) // 2 + reach]
    print(
        f"a step during a spell: {middle:+.2%} (95%: {low:+.2%} to {high:+.2%}); the sampler takes {core:.1%} of a core"
    )
    print(f"at one second in 61: {middle / 61:+.3%} a step, and {core / 61:.3%} of a core")
    return middle < 0.02


def main():
    parts = {part.__name__: part for part in (shares, even, cost)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="|".join(parts))
    parser.add_argument("--jobs", type=int, default=4, help="at a time, for even")
    parser.add_argument("--first", type=int, default=0, help="seed, for even")
    parser.add_argument("--pairs", type=int, default=50, help="of timings, for cost")
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"there is no part called {unknown.pop()}")
    held = [parts[name](options) for name in options.parts]
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main())
