"""NCCL's warnings of failed links and CUDA calls, where the fields of a line decide what it means."""

import re
from collections.abc import Iterator

from whyhang.analysis.event_log import FailureSignal, Log, error_of, ranks_of, signal_from
from whyhang.analysis.live.states.endings import advice
from whyhang.analysis.postmortem.declared import watchdog_time_outs_in_order
from whyhang.knowledge.events.errors import CUDA_ERROR, OUT_OF_MEMORY
from whyhang.knowledge.events.nccl import NCCL_CUDA, NCCL_CUDA_BUG, NCCL_PEER
from whyhang.knowledge.events.network import IB_COMPLETION, IB_EVENT, IB_TIMEOUT, NCCL_CONNECT
from whyhang.knowledge.reasons import signal_of
from whyhang.model import Event, Fact

_DOCKER_BRIDGE = re.compile(r"172\.1[78]\.0\.")
"""Matches an address of Docker's default networks, which other nodes cannot reach."""
_PEER_ACCESS = re.compile("peer (?:access|mapping)")
_RETRIES_EXCEEDED = 12
"""The status IBV_WC_RETRY_EXC_ERR of an InfiniBand work completion: the other end did not answer."""
_MAX_HOSTS_SHOWN = 4


def nccl_warnings(log: Log) -> Iterator[FailureSignal]:
    """Yield the signals of the warnings that precede the watchdog's time-outs. Later ones come from the teardown."""
    time_outs = watchdog_time_outs_in_order(log)
    if events := log.not_after(log.of(NCCL_CUDA), time_outs):
        yield _cuda_failure(events)
    if events := log.not_after(log.of(IB_EVENT), time_outs):
        yield _port_event(events)
    if events := log.not_after(log.of(IB_COMPLETION), time_outs):
        yield _failed_transfer(events)
    if events := log.not_after(log.of(NCCL_CONNECT), time_outs):
        yield _failed_connection(events)


def _cuda_failure(events: list[Event]) -> FailureSignal:
    error = error_of(events[0])
    if _PEER_ACCESS.search(error.message):
        return signal_from(NCCL_PEER, events)
    meaning = signal_of(error)
    what_to_do = Fact("room_for_nccl") if meaning is OUT_OF_MEMORY else advice(error)
    signal_type = NCCL_CUDA if meaning is CUDA_ERROR else NCCL_CUDA_BUG
    return signal_from(signal_type, events, worded_as=NCCL_CUDA.name, more_facts=[what_to_do])


def _port_event(events: list[Event]) -> FailureSignal:
    hosts = sorted({event.host for event in events if event.host})
    summary = Fact(IB_EVENT.name, names=hosts[:_MAX_HOSTS_SHOWN], events=events)
    return FailureSignal(IB_EVENT, [summary], ranks_of(events))


def _failed_transfer(events: list[Event]) -> FailureSignal:
    # After a time-out, the other failed completions are mostly the flush of its queue.
    events = sorted(events, key=lambda event: event.number("code") != _RETRIES_EXCEEDED)
    timed_out = events[0].number("code") == _RETRIES_EXCEEDED
    return signal_from(IB_TIMEOUT if timed_out else IB_COMPLETION, events)


def _failed_connection(events: list[Event]) -> FailureSignal:
    events = sorted(events, key=lambda event: "peer" not in event.values)
    if _DOCKER_BRIDGE.match(events[0].values.get("peer", "")):
        return signal_from(NCCL_CONNECT, events, more_facts=[Fact("docker_bridge")])
    return signal_from(NCCL_CONNECT, events)
