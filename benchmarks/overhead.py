"""What whyhang costs a healthy job. Usage: overhead.py [PART]... [--python P] [--pairs N] [--seconds N]

Every figure is CPU time, or a difference between neighbouring measurements, so that a busy machine matters little.
The exit status is 1 if a limit is missed.
"""

import argparse
import contextlib
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

WHYHANG = [str(Path(sys.executable).with_name("whyhang")), "run", "--"]

MAX_STEP_COST = 0.005
MAX_COLLECTIVE_COST_S = 20e-6
MAX_EVENT_LOOP_COST = 0.02
MAX_START_COST_S = 0.010
MAX_SUPERVISOR_SHARE = 0.01
MAX_SUPERVISOR_MB = 60
MAX_MEMORY_GROWTH = 1.02
MAX_OTHER_GROWTH = 1.5

PRELUDE = """
import multiprocessing, os, sys, tempfile, time
import torch, torch.distributed as dist
from torch import nn

def launch(main, size):
    def member(rank):
        dist.init_process_group("gloo", init_method="file://" + store, rank=rank, world_size=size)
        main(rank)

    store = os.path.join(tempfile.mkdtemp(), "store")
    ranks = [multiprocessing.get_context("fork").Process(target=member, args=(rank,)) for rank in range(size)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))
"""

# Two processes differ by more than the probe costs, so one process takes its hooks off and on between steps.
SWITCHING = """
import ctypes, gc, random, statistics, types

def find_hooks():
    hooks = []
    for owner in gc.get_objects():
        if not issubclass(type(owner), (type, types.ModuleType)):
            continue
        for name, value in list(vars(owner).items()):
            is_the_probes = type(value) is types.FunctionType and "whyhang/probe" in value.__code__.co_filename
            if is_the_probes and hasattr(value, "_whyhang"):
                hooks.append((owner, name, value))
    return hooks

def as_it_was(owner, original):
    # ProcessGroup gives out its methods as bare functions, which would get no `self` (torch 2.13).
    if not isinstance(owner, type) or not isinstance(original, types.BuiltinFunctionType):
        return original
    return ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("PyInstanceMethod_New", ctypes.pythonapi))(original)

def switch(hooks, on):
    for owner, name, wrapper in hooks:
        setattr(owner, name, wrapper if on else as_it_was(owner, wrapper.__wrapped__))
    if hasattr(sys, "monitoring"):
        sys.monitoring.set_events(4, sys.monitoring.events.RAISE if on else 0)

def probe_thread_cpu_s():
    # The probe's thread is the one that blocks all signals.
    tids = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
    (tid,) = [tid for tid in tids if "7ffbfeff" in open("/proc/self/task/%s/status" % tid).read()]
    return int(open("/proc/self/task/%s/schedstat" % tid).read().split()[0]) / 1e9

def median_with_interval(values):
    # The 95% interval of a median reaches 0.98 times the root of the count to each side.
    values = sorted(values)
    middle = len(values) // 2
    reach = int(0.98 * len(values) ** 0.5)
    return values[middle - reach], values[middle], values[middle + reach]
"""

STEP = """
def main(rank):
    only = sys.argv[3:]
    width = int(sys.argv[2])
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width)
    model = nn.parallel.DistributedDataParallel(nn.TransformerEncoder(layer, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    batches = iter(torch.utils.data.DataLoader(range(10 ** 7), batch_size=1))
    tokens = torch.randn(width // 4, 2, width)

    def step():
        began = time.process_time()
        next(batches)
        optimizer.zero_grad()
        model(tokens).pow(2).mean().backward()
        optimizer.step()
        return time.process_time() - began

    step()
    step()
    hooks = [hook for hook in find_hooks() if not only or hook[1] in only]
    after_step = {} if only else getattr(sys.modules["torch.optim.optimizer"], "_global_optimizer_post_hooks", {})
    registered = dict(after_step)
    assert hooks, "the probe is not running"

    def timed(on):
        switch(hooks, on)
        after_step.clear()
        if on:
            after_step.update(registered)
        step()  # The interpreter adapts to the change.
        return step() + step()

    pairs = []
    order = random.Random(0)
    began = time.monotonic()
    thread_before_s = probe_thread_cpu_s()
    for _ in range(int(sys.argv[1])):
        first = order.random() < 0.5
        pairs.append({on: timed(on) for on in (first, not first)})
    thread_share = (probe_thread_cpu_s() - thread_before_s) / (time.monotonic() - began)

    recorded_per_step = 0
    if "TORCH_FR_BUFFER_SIZE" in os.environ:
        count = getattr(dist.group.WORLD, "_get_sequence_number_for_group", int)
        before = count()
        step()
        recorded_per_step = count() - before
    step_s = statistics.median(pair[False] for pair in pairs) / 2
    slowdowns = [pair[True] / pair[False] - 1 for pair in pairs]
    print(recorded_per_step, step_s, *median_with_interval(slowdowns), thread_share)

launch(main, 1)
"""

