"""Time-outs that name only their victims. A silent rank is a suspect when everyone else is accounted for."""

import re
import signal
from collections.abc import Iterator

from whyhang.analysis.causes.logged.facts import (
    ALL_LOGS,
    RERUN,
    TAKE_STACKS,
    Claim,
    Log,
    duration,
    number,
    ranks_of,
    silent_ranks,
    who,
)
from whyhang.analysis.causes.machine import cite
from whyhang.analysis.frontier import ROOTED
from whyhang.analysis.positions import TRANSFERS
from whyhang.model.code import user_frame
from whyhang.model.diagnosis import Cause, Finding
from whyhang.model.evidence import Event
from whyhang.model.history import DEFAULT_GROUP
from whyhang.model.ranks import name_ranks

NO_P2P = "Test the links with `whyhang doctor`, or rerun with NCCL_P2P_DISABLE=1, then with NCCL_IB_DISABLE=1."
COALESCED = "coalesced"
"""A batch of calls, of any kind and size."""
_RECORDER = "Or set TORCH_NCCL_TRACE_BUFFER_SIZE=2000 and TORCH_NCCL_DUMP_ON_TIMEOUT=1, and explain the dumps."
_NO_FOLDING = "Ray folded lines that differ only in their numbers, so silence proves nothing: set RAY_DEDUP_LOGS=0."


def timed_out(log: Log) -> Iterator[Claim]:
    events = log.of("timeout") or log.of("gloo_timeout", "counters", "barrier_reached") or log.errors("wait")
    events = [event for event in events if "repeat" not in event.values] or events or log.of("dump_signal")
    if not events:
        return
    waiting = _waiters(log)
    pending = [p for process in log.evidence.processes if process.history for p in process.history.pending]
    ops = {p.call.op for p in pending} - {COALESCED}
    alike = len({p.seq for p in pending}) <= 1 and len(ops) <= 1
    one_group = len({p.group for p in pending}) <= 1
    silent = silent_ranks(log, waiting)
    wait = f"{who(log.waiting, 'Some ranks' if len(pending) > 1 else 'A rank')} waited {_what(log, events, alike)}"
    evidence = [*cite(_varied(events)), *cite(log.of("counters") or log.of("dump_signal"), 1), *_gil(log)]
    steps = [TAKE_STACKS, RERUN]
    cause: Cause = "unknown"
    culprits: tuple[int, ...] = ()
    if log.of("folded"):
        summary = f"{wait}. That makes it a victim, and the log cannot say of whom."
        steps.insert(0, _NO_FOLDING)
    elif not alike:
        summary = f"{wait}. They are victims or waited for each other; the log cannot say who went wrong first."
        steps = [RERUN, _RECORDER, TAKE_STACKS]
        # A broadcast's sender may finish alone and go on, and sends and receives differ by design.
        earliest = min(pending, key=lambda p: p.seq or 0)
        went_on = earliest.call.op in ROOTED and len({p.seq for p in pending}) > 1
        if one_group and not went_on and not ops & TRANSFERS:
            cause = "collective_mismatch"
    elif one_group and _is_the_one_gap(log, events, waiting, silent):
        cause, culprits = "rank_stuck", tuple(silent)
        summary = f"{wait}. {who(silent)} alone reports no timeout, so it probably never arrived."
        evidence += cite([*_long_bars(log, events), *log.of("finished")], 1)
        if silent <= set(ranks_of(log.of("finished"))) and events[0].values.get("numel") != "1":
            cause, summary = (
                "uneven_work",
                f"{wait}. {who(silent)} says that it had finished: it ran out of work first.",
            )
        steps.insert(0, f"If {name_ranks(silent)} has long work of its own, do it before the job or raise the timeout.")
    elif not silent and len(log.waiting) > 1 and len(log.waiting) == log.size and pending:
        cause = "transport" if log.size_is_stated else "unknown"
        everyone = "Every rank" if log.size_is_stated else "If those are all the ranks, then every one"
        summary = f"{wait}. {everyone} arrived and nothing moved, which points at the links and at no rank."
        steps = [NO_P2P, "Rerun with NCCL_DEBUG=INFO, and look for Xid lines in `dmesg -T`.", TAKE_STACKS]
    else:
        summary = f"{wait}. A rank that reports a timeout is a victim, and the log cannot say of whom."
        if silent and waiting:
            evidence.append(f"No timeout is shown for {name_ranks(silent)}: late, stopped early, or not in this log.")
        steps.append(ALL_LOGS)
    if len(sizes := {p.call.shape for p in pending if p.call.shape}) > 1 and alike:
        evidence.append(f"The ranks give {len(sizes)} different sizes for it.")
    stacks = [p.call.stack for p in pending] + [t.stack for p in log.evidence.processes for t in p.threads if t.main]
    if at := next(filter(None, map(user_frame, stacks)), None):
        evidence.append(f"The wait is at {at.place}, in {at.function}.")
    evidence += [f"The last progress: {line}" for line in cite(log.of("progress")[-1:])]
    finding = Finding(
        cause, "possible", summary, culprits, tuple(sorted(log.waiting)), None, None if culprits else at,
        tuple(dict.fromkeys(evidence)), tuple(steps),
    )  # fmt: skip
    yield Claim("hung", finding)


def _is_the_one_gap(log: Log, events: list[Event], waiting: set[int], silent: set[int]) -> bool:
    nameless = sum(number(event, "times") or 1 for event in events if event.rank is None)
    if len(silent) != 1 or nameless > len(waiting - log.waiting):
        return False
    return len(waiting) > 1 or log.size_is_stated or silent <= _seen_behind(log)


