"""Bottoms made of threads: locks, loaders, I/O, loops and shutdown."""

from whyhang.analysis.live.causes.absence import finished_early
from whyhang.analysis.live.causes.candidates import Candidate, held_up, is_cut_off, others_than, waiting
from whyhang.analysis.live.graph import Graph, Node, RootCause
from whyhang.analysis.live.states import JobView, ranks_of
from whyhang.analysis.live.states.gpu_waits import computes_on_the_host, may_be_spinning
from whyhang.knowledge.devices import is_spinning, may_use_gpu
from whyhang.knowledge.stacks import function_at, has, in_exit_handler, in_shutdown, name_of, own_code, place_of
from whyhang.model import Basis, Cause, Fact, State, Thread

_IO = frozenset({"pipe", "socket", "file_lock", "disk", "prompt"})
_LOCKS = frozenset({"async_lock", "heap_lock", "loader_lock", "python_lock"})
_POLLED_FILES = frozenset({"file", "lock_file", "extension_lock"})


def explain_threads(graph: Graph, root_cause: RootCause, working: bool) -> Candidate:
    job = graph.job
    threads = root_cause.threads or root_cause.nodes
    passed = (node for node in root_cause.path if node.kind not in ("process", "idle_actor") and not node.is_a_relay)
    above = [node for node in passed if node not in threads]
    involved = [node for node in (*above, *threads) if node.kind != "collective"]
    top = next((node for node in involved if node.frame), involved[0])
    deepest = next((node for node in threads[::-1] if node.frame and node is not top), None) or threads[-1]
    if working and (busiest := graph.busiest_below(deepest)) not in involved:
        involved, deepest = [*involved, busiest], busiest
    suspects = _suspects(root_cause, threads)
    cause = _cause(involved, threads, deepest, working)
    holders = [node for node in root_cause.nodes if node.kind == "collective" and node.rank in suspects]
    lowest = deepest if deepest.frame else next((node for node in involved[::-1] if node.frame), top)
    at = next((node.frame for node in (lowest, *holders) if node.frame not in (None, top.frame)), None)
    subject = lowest if cause == "dataloader" and lowest is not top else deepest
    at_work = working and deepest.kind != "prompt"
    summary = _summary(cause, top, subject, threads, at_work)
    if not top.stack and top.kind == "unknown":
        summary = Fact("never_arrived" if root_cause.waiters else "no_stack", states=[top])
    facts = [summary, *held_up(root_cause, suspects), *_describe(involved)]
    facts += [
        *_dead_children(job, deepest),
        *waiting(root_cause.waiters),
        Fact("gpus", states=[top, *root_cause.waiters]),
    ]
    candidate = Candidate(
        cause, facts, suspects, at, place_of(top.stack), _basis(job, root_cause, top), ranks_of(threads)
    )
    if cause == "exit_hang" and others_than([*root_cause.waiters, *threads], suspects):
        return finished_early(job, root_cause, candidate._replace(facts=facts[1:]))
    if (
        at_work and not job.evidence_source.launched and may_be_spinning(job, deepest)
    ):  # `run` has read its native frames.
        return candidate._replace(facts=[*facts, Fact("may_be_spinning", states=[deepest])], basis="inferred")
    return candidate if at_work else candidate._replace(facts=facts + _remedies(job, cause, involved, threads, deepest))


def _suspects(root_cause: RootCause, threads: list[Node]) -> tuple[int, ...]:
    # A rank that is idle, or that asks a server or an actor which is no part of it, is only held up.
    is_elsewhere = any(node.kind in ("idle_actor", "actor", "socket") for node in root_cause.path[:-1])
    blocked = ranks_of(threads) or (() if is_elsewhere else ranks_of(root_cause.path))
    holders = others_than(root_cause.nodes, blocked)
    if holders and len(holders) < len(blocked) and any(node.kind == "store" for node in threads):
        return holders  # One rank went on without setting what the others wait for.
    if holders and any(node.kind == "file_lock" for node in threads):
        # One rank took the lock into a collective, and the others cannot get there without it.
        return holders if len(holders) < len(blocked) else tuple(sorted({*holders, *blocked}))
    return blocked


def _is_ending(node: Node) -> bool:
    process, thread = node.process, node.thread
    if in_shutdown(node.stack):
        return True
    if process is None or thread is None or not thread.main:
        return False
    if not node.stack and process.probed and thread.ident is not None:
        return True  # Its stack was read and is empty, as in an exit handler that is native code.
    return process.finished or (bool(process.command) and in_exit_handler(node.stack))


def _cause(involved: list[Node], threads: list[Node], deepest: Node, working: bool) -> Cause:
    kinds = {node.kind for node in threads}
    own = (node for node in involved if node.rank is None or (node.process and node.process.rank is not None))
    if any(map(_is_ending, own)):
        return "exit_hang"
    if all(node.wait.variety == "peers" for node in threads):
        return "collective_mismatch" if threads[1:] else "unknown"
    if kinds == {"store"}:
        return "rank_stuck"
    if any(node.kind == "loader" for node in involved):
        return "dataloader"
    if deepest.kind == "running" or (working and deepest.thread and deepest.thread.computes):
        return "busy_loop"
    if kinds & _IO or deepest.wait.variety in _POLLED_FILES or (working and _moves_data(deepest.thread)):
        return "blocked_io"
    is_a_tool = deepest.process and not deepest.process.python and deepest.rank is not None
    if is_a_tool and any(node.kind == "child" for node in involved):
        return "blocked_io"
    is_deadlock = len(threads) > 1 or "lock" in kinds or deepest.wait.variety in _LOCKS
    is_deadlock |= deepest.kind in ("signal", "awaits") and deepest.certain
    return "lock_deadlock" if is_deadlock else "rank_stuck"


