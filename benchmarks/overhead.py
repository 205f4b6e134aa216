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

STEP_S = 0.020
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

def launch(main, size, backend="gloo"):
    def member(rank):
        dist.init_process_group(backend, init_method="file://" + store, rank=rank, world_size=size)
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
import ctypes, functools, gc, random, statistics, types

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

def probe_module(name):
    return next(module for known, module in sys.modules.items() if "whyhang" in known and known.endswith("." + name))

def switch(hooks, on):
    for owner, name, wrapper in hooks:
        setattr(owner, name, wrapper if on else as_it_was(owner, wrapper.__wrapped__))
    if hasattr(sys, "monitoring"):
        on_raise = probe_module("errors")._on_any_raise
        sys.monitoring.register_callback(4, sys.monitoring.events.RAISE, on_raise if on else None)

def find_pre_hooks():
    journal = probe_module("native_calls")._journal_native_calls
    return [found for found in gc.get_objects() if type(found) is functools.partial and found.func is journal]

def switch_pre_hooks(pre_hooks, on):
    probe_module("pre_hooks").remove_pre_hooks()
    for hook in pre_hooks if on else ():
        probe_module("pre_hooks").add_pre_hook(dist.group.WORLD, probe_module("native_calls")._HOOK_ID, hook)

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