# An event loop that makes, awaits, times out and cancels tasks, and does nothing else.
TASKS = """
import asyncio

async def rollout(queue):
    for number in range(4):
        await asyncio.sleep(0)
    await queue.put(number)

async def batch():
    queue = asyncio.Queue(8)
    tasks = [asyncio.ensure_future(rollout(queue)) for _ in range(64)]
    spare = [asyncio.ensure_future(rollout(asyncio.Queue())) for _ in range(4)]
    for _ in tasks:
        await asyncio.wait_for(queue.get(), 60)
        if spare:
            spare.pop().cancel()
    await asyncio.gather(*tasks, asyncio.get_running_loop().run_in_executor(None, int))

async def main():
    await asyncio.sleep(1.5)  # The probe's thread starts.
    hooks = find_hooks()

    async def timed(on):
        switch(hooks, on)
        await batch()
        began = time.thread_time()
        await batch()
        return time.thread_time() - began

    slowdowns = []
    order = random.Random(0)
    began = time.monotonic()
    thread_before_s = probe_thread_cpu_s()
    for _ in range(int(sys.argv[1])):
        first = order.random() < 0.5
        pair = {on: await timed(on) for on in (first, not first)}
        slowdowns.append(pair[True] / pair[False] - 1)
        if sys.argv[2] == "trains":
            torch.ones(1, requires_grad=True).sum().backward()
    thread_share = (probe_thread_cpu_s() - thread_before_s) / (time.monotonic() - began)
    print(*median_with_interval(slowdowns), thread_share)

asyncio.run(main())
"""

RECORDING = """
def main(rank, depth=30):
    if depth:
        return main(rank, depth - 1)
    value = torch.ones(1)
    rounds = []
    for _ in range(20):
        began = time.process_time()
        for _ in range(500):
            dist.all_reduce(value)
        rounds.append((time.process_time() - began) / 500)
    print(min(rounds))

launch(main, 1)
"""

COLLECTIVES = """
def main(rank, depth=30):
    if depth:
        return main(rank, depth - 1)
    value = torch.ones(1)
    dist.all_reduce(value)
    hooks = find_hooks()

    def timed(on):
        switch(hooks, on)
        dist.all_reduce(value)
        began = time.thread_time()
        for _ in range(20):
            dist.all_reduce(value)
        return (time.thread_time() - began) / 20

    added = []
    order = random.Random(0)
    for _ in range(int(sys.argv[1])):
        first = order.random() < 0.5
        pair = {on: timed(on) for on in (first, not first)}
        added.append(pair[True] - pair[False])
    print(*median_with_interval(added))

launch(main, 1)
"""

INSTALLING = """
import sys, time
boot = sys.modules["whyhang_boot"]
call = boot._call
boot._call = lambda *_: None
import torch
began = time.process_time()
call("hooks", "install")
print(time.process_time() - began)
"""

EIGHT_RANKS = """
def main(rank):
    weight = torch.ones(4, requires_grad=True)
    for _ in range(2000):  # Fills the Flight Recorders.
        dist.all_reduce(weight.data.zero_())
    if rank == 0:
        time.sleep(10)  # An evaluation is captured, and that loads the analysis into the supervisor.
    dist.barrier()
    print("steady", flush=True)
    while True:
        weight.sum().backward()
        dist.all_reduce(weight.grad)
        time.sleep(0.1)

launch(main, 8)
"""

SHORT_EPOCHS = """
class Flaky(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        try:
            return nn.Identity()(*[]) if index == 0 else torch.ones(4)
        except TypeError:  # A caught error makes each worker write a file.
            return torch.zeros(4)

def main(rank):
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    while True:
        for batch in torch.utils.data.DataLoader(Flaky(), num_workers=2):
            model(batch).sum().backward()
            optimizer.step()
        print("epoch", flush=True)
        time.sleep(0.5)

launch(main, 2)
"""


