"""What whyhang costs vLLM, in tokens a second. Usage: serving.py --python PYTHON [--seconds N] [--workers N]

PYTHON has vLLM for the CPU, as `tests/build-envs vllm` builds it. Two engines differ by more than the probe costs, so
one engine takes all the probe's hooks off and on between batches. What runs beside the steps, the probe's threads and
the supervisor, is given as a share of one core. The exit status is 1 unless the loss is shown to be under 1%.
"""

import argparse
import collections
import ctypes
import gc
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path

import psutil

MAX_LOSS = 0.01
REQUESTS = 4
TOKENS_A_REQUEST = 8
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 512,
    "max_position_embeddings": 256,
}
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # The scheduler is in this process, where its hook can be reached.
    "OMP_NUM_THREADS": "1",
    "TORCH_COMPILE_DISABLE": "1",
}


class Hooks:
    """The probe's hooks in one process. vLLM adds these methods to each of its workers."""

    def keep_to_a_core(self):
        """Two workers that share a core wait for each other through whole time slices."""
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[self.rank % len(cores)]})

    def stop_spinning(self):
        """A queue's reader spins for a second after each message. Without a core of its own, it holds up a worker."""
        from vllm.distributed.device_communicators.shm_broadcast import SpinCondition

        wait = SpinCondition.wait
        SpinCondition.record_read = lambda _: None
        SpinCondition.wait = lambda condition, **_: wait(condition, timeout_ms=1)  # Its wake-up can get lost.

    def find_hooks(self):
        self.hooks = []
        self.hook_times_s = collections.defaultdict(lambda: {True: [], False: []})
        for owner in gc.get_objects() + [kind for module in list(sys.modules.values()) for kind in classes_of(module)]:
            for name, value in list(vars(owner).items()) if issubclass(type(owner), type) else ():
                is_the_probes = type(value) is types.FunctionType and "whyhang/probe" in value.__code__.co_filename
                is_a_wrapper = is_the_probes and hasattr(value, "__wrapped__")
                if is_a_wrapper and (owner, name, value) not in self.hooks:
                    self.hooks.append((owner, name, value))

    def switch_hooks(self, on):
        for owner, name, wrapper in self.hooks:
            setattr(owner, name, wrapper if on else as_a_method(wrapper.__wrapped__))

    def time_hooks(self):
        """From now on, time each of the engine's hooks in place, without the method that it wraps."""
        for owner, name, wrapper in self.hooks:
            is_off_in_steps = ".device_communicators." in owner.__module__
            if owner.__module__.startswith("vllm") and not is_off_in_steps:
                setattr(owner, name, timed(wrapper, self.hook_times_s[name]))

    def spent_in_hooks_s(self):
        """Return the time in each hook. Medians leave out the times when the machine ran something else."""
        return {
            name: (statistics.median(times[True]) - statistics.median(times[False])) * sum(map(len, times.values()))
            for name, times in self.hook_times_s.items()
            if all(times.values())
        }


def classes_of(module):
    """vLLM freezes the heap, after which the collector lists none of what was on it."""
    return [value for value in list(getattr(module, "__dict__", {}).values()) if issubclass(type(value), type)]


def as_a_method(original):
    """ProcessGroup gives out its methods as bare functions, which would get no `self` (torch 2.13)."""
    if not isinstance(original, types.BuiltinFunctionType):
        return original
    return ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("PyInstanceMethod_New", ctypes.pythonapi))(original)


def timed(wrapper, times_s):
    """One call in eight goes past the hook, which shows what the timing itself takes."""
    original = wrapper.__wrapped__
    inside_s = 0.0

    def inner(*args, **kwargs):
        nonlocal inside_s
        began = time.perf_counter()
        result = original(*args, **kwargs)
        inside_s = time.perf_counter() - began
        return result

    def outer(*args, **kwargs):
        on = random.random() > 1 / 8
        function = wrapper if on else inner
        began = time.perf_counter()
        result = function(*args, **kwargs)
        times_s[on].append(time.perf_counter() - began - inside_s)
        return result

    wrapper.__closure__[wrapper.__code__.co_freevars.index("original")].cell_contents = inner
    return outer


