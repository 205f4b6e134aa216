"""Running a trial and, if it goes wrong, finding the one setting that cures it."""

import time
from collections.abc import Callable

from whyhang.doctor.team import Team
from whyhang.doctor.trial import Outcome, Trial
from whyhang.doctor.workarounds import Workaround, workarounds
from whyhang.model import Check

_GLOO_DEADLINE_S = 20
_NCCL_DEADLINE_S = 60
_PROCESSES_PER_EXTRA_SECOND = 10
"""How a trial's deadline grows with its size, since more processes take longer to connect."""


def run_trial(team: Team, trial: Trial, timeout_s: float | None, tell: Callable[[str], None]) -> Check:
    """Return the result of a trial, after trying the workarounds if it went wrong. `tell` announces each attempt."""
    name = f"trial_{trial}"
    what = _describe(team, trial)
    deadline_s = timeout_s or _default_deadline_s(team, trial)

    def attempt(workaround: Workaround | None, announcement: str) -> Outcome:
        tell(announcement)
        return team.attempt(trial, deadline_s, workaround.changes if workaround else None)

    started = time.monotonic()
    first = attempt(None, f"Trying {what}, for at most {deadline_s:g} s.")
    if first.result == "passed":
        return Check(name, "ok", f"{what} works ({time.monotonic() - started:.0f} s with start-up).")
    if first.result == "unstarted":
        return Check(name, "unknown", f"{what} was not tried: {first.detail}.", remedy="Try again on an idle machine.")
    fault = f"hung {first.detail} for {deadline_s:g} s" if first.result == "hung" else f"failed: {first.detail}"
    tell(f"It {fault}.")
    cure = None
    useless = []
    for workaround in workarounds(team, trial, first):
        if attempt(workaround, f"Trying with {workaround.brief}.").result == "passed":
            cure = workaround
            break
        useless.append(workaround.brief)
    # Without this, a fault that comes and goes would credit whichever setting was being tried when it went.
    if attempt(None, "Trying once more with nothing changed.").result == "passed":
        finding = f"{what} {fault}. It worked when repeated unchanged, so no setting is the cure."
        return Check(
            name, "warning", finding, remedy="Run the doctor a few more times; if this was only slow, raise --timeout."
        )
    finding = f"{what} {fault}."
    if useless:
        finding += f" No help: {', '.join(useless)}."
    if cure:
        finding += f" It works with {cure.brief}, and goes wrong again without."
        return Check(name, "problem", finding, remedy="\n".join([*cure.commands, f"Cost: {cure.cost}"]))
    return Check(name, "problem", finding, remedy=_next_step(team, trial))


def _default_deadline_s(team: Team, trial: Trial) -> int:
    base_s = _GLOO_DEADLINE_S if trial == "gloo" else _NCCL_DEADLINE_S
    return base_s + team.size(trial) // _PROCESSES_PER_EXTRA_SECOND


def _describe(team: Team, trial: Trial) -> str:
    if trial == "replicate":
        return "replicate's broadcast from one process to every GPU"
    backend = "gloo" if trial == "gloo" else "NCCL"
    participants = "processes" if trial == "gloo" else "GPUs"
    size = team.size(trial)
    where = f"across {size:,} {participants}" if size > 1 else "on the one GPU"
    if len(team.nodes) > 1:
        where += f" on {len(team.nodes):,} nodes"
    return f"{backend} all_reduce {where}"


def _next_step(team: Team, trial: Trial) -> str:
    if len(team.nodes) > 1 and trial != "replicate":
        return (
            "Ranks connect to each other on random ports: have the firewall allow them all between the nodes. "
            "Then run `whyhang doctor --local` on each node, and the doctor on pairs of nodes."
        )
    if trial == "gloo":
        return "Mend any other problem listed here, and see that the loopback interface is up."
    return "Mend any other problem listed here, then leave out one GPU at a time with CUDA_VISIBLE_DEVICES."