def _seen_behind(log: Log) -> set[int]:
    """A signal's counters are those of the default group, so they say nothing where another group timed out."""
    return set(ranks_of(log.of("dump_signal"))) - log.waiting if log.blocked_at else set()


def _waiters(log: Log) -> set[int]:
    """Those that say so, and those that ended as a waiter does, in case their lines are not in the log."""
    ended = [e for e in log.of("exit") if number(e, "status") in (1, -signal.SIGABRT)]
    return log.waiting | (set(ranks_of(ended)) - set(ranks_of(log.of("dump_signal"))))


def _what(log: Log, events: list[Event], alike: bool) -> str:
    values = events[0].values
    limit = number(events[0], "timeout_ms")
    text = f"until the timeout{f' of {duration(limit / 1000)}' if limit else ''}"
    if not alike:
        waits = dict.fromkeys(
            f"{e.values.get('op')} {e.values.get('seq', '')}".strip() for e in events if "op" in e.values
        )
        return f"{text} in different collectives ({', '.join(list(waits)[:4])})"
    if "op" not in values:
        stacks = (thread.stack for process in log.evidence.processes for thread in process.threads if thread.main)
        calls = [frame.function for frame in next(stacks, ()) if frame.basename == "distributed_c10d.py"]
        return f"{text} in {calls[-1] if calls else 'a collective'}"
    text += f" in {values['op']}" + (f", collective {values['seq']}" if "seq" in values else "")
    names = {event.values.get("name") for event in log.of("counters", "group")} - {None, "default_pg", "undefined"}
    text += f" of group {names.pop()}" if len(names) == 1 else ""
    return text + (
        " (one element, as in a barrier)" if (values["op"], values.get("numel")) == ("ALLREDUCE", "1") else ""
    )


def _varied(events: list[Event]) -> list[Event]:
    """One line for each different wait comes first."""
    kinds = {(event.values.get("seq"), event.values.get("op")): event for event in reversed(events)}
    return [*reversed(kinds.values()), *events]


def _long_bars(log: Log, time_outs: list[Event]) -> list[Event]:
    """A bar that has run for as long as the others have waited is probably what they waited for."""
    limit_s = (number(time_outs[0], "timeout_ms") or 0) / 1000

    def elapsed_s(bar: Event) -> int:
        parts = re.findall(r"\d{1,3}", bar.values.get("elapsed", ""))
        return sum(int(part) * 60**place for place, part in enumerate(reversed(parts[-3:])))

    return [bar for bar in reversed(log.of("bar")) if 0.8 * limit_s < elapsed_s(bar) < 1.2 * limit_s]


def _gil(log: Log) -> list[str]:
    events = log.of("gil_held")
    return [f"In {who(ranks_of(events)).lower()}, a thread kept the GIL: {line}" for line in cite(events, 1)]


def stuck_watchdog(log: Log) -> Iterator[Claim]:
    if events := log.of("watchdog_stuck"):
        seconds = next(filter(None, (number(event, "seconds") for event in events)), None)
        summary = (
            f"The NCCL watchdog of {who(ranks_of(events)).lower()} got stuck{f' for {seconds} s' if seconds else ''}"
            " and missed its heartbeat. That happens to waiting ranks too, and the line names no collective."
        )
        steps = (TAKE_STACKS, "If the job has long blocking calls, raise TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC.", RERUN)
        evidence = (*cite(events), *_gil(log))
        yield Claim("hung", Finding("unknown", "possible", summary, evidence=evidence, next_steps=steps))
    elif events := log.of("gil_held"):
        summary = f"In {who(ranks_of(events)).lower()}, a thread kept the GIL while the job was taken down."
        step = "While it hangs, `whyhang attach` or `py-spy dump --pid PID` shows which thread has the GIL."
        yield Claim("hung", Finding("unknown", "possible", summary, evidence=cite(events), next_steps=(step,)))


def remote_error(log: Log) -> Iterator[Claim]:
    if events := log.of("remote_error"):
        first = events[0]
        is_global = first.values.get("guid") == DEFAULT_GROUP
        source = f"rank {first.values.get('source')}" + (
            "" if is_global else f" of group {first.values.get('guid', '?')}"
        )
        summary = f"The first error was on {source}. If that was a timeout, it is only a victim."
        steps = (f"Read the log of {source}, from its first error on.", ALL_LOGS)
        yield Claim(
            "failed",
            Finding("unknown", "possible", summary, (), ranks_of(events), evidence=cite(events), next_steps=steps),
        )


def lost_peer(log: Log) -> Iterator[Claim]:
    if not (events := log.of("peer_gone") or log.errors("peer") or log.of("key_timeout")):
        return
    silent = silent_ranks(log, log.waiting)
    lone = len(silent) == 1 and (len(log.waiting) > 1 or (log.size_is_stated and log.waiting)) and not log.of("folded")
    peer = f" at {events[0].values['peer']}" if "peer" in events[0].values else ""
    summary = (
        f"{who(log.waiting)} lost the connection to a peer{peer}: another rank exited, finished early or was killed."
    )
    if lone:
        summary += f" {who(silent)} alone reports no such error."
    steps = (
        "Read the end of the other ranks' logs, and `dmesg -T` on their hosts for a kill for memory.",
        "If the peer simply finished first, give the ranks equally many batches and end with a barrier.",
        ALL_LOGS,
    )
    finding = Finding(
        "rank_died", "possible", summary, tuple(silent) if lone else (), tuple(sorted(log.waiting)),
        evidence=cite(events), next_steps=steps,
    )  # fmt: skip
    yield Claim("failed", finding)
