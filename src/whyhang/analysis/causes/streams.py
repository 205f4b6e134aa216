"""Bottoms that only the records of collectives show: a rank that fell behind or fell idle, or nobody at all."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from whyhang.analysis.causes import words
from whyhang.analysis.devices import describe_gpus
from whyhang.analysis.frontier import ROOTED, call_at
from whyhang.analysis.graph import Bottom
from whyhang.analysis.habits import is_new
from whyhang.analysis.job import Job
from whyhang.analysis.nodes import Node, Operation
from whyhang.analysis.positions import GPU_WAIT, TRANSFERS
from whyhang.analysis.stacks import own_frame
from whyhang.model.diagnosis import Finding
from whyhang.model.ranks import name_ranks

_TEST_THE_LINKS = "Run `whyhang doctor` on these nodes: it tests the links, and tries the known workarounds."
_MAX_DESCRIBED = 2

BLURRED = Finding(
    "unknown",
    "possible",
    "These dumps were taken at different moments, and collectives finished in between: they do not show a hang.",
    next_steps=("Dump every rank once the job has stopped moving, into an empty folder.",),
)


def explain_arrived(job: Job, bottom: Bottom, operations: Sequence[Operation]) -> Finding:
    """Each of the operations has all of its members."""
    first = operations[0]
    position, waiters = first.position, [waiter for operation in operations for waiter in operation.waiters]
    if first.finished_by and position.on_device and first.op not in ROOTED:
        return _overtaken(job, bottom, operations, waiters)
    if position.on_device and (pair := _unequal_transfer(waiters)):
        return _wrong_size(job, bottom, *pair)
    at, waiting = words.place_of(words.stack_of(waiters[0])), words.ranks_of(bottom.waiters)
    evidence = (*words.describe_waiters(job, bottom.waiters), *_gpus(job, waiters))
    if first.group is None or position.presumed:
        where = "on the same line, for their GPUs" if first.op == GPU_WAIT else f"in the same {first.op}"
        summary = f"All ranks wait {where}. Either the link between them is broken, or they got out of step earlier."
        steps = ["`whyhang doctor` tests the link."]
        if first.group is not None:
            return Finding("transport", "possible", summary, (), waiting, None, at, evidence, tuple(steps))
        steps.append(f"{words.get_inside(job)}, so that their calls can be compared.")
        return Finding("unknown", "possible", summary, (), waiting, None, at, evidence, tuple(steps))
    summary = f"Every member has entered the same {first.op}, and nothing moves. No rank is to blame."
    steps = [_TEST_THE_LINKS]
    if first.op in TRANSFERS:
        summary = f"The send and the recv between {name_ranks(words.ranks_of(waiters))} are both posted, and nothing"
        summary += " moves. No rank is to blame."
        steps.insert(0, "Check that the send and the recv have the same tag, group and size.")
    elif len(waiters) < len(waiting):
        summary = f"{words.sentence(name_ranks(words.ranks_of(waiters)))} have all entered the same {first.op}, and"
        summary += " nothing moves. No rank is to blame; the rest wait behind them."
    if first.seq == 1 and position.on_device:
        evidence += ("This is the group's first collective, in which its ranks set up their communicator.",)
    if first.op in ROOTED:
        steps.insert(0, f"Check that every member gives this {first.op} the same `src` or `dst`, which we cannot see.")
    source = words.excerpt(job, at)
    return Finding("transport", "likely", summary, (), waiting, None, at, evidence, tuple(steps), source)


def still_running(finding: Finding) -> Finding:
    summary = "Every member has issued the same operation, and data or earlier GPU work is still under way."
    return replace(
        finding, summary=summary, next_steps=("Nothing, if this is meant to take long.", *finding.next_steps)
    )


def _unequal_transfer(waiters: list[Node]) -> tuple[Node, Node] | None:
    ends = {(node.position.call.op, node.rank, node.position.peer): node for node in waiters if node.position}
    for (op, rank, peer), sender in ends.items():
        receiver = ends.get(("recv", peer, rank)) if op == "send" else None
        if receiver and receiver.position and sender.position:
            calls = sender.position.call, receiver.position.call
            sizes = {(math.prod(call.shape), call.dtype) for call in calls if call.shape is not None}
            if len(sizes) > 1:
                return sender, receiver
    return None


def _wrong_size(job: Job, bottom: Bottom, sender: Node, receiver: Node) -> Finding:
    ends = {node: node.position for node in (sender, receiver) if node.position}
    changed = [node for node, end in ends.items() if node.process and is_new(node.process.history, end.call)]
    culprits = words.ranks_of(changed) if len(changed) == 1 else ()
    at = words.place_of(words.stack_of(changed[0] if culprits else sender))
    sent, awaited = (f"rank {node.rank} is in {words.describe_call(end.call, end.peer)}" for node, end in ends.items())
    return Finding(
        "collective_mismatch",
        "likely",
        f"A send and its recv differ in size or type: {sent}, and {awaited}.",
        culprits,
        words.waiting_ranks(bottom.waiters, culprits),
        at,
        at,
        tuple(words.describe_waiters(job, bottom.waiters)),
        ("Both sides must pass the same size and type. Pad to a fixed size, or send the shape first.",),
        words.excerpt(job, at),
    )


def _overtaken(job: Job, bottom: Bottom, operations: Sequence[Operation], behind: list[Node]) -> Finding:
    ranks, at = words.ranks_of(behind), words.place_of(words.stack_of(behind[0]))
    evidence = [
        f"{words.sentence(name_ranks(operation.finished_by))} finished {_name(job, operation)}, which "
        f"{name_ranks(operation.ranks)} did not."
        for operation in operations[:_MAX_DESCRIBED]
    ]
    evidence += words.describe_waiters(job, [waiter for waiter in bottom.waiters if waiter.rank not in ranks])
    evidence += _gpus(job, behind)
    if all(len(operation.waiters) > len(operation.finished_by) + 1 for operation in operations):
        summary = f"{words.sentence(words.a(operations[0].op))} finished on some ranks and not on most: "
        summary += "a link may have failed while it ran."
        waiting = words.ranks_of(bottom.waiters)
        return Finding("transport", "possible", summary, (), waiting, None, at, tuple(evidence), (_TEST_THE_LINKS,))
    its, nodes = ("its", "its node") if len(ranks) == 1 else ("their", "their nodes")
    hosts = sorted({node.process.host for node in behind if node.process and node.process.host})
    nodes = words.clip(", ".join(hosts), 60) or nodes
    ops = " or ".join(list(dict.fromkeys(operation.op for operation in operations))[:2])
    return Finding(
        "gpu_fault",
        "likely" if any(_is_minority(job, operation) for operation in operations) else "possible",
        f"{words.sentence(name_ranks(ranks))} never finished {words.a(ops)} that {its} peers did: "
        "a failed GPU, or a failed watchdog.",
        ranks,
        words.waiting_ranks(bottom.waiters, ranks),
        stuck_at=at,
        evidence=tuple(evidence),
        next_steps=(
            f"Look for a CUDA error in the log of {name_ranks(ranks)}, and for Xid lines in `dmesg` on {nodes}.",
            "If it is the same GPU next time, run without it. If not, rerun with CUDA_LAUNCH_BLOCKING=1.",
        ),
    )


def _is_minority(job: Job, operation: Operation) -> bool:
    """Even if no member that we cannot see has finished it."""
    return 2 * len(operation.finished_by) + 1 >= len(job.members(operation.group or ""))


def explain_idle(job: Job, bottom: Bottom) -> Finding:
    """The nodes of `bottom` are ranks with no stack, whose records hold nothing unfinished."""
    ranks, idle = words.ranks_of(bottom.nodes), set(bottom.nodes)
    awaited = {waiter.targets[0]: None for waiter in bottom.waiters}
    missed = [node.operation for node in awaited if node.operation and not idle.isdisjoint(node.targets)]
    missed.sort(key=lambda operation: (operation.op in TRANSFERS, len(job.members(operation.group or ""))))
    what = "the call"
    if missed:
        what = f"the {missed[0].op}" if missed[0].op not in TRANSFERS else f"the other half of {words.a(missed[0].op)}"
    one = len(ranks) == 1
    described = sorted(bottom.nodes, key=lambda node: node.rank or 0)[:_MAX_DESCRIBED]
    evidence = [line for node in described if (line := _last_call(job, node, missed))]
    evidence += words.describe_waiters(job, bottom.waiters)
    at = words.place_of(words.stack_of(missed[0].waiters[0])) if missed else None
    return Finding(
        "rank_stuck",
        "likely",
        f"{words.sentence(name_ranks(ranks))} never issued {what} that others wait in, and {'has' if one else 'have'} "
        f"nothing unfinished: {'its host is' if one else 'their hosts are'} stuck, or busy, outside any collective.",
        ranks,
        words.waiting_ranks(bottom.waiters, ranks),
        stuck_at=at,
        evidence=tuple(evidence),
        next_steps=(
            f"Read the end of the log of {name_ranks(ranks)}. If the job still runs, `whyhang attach` beside it "
            "shows the line; so does `whyhang run` next time.",
        ),
        source=words.excerpt(job, at),
    )


def _last_call(job: Job, node: Node, missed: Sequence[Operation]) -> str | None:
    history = node.process.history if node.process else None
    logs = (history.group(operation.group or "") for operation in missed if history and operation.seq)
    log = next(filter(None, logs), None)
    if history is None or log is None or not log.issued:
        return None
    text = f"Rank {node.rank} finished collective {log.issued} of {words.name_group(job, log.name)}"
    call = call_at(history, log, log.issued)
    if call and own_frame(call.stack):
        text += f", {words.a(call.op)} at {words.chain(job, call.stack)}"
    return f"{text}, and issued no more there."


def _name(job: Job, operation: Operation) -> str:
    call = words.describe_call(operation.position.call)
    return f"{call}, collective {operation.seq} of {words.name_group(job, operation.group or '')}"


def _gpus(job: Job, nodes: Sequence[Node]) -> tuple[str, ...]:
    return describe_gpus(job, (node.process for node in nodes if node.process))
