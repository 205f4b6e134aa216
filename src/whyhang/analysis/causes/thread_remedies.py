"""What to try about a thread that does not go on."""

from whyhang.analysis.job import Job
from whyhang.analysis.nodes import Node
from whyhang.analysis.stacks import has
from whyhang.model.diagnosis import Cause

_REMEDIES = {
    "pipe": "Read a child's stdout and stderr while it runs (`communicate()`, a thread), or send them to a file. "
    "For a read, see why the other end neither writes nor closes.",
    "socket": "See whether the other end is alive, and give the call a time-out.",
    "file_lock": "Release the file lock before any collective or long wait, and see why its holder keeps it.",
    "disk": "See whether the mount answers (`ls` on it), or who should open the other end of the named pipe.",
    "prompt": "Answer the prompt, or remove the `breakpoint()` or `input()`.",
    "poll": "Find out what should end this wait, and give it a limit.",
    "lock": "Take locks in one order everywhere, hold none while waiting for a thread, and release them in `with`.",
    "signal": "Find the code that should put, set or release this, and why it no longer runs.",
    "store": "Find the rank that should set this key, and why it does not.",
    "running": "If this work should have ended by now, look at the loop's exit condition for this rank's data.",
    "device": "Its own GPU work does not finish: look for Xid lines in `dmesg`, and rerun with CUDA_LAUNCH_BLOCKING=1.",
}
_BY_WHAT = {
    "lock file": "Find out what should make or remove this file. If a dead run left a lock file behind, delete it.",
    "a retry": "Limit the retries, and print the error: it may be one that never goes away.",
    "stdin": _REMEDIES["prompt"] + " To debug one rank of a job, use `torch.distributed.breakpoint()`.",
    "read a multiprocessing": "Empty the queue before joining its writer, or call `cancel_join_thread()` there.",
    "from a multiprocessing": "See why its producer ended or stopped without saying so, and give `get` a time-out.",
    "asyncio": "See what each task awaits (`asyncio.all_tasks()`), and bound it with `asyncio.wait_for`.",
    "marked done": "Call `task_done()` in a `finally`, so that an error or a `continue` cannot skip it.",
    "process pool": "A Pool never notices a worker that died; ProcessPoolExecutor does, and raises an error.",
}
_GIL = "A native call keeps the GIL while it waits, which stops every other thread. Run it in a process of its own."
_FORKED_LOCK = (
    "The worker was forked while another thread held this lock, and nobody in the worker will release it. "
    'Use `multiprocessing_context="spawn"`, or make the lock anew in `worker_init_fn`.'
)
_NO_COMPLETION = (
    "It has issued fewer collectives than its peers, and may be waiting for one that paired wrongly. Rerun with "
    "TORCH_NCCL_BLOCKING_WAIT=1 (NCCL_BLOCKING_WAIT=1 before torch 2.2), so that each rank stops at the call itself."
)
_SEVERAL_GPUS = (
    "This rank copies between several GPUs while other ranks wait on them. Give each process one GPU, and evaluate "
    "with `model.module` rather than `replicate` or DataParallel."
)


def remedies_for(job: Job, cause: Cause, threads: list[Node], deepest: Node, working: bool) -> tuple[str, ...]:
    process = deepest.process
    if working and deepest.kind != "prompt":
        return ("Nothing, if this is meant to take long. If not, that line is where the time goes.",)
    if cause == "exit_hang" and deepest.thread and not deepest.thread.main and deepest.frame:
        return ("Tell that thread to stop when training ends, and join it; or start it with `daemon=True`.",)
    call = deepest.thread.syscall if deepest.thread else None
    is_shared = call is not None and not call.private
    if deepest.kind == "lock" and is_shared:
        return ("Processes share this lock. Take it in a `with`, and see whether one died while it held it.",)
    if deepest.thread and deepest.thread.holds_gil and call:
        return (_GIL,)
    if deepest.kind == "lock" and deepest.leads == [deepest]:
        return ("This thread already holds that lock. Use an RLock, or let a signal handler only set a flag.",)
    if deepest.kind == "lock" and process and process.forked and len(threads) == 1 and not deepest.leads:
        return (_FORKED_LOCK,)
    if any(has(deepest.stack, file) for file in ("parallel/replicate.py", "parallel/data_parallel.py")):
        return (_SEVERAL_GPUS,)
    if all(has(node.stack, "futures/thread.py") and node.what == "a future" for node in threads):
        return (
            "Tasks wait for other tasks of the same pool, which has no thread left. Give those a pool of their own.",
        )
    if deepest.kind == "device" and process and process.history and not process.history.completion_known:
        return (_NO_COMPLETION, _REMEDIES["device"])
    kind = next((node.kind for node in (deepest, *threads) if node.kind in _REMEDIES), None)
    if specific := [step for mark, step in _BY_WHAT.items() if any(mark in node.what for node in threads)]:
        steps = specific[:1]
    elif kind:
        steps = [_REMEDIES[kind]]
    elif process and process.pid and job.evidence.live:
        where = f" on {process.host}" if len(job.evidence.machines) > 1 else ""
        steps = [f"See which native call does not return: `py-spy dump --native --pid {process.pid}`{where}."]
    elif job.evidence.source == "run":
        steps = ["Read the end of its log."]
    else:
        steps = ["Read the end of its log. Next time, start the job under `whyhang run`, which sees its line."]
    if deepest.kind == "signal" and process and not process.probed:
        sign = "look for its traceback in the log" if job.evidence.source == "run" else "`whyhang run` would show it"
        steps.append(f"A thread that should answer may have died, often out of memory: {sign}.")
    if cause == "dataloader":
        steps.append("`num_workers=0` shows whether the fault needs a worker process.")
    return tuple(steps)
