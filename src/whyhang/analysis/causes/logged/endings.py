"""Logs in which nothing timed out and no rank failed: how they end, and what to collect next."""

import re
from collections.abc import Iterator
from datetime import datetime

from whyhang.analysis.causes.logged.facts import (
    ALL_LOGS,
    RERUN,
    TAKE_STACKS,
    Claim,
    Log,
    duration,
    number,
    ranks_of,
    who,
)
from whyhang.analysis.causes.logged.silence import NO_P2P
from whyhang.analysis.causes.machine import cite
from whyhang.model.diagnosis import Finding
from whyhang.model.evidence import Event

_TIME = re.compile(r"(\d{4})[-/](\d\d)[-/](\d\d)[T ](\d\d):(\d\d):(\d\d)")
_LONG_SILENCE_S = 1200
_SPINNING_PERCENT = 95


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


def never_ended(log: Log) -> Iterator[Claim]:
    ended = log.of("finished")[-1:] if ended_well(log) else []
    cut = log.not_before([*log.of("cancelled"), *log.interrupts], ended)
    if cut := [e for e in cut if ended and e.quote and ended[0].quote and e.quote.file == ended[0].quote.file]:
        summary = "Training ended, and the job was still there when it was stopped. Something kept it from exiting."
        step = "Call destroy_process_group() on every rank, and stop threads and loader workers before the end."
        finding = Finding("exit_hang", "possible", summary, evidence=cite(ended + cut), next_steps=(TAKE_STACKS, step))
        yield Claim("hung", finding)


def host_signs(log: Log) -> Iterator[Claim]:
    ps = log.of("ps")
    if stopped := [event for event in ps if event.values.get("state") == "T"]:
        pid = stopped[0].values.get("pid")
        summary, step = f"Process {pid} is suspended (state T).", f"Resume it with `kill -CONT {pid}`."
        yield Claim("hung", Finding("rank_stopped", "likely", summary, evidence=cite(stopped), next_steps=(step,)))
    blocked = [e for e in log.of("blocked_task") if re.match("python|pt_|ray::|nvidia", e.values.get("name", ""))]
    if events := blocked + [event for event in ps if event.values.get("state") == "D"]:
        pid = events[0].values.get("pid")
        summary = f"Process {pid} is blocked inside the kernel (state D): on a file system, a mount or the GPU driver."
        step = f"`sudo cat /proc/{pid}/stack`, or the call trace in dmesg, says which."
        finding = Finding("blocked_io", "possible", summary, evidence=cite(events), next_steps=(step, TAKE_STACKS))
        yield Claim("hung" if blocked else "unknown", finding)
    if dead := [event for event in ps if event.values.get("state") == "Z"]:
        summary = f"Process {dead[0].values.get('pid')} has exited (defunct), and its parent has not noticed."
        finding = Finding("rank_died", "possible", summary, evidence=cite(dead), next_steps=(TAKE_STACKS,))
        yield Claim("unknown", finding)
    gpus = list({event.values.get("bus_id"): event for event in log.of("gpu")}.values())
    busy = [event for event in gpus if (number(event, "busy") or 0) >= _SPINNING_PERCENT]
    idle = [event for event in gpus if number(event, "busy") == 0 and (number(event, "used") or 0) > 200]
    low_power = all((number(e, "power") or 0) * 2 < (number(e, "limit") or 0) for e in busy)
    if busy and len(idle) == 1:
        summary = (
            f"GPU {idle[0].values.get('index')} is idle at 0% while {len(busy)} others read 100%, as GPUs do that wait"
            f" in NCCL. The process on GPU {idle[0].values.get('index')} is the suspect; a GPU's number is not a rank."
        )
        finding = Finding("rank_stuck", "possible", summary, evidence=cite(idle + busy), next_steps=(TAKE_STACKS,))
        yield Claim("unknown", finding)  # One reading of a healthy job can look the same.
    elif len(busy) > 1 and low_power:
        summary = f"{len(busy)} GPUs read 100% at low power, as GPUs do that wait in NCCL."
        yield Claim("unknown", Finding("unknown", "possible", summary, evidence=cite(busy), next_steps=(TAKE_STACKS,)))