# A step with the calls of a four-layer transformer under DDP. Its innermost modules do work that brings the step to its
# length, and pushes the hooks out of the caches. No hook runs in that work and it is most of the noise, so its time is
# left out of the difference. The clocks are the job's thread's, and a GPU's autograd thread's.
STEP = """
import threading

pairs, step_s, collectives = int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])
backend, only = sys.argv[4], sys.argv[5:]
device = "cpu" if backend == "gloo" else "cuda"
clocks = set()

def note_clock(*_):
    clocks.add(time.pthread_getcpuclockid(threading.get_ident()))

class Work:
    def __init__(self):
        self.weights = torch.randn(1024, 512)
        self.inputs = torch.randn(1, 1024)
        self.spent_s = 0

    def __call__(self):
        began = time.thread_time()
        hidden = nn.functional.layer_norm(self.inputs @ self.weights, (512,))
        nn.functional.dropout(nn.functional.gelu(hidden)).softmax(1)
        self.spent_s += time.thread_time() - began

class Leaf(nn.Module):
    def forward(self, tokens):
        work()
        return tokens

def main(rank):
    global work
    work = Work()
    layers = [nn.Sequential(*[Leaf() for _ in range(9)]) for _ in range(4)]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), *layers).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    batches = iter(torch.utils.data.DataLoader(range(10 ** 7), batch_size=1))
    tokens = torch.randn(2, 8).to(device)
    note_clock()
    weight = torch.ones(1, device=device, requires_grad=True)
    weight.register_hook(note_clock)
    weight.sum().backward()

    def step():
        # Returns the step's time, and the part of it outside the work.
        work.spent_s = 0
        began = sum(map(time.clock_gettime, clocks))
        next(batches)
        optimizer.zero_grad()
        loss = model(tokens).sum()
        loss.backward()
        work()
        optimizer.step()
        work()
        for _ in range(collectives):
            dist.all_reduce(loss.detach())
        whole_s = sum(map(time.clock_gettime, clocks)) - began
        return whole_s, whole_s - work.spent_s

    for _ in range(8):
        whole_s, outside_s = map(statistics.median, zip(*[step() for _ in range(5)]))
        rows = len(work.inputs) * (step_s - outside_s) / (whole_s - outside_s)
        work.inputs = torch.randn(max(round(rows), 1), 1024)

    hooks = [hook for hook in find_hooks() if not only or hook[1] in only]
    pre_hooks = find_pre_hooks()
    after_step = {} if only else getattr(sys.modules["torch.optim.optimizer"], "_global_optimizer_post_hooks", {})
    registered = dict(after_step)
    assert hooks, "the probe is not running"

    def timed(on):
        switch(hooks, on)
        switch_pre_hooks(pre_hooks, on or bool(only))
        after_step.clear()
        if on:
            after_step.update(registered)
        step()  # The interpreter adapts to the change.
        return step()

    timings = []
    order = random.Random(0)
    began = time.monotonic()
    thread_before_s = probe_thread_cpu_s()
    for _ in range(pairs):
        first = order.random() < 0.5
        timings.append({on: timed(on) for on in (first, not first)})
    thread_share = (probe_thread_cpu_s() - thread_before_s) / (time.monotonic() - began)

    recorded_per_step = 0
    if "TORCH_FR_BUFFER_SIZE" in os.environ:
        count = getattr(dist.group.WORLD, "_get_sequence_number_for_group", int)
        before = count()
        step()
        recorded_per_step = count() - before
    whole_s = statistics.median(pair[False][0] for pair in timings)
    added = [pair[True][1] - pair[False][1] for pair in timings]
    print(recorded_per_step, whole_s, *median_with_interval(added), thread_share)

launch(main, 1, backend)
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
    value = torch.ones(1).to("cpu" if sys.argv[2] == "gloo" else "cuda")
    dist.all_reduce(value)
    hooks = find_hooks()
    pre_hooks = find_pre_hooks()

    def timed(on):
        switch(hooks, on)
        switch_pre_hooks(pre_hooks, on)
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

launch(main, 1, sys.argv[2])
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
    low_s: float
    added_s: float
    """What the hooks add to a step. `low_s` and `high_s` bound its 95% interval."""
    high_s: float
    thread_share: float


def step(options):
    """Measure what all the hooks add to a training step of 20 ms."""
    arguments = [str(options.pairs), str(STEP_S), str(options.collectives), options.backend, *options.only]
    with watched(options.python, SWITCHING + STEP, *arguments) as (supervisor, folder):
        assert supervisor.wait() == 0, "the job has failed"
        timing = StepTiming(*last_numbers((folder / "output").read_text()))
    interval = f"95%: {timing.low_s * 1e6:+.0f} to {timing.high_s * 1e6:+.0f}"
    hooks = f"{timing.added_s * 1e6:+.0f} us ({interval}), or {timing.added_s / STEP_S:.2%} of {STEP_S * 1e3:.0f} ms"
    print(f"a step of {timing.step_s * 1e3:.1f} ms: the hooks add {hooks}")
    print(f"the probe's thread: {timing.thread_share:.2%} of a core")
    recording_s = 0
    if timing.recorded_per_step:
        recording_s = timing.recorded_per_step * recording_seconds(options.python)
        print(f"the Flight Recorder, which whyhang has switched on: {recording_s * 1e6:+.0f} us a step")
    return (timing.added_s + recording_s) / STEP_S < MAX_STEP_COST


def journal(options):
    """Measure what a collective pays that Python makes 40 frames deep."""
    with watched(options.python, SWITCHING + COLLECTIVES, str(options.pairs), options.backend) as (supervisor, folder):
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


def share_of_a_core(process, seconds):
    cpu_before_s = cpu_seconds(process)
    began = time.monotonic()
    time.sleep(seconds)
    return (cpu_seconds(process) - cpu_before_s) / (time.monotonic() - began)


def supervisor(options):
    """Measure the supervisor of a healthy job, and its children. At first it samples the ranks more often."""
    with watched(options.python, EIGHT_RANKS) as (process, folder):
        wait_for_output(process, folder, "steady")
        early, late = [share_of_a_core(process, options.seconds / 2) for _ in range(2)]
        memory_mb = process.memory_info().rss / 1e6
    halves = f"{early:.2%} of a core for {options.seconds / 2:.0f} s, and then {late:.2%}"
    print(f"supervisor of eight ranks: {halves}; {memory_mb:.0f} MB")
    return late < MAX_SUPERVISOR_SHARE and memory_mb < MAX_SUPERVISOR_MB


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
    parser.add_argument("--backend", default="gloo", help="for step and journal; nccl needs a GPU, or the stand-in")
    parser.add_argument("--collectives", type=int, default=0, help="for step: how many Python makes, beside DDP's")
    parser.add_argument("--only", nargs="+", default=[], help="for step: the wrapped functions to switch, by name")
    parser.add_argument("--seconds", type=int, default=600, help="for supervisor and flat")
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"there is no part called {unknown.pop()}")
    within_limits = [parts[name](options) for name in options.parts]
    return 0 if all(within_limits) else 1


if __name__ == "__main__":
    sys.exit(main())
