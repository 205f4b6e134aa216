"""How a log ends: well, from outside, or with nothing wrong."""

import re
from collections.abc import Iterator
from datetime import datetime

from whyhang.analysis.event_log import FailureSignal, Log, ranks_of, said
from whyhang.model import Event, Fact

_TIME = re.compile(r"(\d{4})[-/](\d\d)[-/](\d\d)[T ](\d\d):(\d\d):(\d\d)")
_LONG_SILENCE_S = 1200
_TRACEBACK_LINES = 30
_LINES_AFTER_A_PASTE = 2


def ended_well(log: Log) -> Event | None:
    """The line that shows it. A full progress bar does not: jobs hang at the end of an epoch."""
    progress = log.of("progress")
    closed = [event for event in log.of("comm") if event.values.get("state") == "destroycomplete"]
    ends = [*log.of("finished"), *(closed if len(closed) == len(log.of("comm")) else ())]
    if ends := log.not_before(ends, [event for event in progress if "loss" in event.values][:-2]):
        return ends[-1]
    last = {k: v for event in progress if event.text == progress[-1].text for k, v in event.values.items()}
    whole = [last.get(unit) == last.get(f"{unit}s") for unit in ("step", "epoch") if unit in last]
    return progress[-1] if whole and all(whole) and last.get("done") == last.get("total") else None


def after_a_failed_task(log: Log) -> list[Event]:
    """From 25.05, Slurm says so when it cancels a step because one of its tasks has failed."""
    return [event for event in log.of("cancelled") if event.values.get("why", "").startswith("TASK")]


def ended_from_outside(log: Log) -> Iterator[FailureSignal]:
    if failed := after_a_failed_task(log):
        yield said("task_failed", failed[:1])
        return
    last = log.of("finished")[-1:] if ended_well(log) else []
    cut = log.not_before([*log.of("cancelled"), *log.interrupts], last)
    if cut := [e for e in cut if last and e.quote and last[0].quote and e.quote.file == last[0].quote.file]:
        yield said("never_ended", last + cut)
    events, last = log.of("cancelled")[-1:], log.of("progress")[-1:]
    quiet_s = _seconds_between(last[0].text, events[0].values.get("time", "")) if last and events else None
    signals = {event.values.get("name"): event for event in reversed(log.of("signalled"))}
    if log.of("preempted") and (quiet_s or 0) < _LONG_SILENCE_S:
        yield said("preempted", log.of("preempted"))
    elif events:
        kind = "cancelled" + ("" if quiet_s is None else "_at_work" if quiet_s < _LONG_SILENCE_S else "_when_quiet")
        out_of_time = kind == "cancelled_at_work" and events[0].values.get("why") == "TIME LIMIT"
        fact = Fact(kind, number=max(quiet_s or 0, 0), events=[*events, *last])
        yield FailureSignal(kind, [fact, *[Fact("out_of_time")] * out_of_time])
    elif event := signals.get("1") or signals.get("SIGHUP"):
        yield said("hung_up", [event])
    elif not log.interrupts and (event := signals.get("15") or signals.get("SIGTERM")):
        yield said("terminated", [event])
    elif events := log.interrupts or log.of("signalled"):
        yield said("interrupted", events[:1])


def _seconds_between(earlier: str, later: str) -> float | None:
    try:
        times = [datetime(*map(int, _TIME.findall(text)[0])) for text in (earlier, later)]  # type: ignore[arg-type]
    except (IndexError, ValueError):
        return None
    return (times[1] - times[0]).total_seconds()


def how_far(log: Log) -> Iterator[FailureSignal]:
    comms = log.of("comm")
    starting, aborted = ([c for c in comms if c.values.get("state") == s] for s in ("initstart", "abortcomplete"))
    size = (starting[0].number("size") or 0) if starting else 0
    lacking = tuple(set(range(size)) - set(ranks_of(starting))) if len(ranks_of(starting)) == size - 1 > 0 else ()
    refused_twice = [event for event in log.last("allocation_failed", _LINES_AFTER_A_PASTE) if "times" in event.values]
    stages = {
        "ends_out_of_memory": refused_twice,
        "ends_building": log.last("extensions_root"),
        "ends_exiting": log.last("exiting", _TRACEBACK_LINES)[-1:],
        "ends_training": log.of("progress")[-1:],
        "ends_in_init": starting,
        "ends_warned": log.of("nccl_warning"),
        "ends_torn_down": aborted,
        "ends_initialised": comms[-2:],
        "ends_met": log.of("store_passed")[-1:],
        "ends_starting": log.of("link", "version")[-2:],
    }
    yield from (said(kind, events, lacking)._replace(points_at=()) for kind, events in stages.items() if events)
    yield said("ends_blank", log.of("ras_ok") or log.of("end")[-1:])
