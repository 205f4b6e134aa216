"""Accuracy and cost of the search for stragglers. Usage: stragglers.py [shares|even|cost]... [--jobs N]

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
from whyhang.collect.windows import SampledRank

JOBS = Path(__file__).parent.parent / "tests" / "stragglers" / "jobs"
WHYHANG = str(Path(sys.executable).with_name("whyhang"))
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
PLANTED = [("plain", 0.008), ("plain", 0.02), ("plain", 0.05), ("plain", 0.2), ("tenth", 0.03), ("computing", 0.03)]
"""The kinds of delay of tests/stragglers/jobs/paced.py, each with its length in seconds."""
MAX_SHARE_ERROR = 0.1
MAX_SLOWDOWN = 0.02
EVEN_JOBS = 50
WINDOW_S = 2
SECONDS_PER_SAMPLED_SECOND = 61
"""A long run rests for 60 s after each second that it samples."""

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
    """Run a Python script under whyhang, and return its report and its output."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report")
        command = [WHYHANG, "run", "--dir", folder, "--json", report, "--", sys.executable, *map(str, arguments)]
        done = subprocess.run(command, env=ENVIRONMENT | {"TMPDIR": folder}, capture_output=True, text=True, check=True)
        return json.loads(report.read_text()), done.stdout + done.stderr


def shares(_):
    """Compare the share of time that a straggler is said to cost with the late rank's own timing of its delay."""
    errors = []
    for name, delay_s in PLANTED:
        report, output = watch(JOBS / "paced.py", name, 3, 30, delay_s)
        truth = float(re.search(r"rank 1 lost (\S+)", output)[1])
        found = sum(one["share_of_time"] for one in report["stragglers"] if one["ranks"] == [1])
        print(f"{name}, {delay_s * 1e3:.0f} ms: {truth:.0%} planted, {found:.0%} found")
        errors.append(abs(found - truth))
    return max(errors) <= MAX_SHARE_ERROR


def even(options):
    """Count the jobs with no straggler in which one is named. Several run at once, to make the machine busy."""
    seeds = range(options.first, options.first + EVEN_JOBS)
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        runs = list(pool.map(lambda seed: watch(JOBS / "even.py", seed), seeds))
    wrong = [seed for seed, (_, output) in zip(seeds, runs, strict=True) if "the others up" in output]
    undecided = sum(bool(report["gaps"]) for report, _ in runs)
    outcome = f"a rank is named in {wrong or 'none'}, and {undecided} cannot tell"
    print(f"{EVEN_JOBS} even jobs, {options.jobs} at a time: {outcome}")
    return not wrong


def own_cpu_s():
    times = psutil.Process().cpu_times()
    return times.user + times.system + times.children_user + times.children_system


def cost(options):
    """Compare the mean step during a sample window with that during a rest, in pairs of random order."""
    job = subprocess.Popen([sys.executable, "-W", "ignore", "-c", TIMED], env=ENVIRONMENT, stdout=subprocess.PIPE)
    sample_history = SampleHistory([SampledRank(pid=job.pid, rank=0, world_size=2)], None)
    step_ends = []
    job.stdout.readline()
    threading.Thread(target=lambda: step_ends.extend(map(float, job.stdout)), daemon=True).start()

    def mean_step_s(sampled):
        first = len(step_ends)
        if sampled:
            sample_history.sample(0, threading.Event())
        else:
            time.sleep(WINDOW_S)
        return (step_ends[-1] - step_ends[first]) / (len(step_ends) - 1 - first)

    order = random.Random(0)
    slowdowns = []
    cpu_before_s = own_cpu_s()
    for _ in range(options.pairs):
        samples_first = order.random() < 0.5
        step_s = {sampled: mean_step_s(sampled) for sampled in (samples_first, not samples_first)}
        slowdowns.append(step_s[True] / step_s[False] - 1)
    core = (own_cpu_s() - cpu_before_s) / (WINDOW_S * options.pairs)
    job.kill()
    job.wait()

    # The 95% interval of a median reaches 0.98 times the root of the count to each side.
    slowdowns.sort()
    reach = int(0.98 * len(slowdowns) ** 0.5)
    low = slowdowns[len(slowdowns) // 2 - reach]
    high = slowdowns[len(slowdowns) // 2 + reach]
    median = statistics.median(slowdowns)
    interval = f"95%: {low:+.2%} to {high:+.2%}"
    print(f"a step during a sample window: {median:+.2%} ({interval}); the sampler takes {core:.1%} of a core")
    period = SECONDS_PER_SAMPLED_SECOND
    print(f"at one second in {period}: {median / period:+.3%} a step, and {core / period:.3%} of a core")
    return median < MAX_SLOWDOWN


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
    within_limits = [parts[name](options) for name in options.parts]
    return 0 if all(within_limits) else 1


if __name__ == "__main__":
    sys.exit(main())
