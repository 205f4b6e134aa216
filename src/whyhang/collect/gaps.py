"""What a sample could not see, and what would show it."""

from collections.abc import Mapping, Sequence

from whyhang.collect.observe import Observation
from whyhang.collect.probe_files import Facts
from whyhang.collect.tracing import WHAT, tracing_gap
from whyhang.model.evidence import Gap
from whyhang.model.ranks import name_ranks

_HISTORY = "the history of collectives and caught errors"
_WAY_IN = "Keep $PYTHONPATH when the launch script sets it (`PYTHONPATH=.:$PYTHONPATH`), and drop -I, -E and -S"


def _name(seen: Sequence[Observation]) -> str:
    ranks = [one.process.rank for one in seen if one.process.rank is not None]
    return name_ranks(ranks) if ranks else f"process {seen[0].stat.pid}"


def find_gaps(seen: Sequence[Observation], facts: Mapping[int, Facts], launched: bool) -> list[Gap]:
    """`launched` says that the job was started under `whyhang run`."""
    alive = [one for one in seen if one.process.state != "exited"]
    gaps = []
    if blind := [one for one in alive if one.dump.failure and (one.has_torch or one.process.rank is not None)]:
        reason = tracing_gap(blind[0].stat.pid) or Gap(WHAT, blind[0].dump.failure or "")
        gaps.append(Gap(f"{WHAT} of {_name(blind)}", reason.why, reason.remedy))
    elif refused := [one for one in alive if one.dump.failure and tracing_gap(one.stat.pid)]:
        gaps += filter(None, [tracing_gap(refused[0].stat.pid)])
    unprobed = [one for one in alive if one.has_torch and not one.process.probed and not one.stat.forked]
    if not launched:
        remedy = "`whyhang run -- COMMAND` records them, and shows where a job went wrong, not only where it is stuck."
        gaps.append(Gap(_HISTORY, "the job was not started under whyhang", remedy))
    elif unprobed:
        why = "it started without the probe"
        gaps.append(Gap(f"{_HISTORY} of {_name(unprobed)}", why, f"{_WAY_IN}; or see docs/how-it-works.md."))
    silent = [one for one in alive if one.stat.pid in facts and facts[one.stat.pid].joined and not one.process.history]
    if silent := [one for one in silent if one.process.state == "alive"]:
        gaps.append(Gap(f"the collectives of {_name(silent)}", "its probe did not answer, as when the GIL is held"))
    failures = {part: why for one in facts.values() for part, why in one.failures.items()}
    return gaps + [Gap(f"one part of the probe ({part})", why, "Please report this.") for part, why in failures.items()]
