"""What to do about a verdict. It has no clock and does no I/O: the supervisor tells it the time, and acts."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from whyhang.model import Diagnosis, Stall, Verdict

OnHang = Literal["report", "stop", "restart"]


class OtherNodes(NamedTuple):
    """The other nodes of a job."""

    ready: bool = True
    """Each is seen, and has its evidence."""
    stopping: bool = False
    grace_s: float = 0.0


def on_verdict(told: Verdict | None, diagnosis: Diagnosis, stall: Stall) -> Literal["wait", "report", "retract"]:
    """A hang at once; anything else once, when patience runs out. `told` is what was last said of this stall."""
    verdict, idle = diagnosis.verdict, diagnosis.idle_for_s
    if verdict == "healthy":
        return "wait"
    if told == "hung":
        return "retract" if verdict == "slow" else "wait"
    settled = verdict == "slow" or idle is None or idle >= stall.patience_s
    is_new = told is None or (told, verdict) == ("slow", "unknown")
    is_due = is_new and settled and stall.quiet_for_s >= stall.patience_s and stall.samples > 1
    return "report" if verdict == "hung" or is_due else "wait"


def stop_due_since(on_hang: OnHang, hung: bool, holds: bool, since: float | None, now: float) -> float | None:
    """`holds`: the job is hung by the longer patience that stopping takes, or another node has begun to stop it."""
    if not hung or on_hang == "report":
        return None
    return now if since is None and holds else since


def on_due_stop(since: float, now: float, others: OtherNodes) -> Literal["wait", "stop"]:
    """Stopping our ranks makes theirs fail, and with that goes the evidence of what they were waiting for."""
    return "stop" if others.ready or others.stopping or now - since >= others.grace_s else "wait"


def on_stopped(hangs: Sequence[object], limit: int, spans_nodes: bool) -> Literal["restart", "nodes", "same", "limit"]:
    """Under `--on-hang restart`: to start again, or why not. `hangs` tells where each try has hung, this one last."""
    if spans_nodes:
        return "nodes"
    if len(hangs) > 1 and hangs[-1] == hangs[-2]:
        return "same"
    return "limit" if len(hangs) > limit else "restart"
