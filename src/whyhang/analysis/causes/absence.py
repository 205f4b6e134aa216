"""Ranks that are waited for and are not running: dead, suspended, never started, or out of sight."""

import re
import signal
from collections.abc import Sequence

from msgspec.structs import replace

from whyhang.analysis.causes import words
from whyhang.analysis.causes.branches import advice_on_breaks, guard_of, loop_left
from whyhang.analysis.causes.groups import settings_that_differ
from whyhang.analysis.graph import Bottom
from whyhang.analysis.job import Job
from whyhang.analysis.nodes import Node
from whyhang.analysis.stacks import RENDEZVOUS, has
from whyhang.model.diagnosis import Finding
from whyhang.model.process import Error, Process
from whyhang.model.ranks import name_ranks

_TIMED_OUT = re.compile(
    r"Timed out waiting (\d+ms|on barrier)|collective operation timeout|Operation timed out!|NCCL Operation Timed Out"
    r"|(wait|barrier) timeout after|^Wait timeout$|Socket Timeout|Timeout waiting for key|clients joined"
    r"|Timed out initializing process group|(socket|to connect) has timed out|connect\(\) timed out|Connect timeout \["
    r"|DataLoader timed out after|failed to pass monitoredBarrier|timed out in (monitoredBarrier|blocking wait)"
)
_LOST_A_PEER = re.compile(
    r"Connection (closed|reset) by|Broken pipe|Read error|remote process exited|ncclRemoteError|was aborted"
    r"|Failed to recv|Connection was likely closed|Application timeout caused pair closure|Socket closed"
)
_TORCHS_TYPES = re.compile(r"RuntimeError|Dist\w*Error")
_NAMES_A_BACKEND = re.compile(r"gloo|nccl|c10d|clients joined|client socket", re.I)
_PASSED_ON = frozenset({
    "ChildFailedError", "ProcessRaisedException", "ProcessExitedException", "SignalException",
    "RendezvousConnectionError", "RendezvousClosedError",
})  # fmt: skip
_SENT_BY_LAUNCHERS = frozenset({-15, -2, -1})
_SIGNAL_NAMES = {number.value: number.name for number in signal.Signals}


def fatal_error(process: Process) -> Error | None:
    return next((error for error in process.errors if error.fate == "fatal"), None)


def _is_torchs(error: Error) -> bool:
    """A download or a child process also times out and loses connections, and those errors are a rank's own."""
    return bool(_TORCHS_TYPES.fullmatch(error.type) or _NAMES_A_BACKEND.search(error.message))


def died_waiting(process: Process) -> bool:
    """Of the time-out of a collective, a rendezvous or a loader."""
    error = fatal_error(process)
    return error is not None and _is_torchs(error) and bool(_TIMED_OUT.search(error.message))


def is_victim(process: Process) -> bool:
    """It ended only because another rank had, or because its launcher told it to."""
    if error := fatal_error(process):
        is_a_worker = process.rank is None and has(error.stack, "multiprocessing/connection.py")
        lost_a_peer = (is_a_worker or _is_torchs(error)) and bool(_LOST_A_PEER.search(error.message))
        waited_for_a_peer = died_waiting(process) and not has(error.stack[:1], "data/dataloader.py")
        return error.type in _PASSED_ON or lost_a_peer or waited_for_a_peer
    return process.exit is not None and process.exit.status in _SENT_BY_LAUNCHERS


def describe_exit(process: Process) -> str:
    status = process.exit.status if process.exit else None
    if error := fatal_error(process):
        return f"died of {error.type}: {words.clip(error.message, 240)}".rstrip(": .")
    if status is None:
        return "exited"
    return f"exited with status {status}" if status >= 0 else f"was killed by {_SIGNAL_NAMES.get(-status, -status)}"


def exit_remedy(process: Process) -> str:
    status = (process.exit.status if process.exit else None) or 0
    if fatal_error(process):
        return "Fix that error."
    if status == -signal.SIGKILL:
        return "SIGKILL most often means too little host memory: look in `dmesg`, and at the job's memory limit."
    if status < 0:
        return "If nobody sent that signal, set PYTHONFAULTHANDLER=1 to see the line on which it crashes."
    return "Read the end of its own output."


