"""Bottoms made of threads: locks, loaders, I/O, loops and shutdown."""

from msgspec.structs import replace

from whyhang.analysis.causes import words
from whyhang.analysis.causes.absence import finished_early
from whyhang.analysis.devices import describe_gpus
from whyhang.analysis.graph import Bottom, Graph
from whyhang.analysis.job import Job
from whyhang.analysis.nodes import Node
from whyhang.analysis.stacks import function_at, has, in_shutdown
from whyhang.analysis.waits import computes
from whyhang.model.diagnosis import Cause, Confidence, Finding
from whyhang.model.process import Thread
from whyhang.model.ranks import name_ranks

_IO = frozenset({"pipe", "socket", "file_lock", "disk", "prompt"})
_REMEDIES = {
    "pipe": "Read a child's stdout and stderr while it runs (`communicate()`, a thread), or send them to a file. "
    "For a read, see why the other end neither writes nor closes.",
    "socket": "See whether the other end is alive, and give the call a time-out.",
    "file_lock": "Release the file lock before any collective or long wait, and see why its holder keeps it.",
    "disk": "See whether the mount answers (`ls` on it), or who should open the other end of the named pipe.",
    "prompt": "Answer the prompt, or remove the `breakpoint()` or `input()`.",
    "poll": "Find out what should end this wait. If it is a lock file that a dead run left behind, delete it.",
    "lock": "Take locks in one order everywhere, hold none while waiting for a thread, and release them in `with`.",
    "signal": "Find the code that should put, set or release this, and why it no longer runs.",
    "store": "Find the rank that should set this key, and why it does not.",
    "running": "If this work should have ended by now, look at the loop's exit condition for this rank's data.",
    "device": "Its own GPU work does not finish: look for Xid lines in `dmesg`, and rerun with CUDA_LAUNCH_BLOCKING=1.",
}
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


def explain_threads(graph: Graph, bottom: Bottom, working: bool) -> Finding:
    job = graph.job
    threads = bottom.threads or bottom.nodes
    above = [node for node in bottom.path if node.kind != "process" and node not in threads]
    involved = [node for node in (*above, *threads) if node.kind != "collective"]
    top = next((node for node in involved if node.frame), involved[0])
    deepest = next((node for node in threads[::-1] if node.frame and node is not top), None) or threads[-1]
    culprits = _culprits(bottom, threads)
    cause = _cause(involved, threads, deepest, working)
    at = deepest.frame if deepest.frame != top.frame else None
    holders = [node for node in bottom.nodes if node.kind == "collective" and node.rank in culprits]
    evidence = _describe(job, involved) + words.describe_waiters(job, bottom.waiters)
    evidence += describe_gpus(job, (n.process for n in (top, *bottom.waiters) if n.process))
    finding = Finding(
        cause,
        _confidence(job, bottom, top),
        _summary(cause, top, deepest, threads, working) + words.held_up(bottom.waiters, culprits),
        culprits,
        words.waiting_ranks([*bottom.waiters, *threads], culprits),
        at or (holders[0].frame if holders else None),
        words.place_of(top.stack),
        tuple(evidence),
        _remedies(job, cause, threads, deepest, working),
        words.excerpt(job, at or top.frame),
    )
    if cause == "exit_hang" and finding.waiting_ranks:
        early = finished_early(job, bottom, replace(finding, summary=words.held_up(bottom.waiters, culprits)))
        return replace(early, source=words.excerpt(job, early.went_wrong_at))
    return finding


def _culprits(bottom: Bottom, threads: list[Node]) -> tuple[int, ...]:
    blocked = words.ranks_of(threads) or words.ranks_of(bottom.path)
    holders = words.waiting_ranks(bottom.nodes, blocked)
    if holders and any(node.kind == "file_lock" for node in threads):
        # One rank took the lock into a collective, and the others cannot get there without it.
        return holders if len(holders) < len(blocked) else tuple(sorted({*holders, *blocked}))
    return blocked


def _is_ending(node: Node) -> bool:
    process = node.process
    return in_shutdown(node.stack) or (
        process is not None and process.finished and bool(node.thread and node.thread.main)
    )


def _cause(involved: list[Node], threads: list[Node], deepest: Node, working: bool) -> Cause:
    kinds = {node.kind for node in threads}
    if any(
        _is_ending(node) for node in involved if node.rank is None or (node.process and node.process.rank is not None)
    ):
        return "exit_hang"
    if any(node.kind == "loader" for node in involved):
        return "dataloader"
    if deepest.kind == "running" or (working and deepest.thread and computes(deepest.thread)):
        return "busy_loop"
    if kinds & _IO or (deepest.kind == "poll" and "file" in deepest.what) or (working and _moves_data(deepest.thread)):
        return "blocked_io"
    if (
        any(node.kind == "child" for node in involved)
        and deepest.process
        and not deepest.process.python
        and deepest.rank is not None
    ):
        return "blocked_io"
    return "lock_deadlock" if len(threads) > 1 or "lock" in kinds else "rank_stuck"


