"""What whyhang costs a healthy job. Usage: overhead.py [step|tasks|start|supervisor|flat]... [--python P] [--seconds N]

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

import psutil

WHYHANG = [str(Path(sys.executable).with_name("whyhang")), "run", "--"]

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
    [rank.start() for rank in ranks]
    [rank.join() for rank in ranks]
    sys.exit(any(rank.exitcode for rank in ranks))
"""

# Two processes differ by more than the probe costs, so one process takes its hooks off and on between steps.
STEP = """
import gc, random, statistics

def hooks():
    owners = [o for o in gc.get_objects() if issubclass(type(o), (type, type(sys)))]
    found = [(o, n, f) for o in owners for n, f in list(vars(o).items()) if type(f) is type(hooks)]
    return [(o, n, f) for o, n, f in found if "whyhang/probe" in f.__code__.co_filename and hasattr(f, "_whyhang")]

def main(rank):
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

    step(), step()
    patched, after_step = hooks(), getattr(sys.modules["torch.optim.optimizer"], "_global_optimizer_post_hooks", {})
    registered = dict(after_step)
    assert patched, "the probe is not running"

    def timed(on):
        for owner, name, wrapper in patched:
            setattr(owner, name, wrapper if on else wrapper.__wrapped__)
        after_step.clear()
        after_step.update(registered if on else {})
        if hasattr(sys, "monitoring"):
            sys.monitoring.set_events(4, sys.monitoring.events.RAISE if on else 0)
        step()  # The interpreter adapts to the change.
        return step() + step()

    def own_thread():
        tasks = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
        blocks_all = [t for t in tasks if "7ffbfeff" in open("/proc/self/task/%s/status" % t).read()]
        assert len(blocks_all) == 1
        return int(open("/proc/self/task/%s/schedstat" % blocks_all[0]).read().split()[0]) / 1e9

    pairs, order, began, thread = [], random.Random(0), time.monotonic(), own_thread()
    for _ in range(int(sys.argv[1])):
        first = order.random() < 0.5
        one, two = timed(first), timed(not first)
        pairs.append((one, two) if first else (two, one))
    share = (own_thread() - thread) / (time.monotonic() - began)
    ratios = sorted(on / off - 1 for on, off in pairs)
    reach = int(0.98 * len(ratios) ** 0.5)
    middle = len(ratios) // 2
    count = getattr(dist.group.WORLD, "_get_sequence_number_for_group", int)
    before, _ = count(), step()
    print((count() - before) * ("TORCH_FR_BUFFER_SIZE" in os.environ), end=" ")
    print(statistics.median(off for _, off in pairs) / 2, *ratios[middle - reach : middle + reach + 1 : reach], share)

launch(main, 1)
"""

# The same process again, whose loop makes, awaits, times out and cancels tasks, and does nothing else.
TASKS = (
    STEP.partition("def main")[0]
    + """
import asyncio

async def rollout(queue):
    for turn in range(4):
        await asyncio.sleep(0)
    await queue.put(turn)

async def batch():
    queue = asyncio.Queue(8)
    tasks = [asyncio.ensure_future(rollout(queue)) for _ in range(64)]
    spare = [asyncio.ensure_future(rollout(asyncio.Queue())) for _ in range(4)]
    for _ in tasks:
        await asyncio.wait_for(queue.get(), 60)
        spare and spare.pop().cancel()
    await asyncio.gather(*tasks, asyncio.get_running_loop().run_in_executor(None, int))

async def main():
    await asyncio.sleep(1.5)  # The probe's thread starts.
    patched, order, ratios = hooks(), random.Random(0), []

    async def timed(on):
        for owner, name, wrapper in patched:
            setattr(owner, name, wrapper if on else wrapper.__wrapped__)
        if hasattr(sys, "monitoring"):
            sys.monitoring.set_events(4, sys.monitoring.events.RAISE if on else 0)
        await batch()
        began = time.thread_time()
        await batch()
        return time.thread_time() - began

    def own_thread():
        tasks = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
        blocks_all = [t for t in tasks if "7ffbfeff" in open("/proc/self/task/%s/status" % t).read()]
        return int(open("/proc/self/task/%s/schedstat" % blocks_all[0]).read().split()[0]) / 1e9

    began, thread = time.monotonic(), own_thread()
    for _ in range(int(sys.argv[1])):
        first = order.random() < 0.5
        one, two = await timed(first), await timed(not first)
        ratios.append(one / two - 1 if first else two / one - 1)
        if sys.argv[2] == "trains":
            torch.ones(1, requires_grad=True).sum().backward()
    share = (own_thread() - thread) / (time.monotonic() - began)
    reach, middle = int(0.98 * len(ratios) ** 0.5), len(ratios) // 2
    print(*sorted(ratios)[middle - reach : middle + reach + 1 : reach], share)

asyncio.run(main())
"""
)

RECORDING = """
def main(rank, depth=30):
    if depth:
        return main(rank, depth - 1)
    value, rounds = torch.ones(1), []
    for _ in range(20):
        began = time.process_time()
        for _ in range(500):
            dist.all_reduce(value)
        rounds.append((time.process_time() - began) / 500)
    print(min(rounds))

launch(main, 1)
"""