def explain_absence(job: Job, bottom: Bottom) -> Finding:
    """The nodes of `bottom` are all of one kind."""
    ranks = words.ranks_of(bottom.nodes)
    waiter = bottom.waiters[0] if bottom.waiters else bottom.path[0]
    at = words.place_of(words.stack_of(waiter))
    base = Finding(
        "unknown",
        "proven" if bottom.proven else "likely",
        words.held_up(bottom.waiters, ranks),
        ranks,
        words.waiting_ranks(bottom.waiters, ranks),
        stuck_at=at,
        evidence=tuple(words.describe_waiters(job, bottom.waiters)),
    )
    explain = {"exited": _exited, "stopped": _stopped, "silent": _silent}.get(bottom.nodes[0].kind, _unseen)
    finding = explain(job, bottom, base)
    return replace(finding, source=words.excerpt(job, finding.went_wrong_at or finding.stuck_at))


def _exited(job: Job, bottom: Bottom, base: Finding) -> Finding:
    process = bottom.nodes[0].process
    assert process
    status = process.exit.status if process.exit else None
    if are_victims(job, bottom):
        who = words.sentence(name_ranks(base.culprit_ranks))
        summary = f"{who} {describe_exit(process)}, after something else had gone wrong."
        step = "Read the job's output from the first error on, on every node."
        return replace(base, confidence="possible", summary=summary, culprit_ranks=(), next_steps=(step,))
    if process.finished and not status and not fatal_error(process):
        return finished_early(job, bottom, base)
    who = name_ranks(base.culprit_ranks) if process.rank is not None else words.who(bottom.nodes[0])
    error = fatal_error(process)
    return replace(
        base,
        cause="uneven_work" if status == 0 else "rank_died",
        summary=f"{words.sentence(who)} {describe_exit(process)}.{base.summary}",
        went_wrong_at=words.place_of(error.stack) if error else None,
        evidence=(*([f"It was raised at {words.chain(job, error.stack)}."] if error else []), *base.evidence),
        next_steps=(exit_remedy(process), "Use a launcher that ends the other ranks when one fails, as torchrun does."),
    )


def are_victims(job: Job, bottom: Bottom) -> bool:
    """Exited ranks that lost a peer, or that were ended when another rank, or their whole node, was."""
    gone = [node.process for node in bottom.nodes if node.kind == "exited" and node.process and node.rank is not None]
    if not gone or not job.evidence.live or not all(map(is_victim, gone)):
        return False
    exited = [process for process in job.ranks.values() if process.state == "exited"]
    beside_victims = {p.host for p in gone} <= {p.host for p in exited if fatal_error(p)}
    lost_out_of_sight = beside_victims and (bool(job.silent_hosts) or len(job.ranks) < job.world_size)
    return all(map(fatal_error, gone)) or lost_out_of_sight or not all(map(is_victim, exited))


def are_dying_victims(bottom: Bottom) -> bool:
    """Ranks that have raised a time-out or lost a peer, and are still shutting down."""
    living = [node.process for node in bottom.path[:1] if node.process and node.process.state == "alive"]
    return any(process.rank is not None and fatal_error(process) and is_victim(process) for process in living)


def finished_early(job: Job, bottom: Bottom, base: Finding) -> Finding:
    stack = words.stack_of(bottom.waiters[0]) if bottom.waiters else ()
    guard, loop = guard_of(job, stack, ()), loop_left(job, stack, (), None)
    return replace(
        base,
        cause="uneven_work",
        summary=f"{words.sentence(name_ranks(base.culprit_ranks))} finished early.{base.summary}",
        went_wrong_at=guard.frame if guard else loop,
        evidence=(*_steps(job, base.culprit_ranks, base.waiting_ranks), *base.evidence),
        next_steps=(
            f"Every rank must get past `{words.clip(guard.block.text, 70)}` at line {guard.block.line} the same way."
            if guard
            else "Give every rank the same number of batches, or agree on when to stop with an all_reduce of a flag.",
            *advice_on_breaks(job, stack, loop),
        ),
    )


def _steps(job: Job, *parties: Sequence[int]) -> list[str]:
    steps = [(ranks, job.ranks[ranks[0]].step) for ranks in parties if ranks and ranks[0] in job.ranks]
    counts = [f"{name_ranks(ranks[:1])} made {step}" for ranks, step in steps if step]
    return [f"Optimizer steps: {', '.join(counts)}."] if len(counts) > 1 else []


