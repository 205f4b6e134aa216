"""The stacks in a log, from py-spy, faulthandler or Ctrl-C: which ranks waited, and which held them up."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from whyhang.analysis.event_log import FailureSignal
from whyhang.analysis.live.graph import Node, RootCause
from whyhang.analysis.live.graph.root_causes import root_causes_under
from whyhang.analysis.live.states import JobView
from whyhang.analysis.live.states.threads import wait_of
from whyhang.knowledge import torch_frames
from whyhang.knowledge.events.comparisons import STACKS_WAIT, STACKS_WORK
from whyhang.knowledge.events.job import THREAD
from whyhang.knowledge.stacks import in_backward, in_loader_worker, in_shutdown, operation_in
from whyhang.model import Call, Kind, Position, Process, Stack, State, Thread, WaitFlag
from whyhang.model.states import GPU_WAIT

SOME_COLLECTIVE = "a collective"
"""The operation of a rank that says it waited, where its stack does not say in what."""


class PastedStacks(NamedTuple):
    """What the stacks in a log show. With no stacks, it is empty."""

    signals: Sequence[FailureSignal] = ()
    """One symptom, which says only whether the stacks wait or work."""
    blocked: Sequence[RootCause] = ()
    """The threads that seem to hold up the rest."""
    waiters: Sequence[State] = ()
    """The other threads that train."""


def read_pasted_stacks(job: JobView) -> PastedStacks:
    """Sort the threads whose stacks are in a log into those that are blocked and those that wait for them."""
    threads = _dumped_threads(job)
    trainers = [state for state in threads if not in_loader_worker(state.stack)]
    if not trainers:
        return PastedStacks()

    blocked = _blocked(job, trainers)
    held_up = set(trainers) - set(blocked)
    waiters = []
    described = []
    for state in trainers:
        is_a_waiter = state in held_up and (bool(blocked) or state.position is not None or state.rank is not None)
        if is_a_waiter and state.position is None:
            state = dataclasses.replace(state, kind=Kind.VICTIM)
        if is_a_waiter:
            waiters.append(state)
        described.append(state)

    any_waits = any(state.position or torch_frames.in_parallel_apply(state.stack) for state in trainers)
    symptom = FailureSignal(STACKS_WAIT if any_waits else STACKS_WORK, states=described)
    return PastedStacks([symptom], _root_causes(blocked, threads), waiters)


def _dumped_threads(job: JobView) -> list[State]:
    """Return the thread that trains or loads, of each process that has a stack in the log."""
    log = job.log
    if not job.evidence_source.reported or not (log.of(THREAD) or log.errors("interrupt")):
        return []
    shows_main_threads = any(process.main_thread for process in log.evidence.processes)
    states = []
    for process in log.evidence.processes:
        thread = process.trainer
        # An excerpt may begin among the side threads of a process.
        if thread and (thread.main or not shows_main_threads or _operation_of(thread.stack)):
            states.append(_state_of(job, process, thread))
    return states


def _state_of(job: JobView, process: Process, thread: Thread) -> State:
    wait = wait_of(job, process, thread)
    operation = _operation_of(thread.stack)
    if not operation and process.rank in job.log.waiting:
        operation = SOME_COLLECTIVE
    position = None
    if operation and not in_loader_worker(thread.stack):
        position = Position(Call(operation, stack=thread.stack))
    return State(
        kind=Kind.COLLECTIVE if position else wait.kind,
        process=process,
        thread=thread,
        rank=process.rank,
        wait=wait,
        position=position,
        basis="reported",
    )


def _operation_of(stack: Stack) -> str | None:
    """Return the operation in which a stack may be waiting for other ranks."""
    if torch_frames.in_cuda_synchronize(stack):
        return GPU_WAIT
    if operation := operation_in(stack):
        return operation
    if torch_frames.is_at_rendezvous(stack):
        return "init_process_group"
    if in_backward(stack):
        return "backward"
    return None


def _blocked(job: JobView, trainers: list[State]) -> list[State]:
    """Return the smallest group of equal stacks that waits for something other than its peers."""
    by_stack: dict[Stack, list[State]] = {}
    for state in trainers:
        if state.position is None:
            by_stack.setdefault(state.stack, []).append(state)
    groups = sorted(by_stack.values(), key=len)

    # A wait that the stack itself shows is better evidence than a stack that only differs from the others.
    for group in groups:
        if group[0].has(WaitFlag.SHOWN_BY_A_STACK) or in_shutdown(group[0].stack):
            return group
    return _only_one_elsewhere(job, trainers, groups)


def _only_one_elsewhere(job: JobView, trainers: list[State], groups: list[list[State]]) -> list[State]:
    """Return the one thread that is not with the rest, and lower its basis if that is only a guess.

    `groups` are the threads outside collectives, by stack. A rank that waits for NCCL may stand on any line that
    touches its GPU, so several ranks on one line are taken to wait.
    """
    alone = [group[0] for group in groups if len(group) == 1]
    any_in_a_call = any(state.position is not None for state in trainers)
    max_groups = 1 if any_in_a_call else 2
    if len(alone) != 1 or len(trainers) == 1 or len(groups) > max_groups:
        return []

    outlier = alone[0]
    uses_gpu = outlier.process is not None and outlier.process.uses_gpu
    if not any_in_a_call or len(trainers) == 2 or uses_gpu:
        outlier.basis = "inferred"
    if outlier.rank is None and job.log.time_outs:
        return []
    return [outlier]


def _root_causes(blocked: list[State], threads: list[State]) -> list[RootCause]:
    """Return the blocked threads as root causes. One that waits for its loader leads to a worker, if one is shown."""
    if not blocked:
        return []
    workers = (Node.of(state) for state in threads if in_loader_worker(state.stack))
    worker = next((node for node in workers if node.frame), None)
    nodes = [Node.of(state) for state in blocked]
    for node in nodes:
        if worker and node.kind is Kind.LOADER:
            node.leads = [worker]
    return root_causes_under(nodes)