def _moves_data(thread: Thread | None) -> bool:
    return thread is not None and thread.activity is not None and thread.activity.moved_data_ago_s is not None


def _confidence(job: Job, bottom: Bottom, top: Node) -> Confidence:
    process = top.process
    history = process.history if process else None
    device_is_known = history is not None and history.completion_known
    if process and process.uses_gpu and process.rank is not None and not device_is_known:
        return "possible"
    if top.kind == "unknown" and not top.stack and history is None:
        return "possible"
    return "proven" if bottom.proven else "likely"


def _doing(node: Node) -> str:
    if node.kind == "running":
        return "computes"
    return f"waits for {node.what}" if node.what else "is"


def _at(node: Node) -> str:
    frame = words.place_of(node.stack)
    return f" at {frame.place}, in {function_at(node.stack)}" if frame and frame.file != "<string>" else ""


def _summary(cause: Cause, top: Node, deepest: Node, threads: list[Node], working: bool) -> str:
    who = words.sentence(words.who(top))
    if not top.stack and top.kind == "unknown":
        return f"{who} never reached the collective that the others are in, and has nothing unfinished of its own."
    if working and deepest.kind != "prompt":
        return f"{words.sentence(words.who(deepest))} is working{_at(deepest)}."
    below = f"{words.who(deepest)} {_doing(deepest)}{_at(deepest)}"
    if cause == "exit_hang":
        name = name_ranks([top.rank]) if top.rank is not None else "the program"
        return f"{words.sentence(name)} has finished but cannot exit: {below}."
    if cause == "dataloader" and deepest.kind != "loader":
        return f"{who} gets no batch: a loader worker {_doing(deepest)}{_at(deepest)}."
    if cause == "busy_loop":
        return f"{words.sentence(words.who(deepest))} keeps computing{_at(deepest)}, and makes no progress."
    if cause == "lock_deadlock" and len(threads) > 1:
        names = list(dict.fromkeys(function_at(node.stack) for node in threads if node.frame))[:3]
        owner, where = words.who(top).rpartition("of ")[2], " and ".join(names) or "library code"
        return f"{len(threads)} threads of {owner} wait for each other, in {where}."
    return f"{who} {_doing(top)}{_at(top)}" + ("." if deepest is top else f", and {below}.")


def _describe(job: Job, nodes: list[Node]) -> list[str]:
    lines: dict[tuple[object, ...], str] = {}
    for node in nodes:
        thread = node.thread
        if thread is None or (not thread.stack and node.kind in ("child", "poll") and node is not nodes[-1]):
            continue
        text = f"{words.sentence(words.who(node))} {_doing(node)}"
        text += f" at {words.chain(job, thread.stack)}" if thread.stack else ""
        if thread.holds:
            text += ", holding " + " and ".join(f"`{lock.name}` (line {lock.frame.line})" for lock in thread.holds[:3])
        lines.setdefault((node.kind, thread.stack), f"{text}{_facts(node, thread)}.")
    shown = list(lines.values())
    return shown if len(shown) <= 6 else shown[:3] + shown[-3:]


def _facts(node: Node, thread: Thread) -> str:
    facts, activity, call = [], thread.activity, thread.syscall
    if activity and computes(thread):
        facts.append(f"it uses {min(activity.cpu, 1):.0%} of a core")
    if activity and activity.moved_data_ago_s == 0 and activity.data_bytes:
        facts.append(f"it moves {activity.data_bytes / activity.window_s / 1000:,.0f} kB/s")
    if thread.holds_gil and node.kind != "running":
        facts.append("it holds the GIL")
    if call and node.process and node.kind == "socket":
        facts += [f"the other end is {f.address}" for f in node.process.files if f.name in call.files and f.address][:1]
    if call and call.pid and node.kind == "file_lock":
        facts.append(f"process {call.pid} holds it")
    return "".join(f"; {fact}" for fact in facts)


def _remedies(job: Job, cause: Cause, threads: list[Node], deepest: Node, working: bool) -> tuple[str, ...]:
    process = deepest.process
    if working and deepest.kind != "prompt":
        return ("Nothing, if this is meant to take long. If not, that line is where the time goes.",)
    if cause == "exit_hang" and deepest.thread and not deepest.thread.main:
        return ("Tell that thread to stop when training ends, and join it; or start it with `daemon=True`.",)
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
    if kind:
        steps = [_REMEDIES[kind]]
    elif process and process.pid and job.evidence.live:
        where = f" on {process.host}" if len(job.evidence.machines) > 1 else ""
        steps = [f"See which native call does not return: `py-spy dump --native --pid {process.pid}`{where}."]
    else:
        steps = ["Read the end of its log. Next time, start the job under `whyhang run`, which sees its line."]
    if cause == "dataloader":
        steps.append("`num_workers=0` shows whether the fault needs a worker process.")
    return tuple(steps)
