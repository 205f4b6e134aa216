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
    """Return what to tell the user: a hang at once, and anything else once, when patience runs out.

    `told` is what was last said of this stall.
    """
    verdict = diagnosis.verdict
    if verdict == "healthy":
        return "wait"
    if told == "hung":
        return "retract" if verdict == "slow" else "wait"
    if verdict == "hung":
        return "report"
    is_new = told is None or (told == "slow" and verdict == "unknown")
    is_settled = verdict == "slow" or diagnosis.idle_for_s is None or diagnosis.idle_for_s >= stall.patience_s
    has_lasted = stall.quiet_for_s >= stall.patience_s and stall.samples > 1
    return "report" if is_new and is_settled and has_lasted else "wait"


def stop_due_since(on_hang: OnHang, hung: bool, may_stop: bool, since: float | None, now: float) -> float | None:
    """Return since when a stop has been due, or None if it is not. `since` is the last answer.

    `may_stop`: the job is hung by the longer patience that stopping takes, or another node has begun to stop it.
    """
    if not hung or on_hang == "report":
        return None
    if since is None and may_stop:
        return now
    return since


def on_due_stop(since: float, now: float, others: OtherNodes) -> Literal["wait", "stop"]:
    """Return whether to carry out a stop that is due, or to wait for the other nodes first.

    Stopping our ranks makes theirs fail, and with that goes the evidence of what they were waiting for.
    """
    has_waited_enough = now - since >= others.grace_s
    return "stop" if others.ready or others.stopping or has_waited_enough else "wait"


def on_stopped(hangs: Sequence[object], limit: int, spans_nodes: bool) -> Literal["restart", "nodes", "same", "limit"]:
    """Return "restart", or why `--on-hang restart` gives up. `hangs` tells where each try has hung, this one last."""
    if spans_nodes:
        return "nodes"
    if len(hangs) > 1 and hangs[-1] == hangs[-2]:
        return "same"
    return "limit" if len(hangs) > limit else "restart"