def ended_from_outside(log: Log) -> Iterator[Claim]:
    if events := log.of("cancelled"):
        why = events[-1].values.get("why", "").lower()
        last = log.of("progress")[-1:]
        quiet_s = _seconds_between(last[0].text, events[-1].values.get("time", "")) if last else None
        summary = f"Slurm cancelled the job{f' ({why})' if why else ''}"
        evidence = cite([*last, events[-1]])
        if quiet_s is not None and quiet_s < _LONG_SILENCE_S:
            summary += f" while it was still advancing, {duration(max(quiet_s, 0))} after its last progress: no hang."
            step = "Resume from the last checkpoint" + (", with a longer --time." if why == "time limit" else ".")
            yield Claim("failed", Finding("unknown", "likely", summary, evidence=evidence, next_steps=(step,)))
        else:
            summary += (
                f", {duration(quiet_s)} after its last progress if both clocks are in one time zone."
                if quiet_s
                else ", and the log does not say whether it was still advancing."
            )
            finding = Finding("unknown", "possible", summary, evidence=evidence, next_steps=(RERUN, TAKE_STACKS))
            yield Claim("hung" if quiet_s else "unknown", finding)
    elif events := [e for e in log.of("signalled") if e.values.get("name") in ("1", "SIGHUP")]:
        summary = "The launcher got SIGHUP and ended the ranks: its terminal or SSH session closed."
        step = "Start the job in tmux, or with `setsid`; torchrun acts on SIGHUP even under nohup."
        yield Claim("failed", Finding("unknown", "likely", summary, evidence=cite(events, 1), next_steps=(step,)))
    elif events := log.interrupts or log.of("signalled"):
        summary = "The launcher was interrupted. Its own traceback says nothing of where the worker ranks were."
        yield Claim(
            "unknown",
            Finding("unknown", "possible", summary, evidence=cite(events, 1), next_steps=(TAKE_STACKS, RERUN)),
        )


def _seconds_between(earlier: str, later: str) -> float | None:
    try:
        times = [datetime(*map(int, _TIME.findall(text)[0])) for text in (earlier, later)]  # type: ignore[arg-type]
    except (IndexError, ValueError):
        return None
    return (times[1] - times[0]).total_seconds()


def nothing_wrong(log: Log) -> Claim:
    steps: tuple[str, ...] = (TAKE_STACKS, RERUN)
    comms = log.of("comm")
    if events := log.of("progress")[-1:]:
        summary = "The job advances until its log ends, with no error. A silent hang would look the same."
    elif events := [event for event in comms if event.values.get("state") == "initstart"]:
        summary = "NCCL began to initialise and did not finish: not every rank came, or they cannot reach each other."
        started, size = set(ranks_of(events)), number(events[0], "size") or 0
        if len(started) == size - 1 > 0:
            summary += f" No such line is shown for {who(set(range(size)) - started).lower()}."
        steps = (TAKE_STACKS, "Check NCCL_SOCKET_IFNAME, and that every rank's log has `Init START`.", NO_P2P)
    elif events := log.of("nccl_warning"):
        summary = "NCCL printed a warning that is not known to be harmless, and then the log ends."
    elif events := [event for event in comms if event.values.get("state") == "abortcomplete"]:
        summary = "NCCL was torn down, as it is after an error or at an exit. The job's own stderr says which."
        steps = (ALL_LOGS, RERUN)
    elif events := comms[-2:]:
        summary = "NCCL initialised without an error, and then the log ends. That proves neither a hang nor health."
        steps = (TAKE_STACKS, NO_P2P, RERUN)
    elif events := log.of("store_passed")[-1:]:
        summary = "The ranks met, and the log ends before any training: the first collective may not get through."
        steps = (TAKE_STACKS, NO_P2P, RERUN)
    elif events := log.of("link", "version")[-2:]:
        summary = "NCCL began to start up, and the log ends before any `Init COMPLETE`."
        steps = (TAKE_STACKS, "Check that NCCL_SOCKET_IFNAME names an interface that joins the nodes.", NO_P2P)
    else:
        events = log.of("ras_ok") or log.of("end")[-1:]
        summary = "The log shows no hang and no failure, and no progress either."
    return Claim("unknown", Finding("unknown", "possible", summary, evidence=cite(events), next_steps=steps))
