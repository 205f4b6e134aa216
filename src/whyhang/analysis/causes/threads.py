"""Bottoms made of threads: locks, loaders, I/O, loops and shutdown."""

from msgspec.structs import replace

from whyhang.analysis.causes import words
from whyhang.analysis.causes.absence import describe_exit, finished_early
from whyhang.analysis.causes.thread_remedies import remedies_for
from whyhang.analysis.devices import describe_gpus
from whyhang.analysis.graph import Bottom, Graph
from whyhang.analysis.job import Job
from whyhang.analysis.nodes import Node
from whyhang.analysis.stacks import function_at, in_exit_handler, in_shutdown
from whyhang.analysis.waits import computes
from whyhang.model.diagnosis import Cause, Confidence, Finding
from whyhang.model.process import Thread
from whyhang.model.ranks import name_ranks

_IO = frozenset({"pipe", "socket", "file_lock", "disk", "prompt"})


def explain_threads(graph: Graph, bottom: Bottom, working: bool) -> Finding:
    job = graph.job
    threads = bottom.threads or bottom.nodes
    above = [node for node in bottom.path if node.kind != "process" and node not in threads]
    involved = [node for node in (*above, *threads) if node.kind != "collective"]
    top = next((node for node in involved if node.frame), involved[0])
    deepest = next((node for node in threads[::-1] if node.frame and node is not top), None) or threads[-1]
    if working and (busiest := graph.busiest_below(deepest)) not in involved:
        involved, deepest = [*involved, busiest], busiest
    culprits = _culprits(bottom, threads)
    cause = _cause(involved, threads, deepest, working)
    holders = [node for node in bottom.nodes if node.kind == "collective" and node.rank in culprits]
    lowest = deepest if deepest.frame else next((node for node in involved[::-1] if node.frame), top)
    at = next((node.frame for node in (lowest, *holders) if node.frame not in (None, top.frame)), None)
    subject = lowest if cause == "dataloader" and lowest is not top else deepest
    evidence = _describe(job, involved) + _dead_children(job, deepest) + words.describe_waiters(job, bottom.waiters)
    evidence += describe_gpus(job, (n.process for n in (top, *bottom.waiters) if n.process))
    finding = Finding(
        cause,
        _confidence(job, bottom, top),
        _summary(cause, top, subject, threads, working) + words.held_up(bottom.waiters, culprits),
        culprits,
        words.waiting_ranks([*bottom.waiters, *threads], culprits),
        at,
        words.place_of(top.stack),
        tuple(evidence),
        remedies_for(job, cause, threads, deepest, working),
        words.excerpt(job, at or top.frame),
    )
    if cause == "exit_hang" and finding.waiting_ranks:
        early = finished_early(job, bottom, replace(finding, summary=words.held_up(bottom.waiters, culprits)))
        return replace(early, source=words.excerpt(job, early.went_wrong_at))
    return finding


def _culprits(bottom: Bottom, threads: list[Node]) -> tuple[int, ...]:
    blocked = words.ranks_of(threads) or words.ranks_of(bottom.path)
    holders = words.waiting_ranks(bottom.nodes, blocked)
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
    if any(
        _is_ending(node) for node in involved if node.rank is None or (node.process and node.process.rank is not None)
    ):
        return "exit_hang"
    if kinds == {"store"}:
        return "rank_stuck"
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
    return (
        "lock_deadlock"
        if len(threads) > 1 or "lock" in kinds or (deepest.kind == "signal" and deepest.certain)
        else "rank_stuck"
    )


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
    if node.what:
        return f"waits for {node.what}"
    activity = node.thread.activity if node.thread else None
    return "reads or writes" if activity and activity.data_bytes else "makes no progress"


def _at(node: Node) -> str:
    frame = words.place_of(node.stack)
    return (
        f" at {frame.place}, in {function_at(node.stack)}".removesuffix(", in <module>")
        if frame and frame.file != "<string>"
        else ""
    )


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
    if len(ranks := words.ranks_of(threads)) > 1 and len({node.what for node in threads}) == 1:
        return f"{words.sentence(words.verb(ranks, 'waits', 'wait'))} for {top.what}{_at(top)}."
    if cause == "lock_deadlock" and len(threads) > 1 and len({id(node.process) for node in threads}) == 1:
        names = list(dict.fromkeys(function_at(node.stack) for node in threads if node.frame))[:3]
        names = [name.replace("<module>", "the main program") for name in names]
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


def _dead_children(job: Job, node: Node) -> list[str]:
    waits_for_one = node.process and node.kind in ("signal", "pipe", "lock", "loader")
    dead = [child for child in job.children(node.process) if child.exit] if waits_for_one and node.process else []
    return [f"Its child, {child.label}, {describe_exit(child)}." for child in dead[-2:] if child.rank is None]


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