@contextlib.contextmanager
def watched(python, program, *arguments):
    """Run a program under whyhang. Yield the supervisor, and the folder that has the job's files and `output`."""
    with tempfile.TemporaryDirectory() as name, open(f"{name}/output", "w") as output:
        settings = {"TMPDIR": name, "XDG_STATE_HOME": name, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        command = [*WHYHANG, python, "-W", "ignore", "-c", PRELUDE + program, *arguments]
        supervisor = psutil.Popen(command, env=os.environ | settings, stdout=output)
        try:
            yield supervisor, Path(name)
        finally:
            if supervisor.poll() is None:
                supervisor.terminate()
            supervisor.wait()


def wait_for_output(supervisor, folder, text):
    while text not in (folder / "output").read_text():
        assert supervisor.poll() is None, "the job has ended"
        time.sleep(0.5)


def cpu_seconds(process):
    times = process.cpu_times()
    return times.user + times.system + times.children_user + times.children_system


def last_numbers(text):
    return [float(word) for word in text.splitlines()[-1].split()]


def recording_seconds(python):
    """Return what the Flight Recorder adds to a collective. It cannot be switched within one process."""

    def cost(size):
        environment = os.environ | {"TORCH_FR_BUFFER_SIZE": size, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        return last_numbers(subprocess.check_output([python, "-c", PRELUDE + RECORDING], env=environment, text=True))[0]

    return max(statistics.median(cost("2000") - cost("0") for _ in range(5)), 0)


class StepTiming(NamedTuple):
    """What the program STEP prints."""

    recorded_per_step: float
    """The collectives of one step, if whyhang has switched the Flight Recorder on."""
    step_s: float
    low: float
    median: float
    """The hooks' share of a step. `low` and `high` bound its 95% interval."""
    high: float
    thread_share: float


def time_steps(python, width, pairs, only=()):
    with watched(python, SWITCHING + STEP, str(pairs), str(width), *only) as (supervisor, folder):
        assert supervisor.wait() == 0, "the job has failed"
        timing = StepTiming(*last_numbers((folder / "output").read_text()))
    hooks = f"hooks {timing.median:+.2%} (95%: {timing.low:+.2%} to {timing.high:+.2%})"
    print(f"step of {timing.step_s * 1e3:.1f} ms: {hooks}, or {timing.median * timing.step_s * 1e6:+.0f} us")
    return timing


def step(options):
    """Measure what a training step pays.

    The narrow model makes the same calls in less time, and so shows the hooks' cost through less noise.
    """
    wide = time_steps(options.python, width=128, pairs=options.pairs)
    narrow = time_steps(options.python, width=4, pairs=2 * options.pairs)
    recording_s = 0
    if narrow.recorded_per_step:
        recording_s = narrow.recorded_per_step * recording_seconds(options.python)
        print(f"the Flight Recorder, which whyhang has switched on: {recording_s * 1e6:+.0f} us a step")
    cost = (narrow.median * narrow.step_s + recording_s) / wide.step_s + wide.thread_share
    print(f"with the probe's thread ({wide.thread_share:.2%} of a core): {cost:.2%} of the wide model's step")
    return max(cost, wide.low) < MAX_STEP_COST


def journal(options):
    """Measure what gloo's calls pay: DDP's in each step, and one that Python makes 40 frames deep."""
    time_steps(options.python, width=4, pairs=2 * options.pairs, only=["prepare_for_backward"])
    with watched(options.python, SWITCHING + COLLECTIVES, str(options.pairs)) as (supervisor, folder):
        assert supervisor.wait() == 0, "the job has failed"
        low, median, high = last_numbers((folder / "output").read_text())
    print(f"a collective: {median * 1e6:+.1f} us (95%: {low * 1e6:+.1f} to {high * 1e6:+.1f})")
    return median < MAX_COLLECTIVE_COST_S


def tasks(options):
    """Measure what an event loop pays.

    A loop that makes no steps is captured again and again, and the probe's thread then reads every task.
    """
    costs = []
    for mode, label in (("trains", "with steps"), ("quiet", "with no steps")):
        with watched(options.python, SWITCHING + TASKS, str(3 * options.pairs), mode) as (supervisor, folder):
            assert supervisor.wait() == 0, "the job has failed"
            low, median, high, thread = last_numbers((folder / "output").read_text())
        hooks = f"hooks {median:+.2%} (95%: {low:+.2%} to {high:+.2%})"
        print(f"an event loop {label}: {hooks}, the probe's thread {thread:.2%}, in all {median + thread:.2%}")
        costs.append(median + thread)
    return max(costs) < MAX_EVENT_LOOP_COST


def start(options):
    """Measure what the start of Python pays, and what `import torch` does."""

    def cost(environment):
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([options.python, "-c", "pass"], env=environment, check=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    listing = subprocess.run([*WHYHANG, "env", "-0"], capture_output=True, text=True, check=True).stdout
    injected = dict(entry.split("=", 1) for entry in listing.split("\0") if entry)
    with tempfile.TemporaryDirectory() as folder:
        injected["WHYHANG_PROBE_DIR"] = folder
        pairs = [(cost(injected), cost(os.environ)) for _ in range(200)]
        command = [options.python, "-W", "ignore", "-c", INSTALLING]
        runs = [subprocess.check_output(command, env=injected) for _ in range(5)]
    bare_s = statistics.median(off for _, off in pairs)
    added_s = statistics.median(on - off for on, off in pairs)
    hooks_s = statistics.median(map(float, runs))
    print(f"Python start of {bare_s * 1e3:.1f} ms: {added_s * 1e3:+.1f} ms; `import torch`: {hooks_s * 1e3:+.1f} ms")
    return added_s < MAX_START_COST_S


def supervisor(options):
    """Measure the supervisor of a healthy job for a minute."""
    with watched(options.python, EIGHT_RANKS) as (process, folder):
        wait_for_output(process, folder, "steady")
        time.sleep(10)
        cpu_before_s = cpu_seconds(process)
        began = time.monotonic()
        time.sleep(60)
        share = (cpu_seconds(process) - cpu_before_s) / (time.monotonic() - began)
        memory_mb = process.memory_info().rss / 1e6
    print(f"supervisor of eight ranks: {share:.2%} of a core, {memory_mb:.0f} MB")
    return share < MAX_SUPERVISOR_SHARE and memory_mb < MAX_SUPERVISOR_MB


def usage(supervisor, rank, folder):
    """Return each resource that might leak, by its label."""
    sizes = []
    for file in folder.glob("whyhang*/**/*"):
        with contextlib.suppress(OSError):
            sizes.append(file.stat().st_size)
    return {
        "supervisor's MB": supervisor.memory_info().rss / 1e6,
        "supervisor's descriptors": supervisor.num_fds(),
        "a rank's MB": rank.memory_info().rss / 1e6,
        "a rank's descriptors": rank.num_fds(),
        "files": len(sizes),
        "kB on disk": sum(sizes) / 1e3,
    }


def flat(options):
    """Check that nothing grows, by comparing the highest value in the second tenth of the run with that in the last."""
    samples = []
    with watched(options.python, SHORT_EPOCHS) as (process, folder):
        wait_for_output(process, folder, "epoch")
        status_file = next(folder.glob("whyhang-*/*.status"))
        rank = psutil.Process(int(status_file.stem))
        end = time.monotonic() + options.seconds
        while time.monotonic() < end:
            samples.append(usage(process, rank, folder))
            time.sleep(0.2)
        workers = 2 * (folder / "output").read_text().count("epoch")
    print(f"{options.seconds} s with {workers} loader workers:")
    tenth = len(samples) // 10
    is_flat = True
    for label in samples[0]:
        early = max(sample[label] for sample in samples[tenth : 2 * tenth])
        late = max(sample[label] for sample in samples[-tenth:])
        print(f"  {label}: {early:.1f}, then {late:.1f}")
        max_growth = MAX_MEMORY_GROWTH if "MB" in label else MAX_OTHER_GROWTH
        if late > early * max_growth:
            is_flat = False
    return is_flat


def main():
    parts = {part.__name__: part for part in (step, journal, tasks, start, supervisor, flat)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="|".join(parts))
    parser.add_argument("--python", default=sys.executable, help="the job's interpreter, which has torch")
    parser.add_argument("--pairs", type=int, default=800, help="of timings, for step")
    parser.add_argument("--seconds", type=int, default=600, help="for flat")
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"there is no part called {unknown.pop()}")
    within_limits = [parts[name](options) for name in options.parts]
    return 0 if all(within_limits) else 1


if __name__ == "__main__":
    sys.exit(main())