INSTALLING = """
import sys, time
boot = sys.modules["whyhang_boot"]
call, boot._call = boot._call, lambda *_: None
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
    time.sleep(10 * (rank == 0))  # An evaluation is captured, and that loads the analysis into the supervisor.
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
    """What the Flight Recorder adds to a collective. It cannot be switched within one process."""

    def cost(size):
        environment = os.environ | {"TORCH_FR_BUFFER_SIZE": size, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        return last_numbers(subprocess.check_output([python, "-c", PRELUDE + RECORDING], env=environment, text=True))[0]

    return max(statistics.median(cost("2000") - cost("0") for _ in range(5)), 0)


def step(options):
    """The narrow model makes the same calls in less time, and so shows the hooks' cost through less noise."""
    results = []
    for width, pairs in ((128, options.pairs), (4, 2 * options.pairs)):
        with watched(options.python, STEP, str(pairs), str(width)) as (supervisor, folder):
            assert supervisor.wait() == 0, "the job has failed"
            recorded, seconds, low, middle, high, thread = last_numbers((folder / "output").read_text())
        interval = f"95%: {low:+.2%} to {high:+.2%}"
        print(f"step of {seconds * 1e3:.1f} ms: hooks {middle:+.2%} ({interval}), or {middle * seconds * 1e6:+.0f} us")
        results.append((seconds, low, middle, thread))
    (seconds, low, _, thread), (narrow_seconds, _, narrow, _) = results
    recording = recorded and recorded * recording_seconds(options.python)
    if recorded:
        print(f"the Flight Recorder, which whyhang has switched on: {recording * 1e6:+.0f} us a step")
    cost = (narrow * narrow_seconds + recording) / seconds + thread
    print(f"with the probe's thread ({thread:.2%} of a core): {cost:.2%} of the wide model's step")
    return max(cost, low) < 0.005


def tasks(options):
    """A loop that makes no steps is captured again and again, and the probe's thread then reads every task."""
    held = True
    for mode, label in (("trains", "with steps"), ("quiet", "with no steps")):
        with watched(options.python, TASKS, str(3 * options.pairs), mode) as (supervisor, folder):
            assert supervisor.wait() == 0, "the job has failed"
            low, middle, high, thread = last_numbers((folder / "output").read_text())
        hooks = f"hooks {middle:+.2%} (95%: {low:+.2%} to {high:+.2%})"
        print(f"an event loop {label}: {hooks}, the probe's thread {thread:.2%}, in all {middle + thread:.2%}")
        held &= middle + thread < 0.02
    return held


def start(options):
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
    added, probe = statistics.median(on - off for on, off in pairs), statistics.median(map(float, runs))
    bare = statistics.median(off for _, off in pairs)
    print(f"Python start of {bare * 1e3:.1f} ms: {added * 1e3:+.1f} ms; `import torch`: {probe * 1e3:+.1f} ms")
    return added < 0.010


def supervisor(options):
    with watched(options.python, EIGHT_RANKS) as (process, folder):
        wait_for_output(process, folder, "steady")
        time.sleep(10)
        used, began = cpu_seconds(process), time.monotonic()
        time.sleep(60)
        share, memory = (cpu_seconds(process) - used) / (time.monotonic() - began), process.memory_info().rss / 1e6
    print(f"supervisor of eight ranks: {share:.2%} of a core, {memory:.0f} MB")
    return share < 0.01 and memory < 60


def flat(options):
    """The highest value in the second tenth of the run, and in the last."""
    names = (
        "supervisor's MB",
        "supervisor's descriptors",
        "a rank's MB",
        "a rank's descriptors",
        "files",
        "kB on disk",
    )
    samples = []
    with watched(options.python, SHORT_EPOCHS) as (process, folder):
        wait_for_output(process, folder, "epoch")
        rank, end = (
            psutil.Process(int(next(folder.glob("whyhang-*/*.status")).stem)),
            time.monotonic() + options.seconds,
        )
        while time.monotonic() < end:
            sizes = []
            for file in folder.glob("whyhang*/**/*"):
                with contextlib.suppress(OSError):
                    sizes.append(file.stat().st_size)
            usage = [value for one in (process, rank) for value in (one.memory_info().rss / 1e6, one.num_fds())]
            samples.append((*usage, len(sizes), sum(sizes) / 1e3))
            time.sleep(0.2)
        workers = 2 * (folder / "output").read_text().count("epoch")
    tenth, held = len(samples) // 10, True
    print(f"{options.seconds} s with {workers} loader workers:")
    for name, column in zip(names, zip(*samples, strict=True), strict=True):
        early, late = max(column[tenth : 2 * tenth]), max(column[-tenth:])
        print(f"  {name}: {early:.1f}, then {late:.1f}")
        held &= late <= early * (1.02 if "MB" in name else 1.5)
    return held


def main():
    parts = {part.__name__: part for part in (step, tasks, start, supervisor, flat)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="|".join(parts))
    parser.add_argument("--python", default=sys.executable, help="the job's interpreter, which has torch")
    parser.add_argument("--pairs", type=int, default=800, help="of timings, for step")
    parser.add_argument("--seconds", type=int, default=600, help="for flat")
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"there is no part called {unknown.pop()}")
    held = [parts[name](options) for name in options.parts]
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main())
