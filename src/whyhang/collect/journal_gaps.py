"""Saying from when on the ranks' calls were not compared, so that no warning is not taken for no wrong pair."""

from whyhang.collect.journals import PARTS_NEEDED
from whyhang.collect.probe_files import Facts, ProbeFolder
from whyhang.model import Gap

_WHAT = "whether collectives paired wrongly"
_REASONS = {
    "join": "a rank shadowed the others in DDP's `join`",
    "graph": "nothing records the replay of a CUDA graph",
    "rate": "a group made too many calls to note each",
    "engine": "to note each call would slow the engine's steps",
    "memory": "a rank could not open its journal",
    "fault": "a part of whyhang failed",
}
OWN_FAULT = Gap(_WHAT, _REASONS["fault"], kind="pairing")


def pairing_gap(probes: ProbeFolder) -> Gap | None:
    """Return the gap for the journal that stopped first, if any has."""
    stops = [stop for pid in probes.pids("facts") if (stop := _stop_of(probes.facts(pid)))]
    if not stops:
        return None
    reason, steps = min(stops, key=lambda stop: stop[1])
    since = f" after step {steps:,}" if steps else ""
    return Gap(_WHAT + since, _REASONS[reason], kind="pairing")


def _stop_of(facts: Facts | None) -> tuple[str, int] | None:
    if facts is None or (facts.world_size or 1) == 1:
        return None
    return facts.journal_stop if facts.failures.keys().isdisjoint(PARTS_NEEDED) else ("fault", 0)