def _stopped(job: Job, bottom: Bottom, base: Finding) -> Finding:
    node = bottom.nodes[0]
    assert node.process
    who = words.verb(base.culprit_ranks, "is", "are") if node.process.rank is not None else f"{words.who(node)} is"
    pids = " ".join(str(other.process.pid) for other in bottom.nodes[:8] if other.process)
    return replace(
        base,
        cause="dataloader" if any(above.kind == "loader" for above in bottom.path) else "rank_stopped",
        summary=f"{words.sentence(who)} stopped, by a signal or a debugger.{base.summary}",
        went_wrong_at=node.frame if node.frame != base.stuck_at else None,
        stuck_at=bottom.path[0].frame if bottom.path[0] is not node else base.stuck_at,
        evidence=(*([f"It was stopped at {words.chain(job, node.stack)}."] if node.stack else []), *base.evidence),
        next_steps=(
            f"Resume it with `kill -CONT {pids}` on {node.process.host or 'its node'}.",
            "Then find what stopped it: a debugger, a profiler, Ctrl-Z, or a read from the terminal in the background.",
        ),
    )


def _silent(job: Job, bottom: Bottom, base: Finding) -> Finding:
    hosts = sorted({str(node.process.host) for node in bottom.nodes if node.process})
    names = words.clip(", ".join(hosts), 80)
    if len(job.ranks) < job.world_size:
        return _out_of_sight(job, base)
    return replace(
        base,
        cause="rank_died",
        summary=f"Node {names}, with {name_ranks(base.culprit_ranks)}, reported and then fell silent.{base.summary}",
        next_steps=(f"See whether {names} is up, and can reach the shared folder. If not, run without it.",),
    )


def _unseen(job: Job, bottom: Bottom, base: Finding) -> Finding:
    ranks = base.culprit_ranks
    if is_never_started(job, bottom):
        odd, differences = settings_that_differ(job)
        numbers = [process.rank for process in job.processes if process.rank is not None and process.state != "exited"]
        if twice := {rank for rank in numbers if numbers.count(rank) > 1}:
            differences.append(f"More than one process says that it is {name_ranks(twice)}.")
        summary = f"{words.sentence(name_ranks(ranks))} never started: the world size is {job.world_size}, and "
        return replace(
            base,
            cause="rendezvous",
            summary=f"{summary}{len(job.ranks)} arrived.{base.summary}",
            culprit_ranks=tuple(odd) or ranks,
            evidence=(*differences, *base.evidence),
            next_steps=("Start as many processes as the world size, each with a rank of its own, or lower the size.",),
        )
    if job.evidence.live or len(ranks) * 2 > job.world_size:
        return _out_of_sight(job, base)
    return replace(
        base,
        cause="rank_stuck",
        confidence="possible",
        summary=f"{words.sentence(name_ranks(ranks))} left no record, and everyone else is waiting.{base.summary}",
        next_steps=("Read the end of their logs, and `dmesg` on their nodes. Next time, start under `whyhang run`.",),
    )


def is_never_started(job: Job, bottom: Bottom) -> bool:
    """A rank is absent, and not just unseen, only if it would have to be on a machine that we see."""

    evidence = job.evidence
    sees_every_node = evidence.node_count is not None and len(evidence.peers or ()) + 1 >= evidence.node_count

    def meets_here(node: Node) -> bool:
        rendezvous = node.process.rendezvous if node.process else None
        at_start = node.position is not None and node.position.call.op in RENDEZVOUS
        return at_start and rendezvous is not None and not rendezvous.joined and (rendezvous.local or sees_every_node)

    return any(map(meets_here, bottom.waiters))


def _out_of_sight(job: Job, base: Finding) -> Finding:
    return replace(
        base,
        cause="unknown",
        confidence="possible",
        summary=f"The ranks seen here are waiting, and {words.verb(base.culprit_ranks, 'is', 'are')} out of sight.",
        culprit_ranks=(),
        next_steps=("Run whyhang on every node with one shared `--dir`, or `whyhang attach` on the other nodes.",),
    )
