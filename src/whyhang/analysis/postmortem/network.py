"""Ranks that a log says cannot find each other at start-up, and links that it says have failed."""

import re
from collections.abc import Iterator

from whyhang.analysis.event_log import FailureSignal, Log, error_of, ranks_of, said
from whyhang.analysis.live.states.endings import advice
from whyhang.knowledge.reasons import failure_of
from whyhang.knowledge.signs import SIGNS
from whyhang.model import Event, Fact

_DOCKER_BRIDGE = re.compile(r"172\.1[78]\.0\.")
_RETRIES_EXCEEDED = 12


def warnings(log: Log) -> Iterator[FailureSignal]:
    """Signs that are one kind of line, and NCCL's warnings that need a closer look."""
    # Where even NCCL's start-up lines follow the time-outs, its output was buffered and the order says nothing.
    time_outs = log.not_before(log.of("timeout"), log.of("link", "version"))
    for kind, meaning in SIGNS.items():
        later = log.time_outs if meaning.cause == "collective_mismatch" else time_outs
        events = log.of(kind) if meaning.counts == "always" else log.not_after(log.of(kind), later)
        if events and meaning.counts != "if_derived":
            yield said(kind, events)
    if events := log.not_after(log.of("nccl_cuda"), time_outs):
        yield _cuda_failure(events)
    if events := log.not_after(log.of("ib_event"), time_outs):
        hosts = sorted({event.host for event in events if event.host})
        yield FailureSignal("ib_event", [Fact("ib_event", names=hosts[:4], events=events)], ranks_of(events))
    if events := log.not_after(log.of("ib_completion"), time_outs):
        events.sort(key=lambda event: event.number("code") != _RETRIES_EXCEEDED)  # The others are mostly its flush.
        yield said("ib_timeout" if events[0].number("code") == _RETRIES_EXCEEDED else "ib_completion", events)
    if events := log.not_after(log.of("nccl_connect"), time_outs):
        events.sort(key=lambda event: "peer" not in event.values)
        is_bridge = bool(_DOCKER_BRIDGE.match(events[0].values.get("peer", "")))
        yield said("nccl_connect", events, (), *[Fact("docker_bridge")] * is_bridge)


def _cuda_failure(events: list[Event]) -> FailureSignal:
    error = error_of(events[0])
    if re.search("peer (?:access|mapping)", error.message):
        return said("nccl_peer", events)
    is_full = failure_of(error) == "out_of_memory"
    failure_signal = said("nccl_cuda", events, (), Fact("room_for_nccl") if is_full else advice(error))
    return failure_signal if failure_of(error) == "cuda_error" else failure_signal._replace(kind="nccl_cuda_bug")


def rendezvous(log: Log) -> Iterator[FailureSignal]:
    for failure_signal in _meetings(log):
        yield failure_signal._replace(waiting=failure_signal.facts[0].ranks)


def _meetings(log: Log) -> Iterator[FailureSignal]:
    for kind in ("store_timeout", "store_wait"):
        if events := log.of(kind):
            yield _head_count(log, kind, events)
    retries = log.of("connect_retry", "name_unknown")
    if events := log.of("connect_timeout", "connect_failed"):
        kind = "connect_timeout" if log.of("connect_timeout") else "connect_failed"
        yield said("unreachable", [events[0], *retries[:1], *events[1:]])._replace(kind=kind)
    elif retries:
        yield said("unreachable", retries)._replace(kind="connect_retry")
    events = [e for e in log.of("key_timeout") if not re.search("reset|closed|Broken|recv", e.values.get("how", ""))]
    if events and not log.time_outs:
        yield said(
            "key_timeout", events, (), *[Fact("unique_id", events=[e]) for e in events if "root" in e.values][:1]
        )
    if (events := log.not_after(log.of("agent_rendezvous"), log.of("exit", "stopped"))) and not log.time_outs:
        kind = "agents_timeout" if events[0].values.get("how") == "Timeout" else "agents_lost"
        yield said("agents", events)._replace(kind=kind)
    if (events := log.errors("rendezvous")) and not log.of("key_timeout", "store_wait", "connect_retry"):
        yield FailureSignal(
            "join_failed", [Fact("join_failed", ranks_of(events), error=error_of(events[0]), events=events)]
        )
    if (events := log.of("member_started")) and len(ranks_of(events)) < (events[-1].number("world") or 0):
        yield said("member_started", events)


def _head_count(log: Log, kind: str, events: list[Event]) -> FailureSignal:
    joined, world = events[-1].number("joined") or 0, events[-1].number("world") or 0
    if joined > world:
        return FailureSignal(kind, [Fact("stale_store", number=joined, total=world, events=events[-2:])])
    present = ranks_of([*events, *log.of("store_wait")])
    is_one_short = len(present) == joined == world - 1 and not log.of("folded")
    absent = tuple(set(range(world)) - set(present))[:1] if is_one_short else ()
    return FailureSignal(kind, [Fact("head_count", present, absent, number=joined, total=world, events=events)], absent)