def cpu_beside_the_steps_s():
    """Return the processor time of the supervisor, and of the probes' threads. Those block all signals."""
    own = psutil.Process()
    spent_s = sum(own.parent().cpu_times()[:4])
    for process in (own, *own.children(recursive=True)):
        for task in Path(f"/proc/{process.pid}/task").iterdir():
            status = (task / "status").read_text()
            if "7ffbfeff" in status and "ZMQbg" not in status:
                spent_s += int((task / "schedstat").read_text().split()[0]) / 1e9
    return spent_s


def measure(seconds, workers):
    import vllm

    Path("config.json").write_text(json.dumps(MODEL))
    llm = vllm.LLM(
        os.getcwd(),
        load_format="dummy",
        dtype="float32",
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=256,
        max_num_seqs=REQUESTS,
        tensor_parallel_size=workers,
        distributed_executor_backend="mp",
        worker_extension_cls="serving.Hooks",
    )
    here = Hooks()
    prompts = [{"prompt_token_ids": [3, 4, 5]}] * REQUESTS
    params = vllm.SamplingParams(max_tokens=TOKENS_A_REQUEST, ignore_eos=True, detokenize=False)

    def everywhere(method, *args):
        return getattr(here, method)(*args), llm.collective_rpc(method, args=args)

    def batch_s():
        began = time.perf_counter()
        llm.generate(prompts, params, use_tqdm=False)
        return time.perf_counter() - began

    if len(os.sched_getaffinity(0)) <= workers:
        llm.collective_rpc("keep_to_a_core")
        everywhere("stop_spinning")
    for _ in range(5):  # After these the probe has seen what a step calls.
        batch_s()
    everywhere("find_hooks")
    print("The engine is ready.", flush=True)
    times_s = {True: [], False: []}
    began, cpu_before_s = time.monotonic(), cpu_beside_the_steps_s()
    while seconds > 0:
        for on in random.sample([True, False], 2):
            everywhere("switch_hooks", on)
            times_s[on].append(batch_s())
            seconds -= min(times_s[on][-1], 1)  # A longer batch was suspended.
    share_beside = (cpu_beside_the_steps_s() - cpu_before_s) / (time.monotonic() - began)

    everywhere("switch_hooks", True)
    everywhere("time_hooks")
    began, batches = time.monotonic(), 0
    while time.monotonic() - began < 5:
        batch_s()
        batches += 1
    here_s, workers_s = everywhere("spent_in_hooks_s")
    each_s = {name: spent_s / (batches * TOKENS_A_REQUEST) for name, spent_s in (here_s | workers_s[0]).items()}
    hooks_s = sum(each_s.values())

    losses = sorted(1 - off_s / on_s for on_s, off_s in zip(times_s[True], times_s[False], strict=True))
    pairs = len(losses)
    middle, reach = pairs // 2, int(0.98 * pairs**0.5)  # The 95% interval of a median.
    step_s = statistics.median(times_s[False]) / TOKENS_A_REQUEST
    print(f"Without the hooks: {REQUESTS / step_s:.0f} tokens a second, {step_s * 1e3:.2f} ms a step")
    print(f"Loss in {pairs} pairs: {losses[middle]:.2%} ({losses[middle - reach]:.2%} to {losses[middle + reach]:.2%})")
    print(f"The engine's hooks, timed in place: {hooks_s * 1e6:.0f} us a step, or {hooks_s / step_s:.2%}")
    print("  " + ", ".join(f"{name} {spent_s * 1e6:.0f} us" for name, spent_s in each_s.items()))
    print(f"The supervisor and the probes' threads: {share_beside:.2%} of a core")
    return int(losses[middle + reach] >= MAX_LOSS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    if "WHYHANG_PROBE_DIR" in os.environ:
        return measure(options.seconds, options.workers)
    script = Path(__file__).resolve()
    with tempfile.TemporaryDirectory() as folder:
        whyhang = [Path(sys.executable).with_name("whyhang"), "run", "--dir", folder, "--"]
        environment = os.environ | ENVIRONMENT | {"PYTHONPATH": f"{script.parent}:{folder}"}
        alias = Path(folder, "vllm-0.32.0.dist-info")  # The CPU build has another name than vLLM asks for.
        alias.mkdir()
        (alias / "METADATA").write_text("Name: vllm\nVersion: 0.32.0+cpu\n")
        job = [os.path.abspath(options.python), script, *sys.argv[1:]]
        return subprocess.run([*whyhang, *job], cwd=folder, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