def _moves_data(thread: Thread | None) -> bool:
    return thread is not None and thread.activity is not None and thread.activity.moved_data_ago_s is not None


def _basis(job: JobView, root_cause: RootCause, top: Node) -> Basis:
    """A host whose device may have unfinished collectives can stand on any line, and one with no stack anywhere."""
    process, history = top.process, top.process.history if top.process else None
    if top.basis != "observed":
        is_alone = not root_cause.waiters and not job.log.of("thread")  # One Ctrl-C finds a job anywhere.
        return "inferred" if is_alone or top.wait.variety == "logging" else top.basis
    if _may_hide_a_gpu_wait(job, top):
        return "inferred"
    if process is None or (history and history.completion_known):
        return "observed"
    is_unread = top.kind == "native" and not job.source(top.frame).text  # Its line may be a wait for a transfer.
    is_blank = process.python and (is_unread or not top.stack) and not process.finished
    return "inferred" if is_blank or (process.rank is not None and may_use_gpu(job, process)) else "observed"


def _may_hide_a_gpu_wait(job: JobView, node: Node) -> bool:
    """A rank that is seen to wait for its GPU is only a possible culprit. Seeing less must not make that surer."""
    process = node.process
    if process is None or node.thread is None or process.rank is None or not may_use_gpu(job, process):
        return False
    if node.kind not in ("running", "unknown"):
        return False
    if not node.stack or process.uses_gpu is None:
        return True
    return is_spinning(job, process) and not computes_on_the_host(node.thread)


def _summary(cause: Cause, top: Node, deepest: Node, threads: list[Node], at_work: bool) -> Fact:
    if at_work:
        process, thread = deepest.process, deepest.thread
        is_a_rank = process and process.rank is not None and (thread is None or thread.main or thread.trains)
        return Fact("working", ranks_of([deepest]) if is_a_rank else (), states=[deepest])
    if cause == "exit_hang":
        return Fact("cannot_exit", ranks_of([top]), states=[deepest])
    if cause == "dataloader" and deepest.kind != "loader":
        return Fact("no_batch", states=[top, deepest])
    if cause == "busy_loop":
        return Fact("busy", states=[deepest])
    if len(ranks := ranks_of(threads)) > 1 and len({node.wait[:3] for node in threads}) == 1:
        return Fact("all_blocked", ranks, states=[top])
    if cause == "lock_deadlock" and len(threads) > 1 and len({id(node.process) for node in threads}) == 1:
        names = list(dict.fromkeys(function_at(node.stack) for node in threads if node.frame))[:3]
        kind = "tasks_deadlock" if all(node.is_a_task for node in threads) else "deadlock"
        return Fact(kind, states=[top], number=len(threads), names=names)
    return Fact("blocked", states=[top] if deepest is top else [top, deepest])


def _describe(nodes: list[Node]) -> list[Fact]:
    distinct: dict[object, Fact] = {}
    for node in nodes:
        if node.thread and (node.stack or node.kind not in ("child", "poll") or node is nodes[-1]):
            distinct.setdefault(
                (node.kind, node.wait.target, node.stack), Fact("thread", states=[node], stack=node.stack)
            )
    facts = list(distinct.values())
    return facts if len(facts) <= 6 else facts[:3] + facts[-3:]


def _dead_children(job: JobView, node: Node) -> list[Fact]:
    waits_for_one = node.kind in ("signal", "pipe", "lock", "loader") or is_cut_off(node)
    dead = [child for child in job.children(node.process) if child.exit] if waits_for_one and node.process else []
    return [Fact("dead_child", states=[State("exited", child)]) for child in dead[-2:] if child.rank is None]


def _remedies(job: JobView, cause: Cause, involved: list[Node], threads: list[Node], deepest: Node) -> list[Fact]:
    """The circumstance that has a remedy of its own, or else the waits, which have theirs."""
    process, thread, is_lock = deepest.process, deepest.thread, deepest.kind == "lock"
    call, history = thread.syscall if thread else None, process.history if process else None
    circumstances = {
        "forked_openmp": deepest.wait.variety == "openmp" and process and process.forked,
        "server_gone": is_cut_off(deepest),
        "lingering_thread": cause == "exit_hang" and thread and not thread.main and deepest.frame,
        "shared_lock": is_lock and call and not call.private,
        "keeps_the_gil": thread and thread.holds_gil and call,
        "own_lock": is_lock and deepest.leads == [deepest],
        "own_async_lock": deepest.is_a_task and deepest.leads == [deepest],
        "forked_lock": is_lock and process and process.forked and len(threads) == 1 and not deepest.leads,
        "several_gpus": any(has(deepest.stack, f"parallel/{name}.py") for name in ("replicate", "data_parallel")),
        "starved_pool": all(has(node.stack, "futures/thread.py") and node.wait.variety == "future" for node in threads),
        "no_completion": deepest.kind == "device" and history and not history.completion_known,
    }
    if kind := next((kind for kind, holds in circumstances.items() if holds), None):
        return [Fact(kind)]
    facts = [Fact("remedy", states=[deepest, *threads], events=job.log.of("extensions_root")[:1])]
    facts += [Fact("unwatched_threads")] * (deepest.kind == "signal" and process is not None and not process.probed)
    facts += [Fact("in_finaliser")] * any(name_of(f) == "__del__" for node in involved for f in own_code(node.stack))
    return facts + [Fact("no_workers")] * (cause == "dataloader")
