"""The state of a job in Prometheus's text format. Every name here is promised to later releases."""

import typing
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from whyhang.model import Diagnosis, Straggler, Verdict

_MAX_RANKS = 64


class Gauges(NamedTuple):
    diagnosis: Diagnosis
    stragglers: Sequence[Straggler]
    quiet_for_s: float
    running: bool
    time: float


def render_metrics(gauges: Gauges, run: str, supervisor: str) -> bytes:
    """A run id can come again, and of equal series in two files node_exporter 1.5 serves only the first.

    So each series also names its supervisor, which is new at every launch. Both name files, and need no escapes.
    """
    return "".join(f"{line}\n" for line in _lines(gauges, f'run="{run}",supervisor="{supervisor}"')).encode()


def _lines(gauges: Gauges, whose: str) -> Iterator[str]:
    diagnosis = gauges.diagnosis
    culprits = [rank for finding in diagnosis.findings[:1] for rank in finding.culprit_ranks][:_MAX_RANKS]
    shares = [(rank, one.share_of_time) for one in gauges.stragglers for rank in one.ranks][:_MAX_RANKS]
    families: list[tuple[str, str, list[tuple[str, float]]]] = [
        ("verdict", "1 for the verdict that stands, and 0 for the others.",
         [(f',verdict="{one}"', one == diagnosis.verdict) for one in typing.get_args(Verdict)]),
        ("seconds_since_progress", "Since any rank advanced.", [("", gauges.quiet_for_s)]),
        ("culprit_rank", "1 for each rank that the best finding names.", [(f',rank="{r}"', 1) for r in culprits]),
        ("straggler_time_ratio", "The share of time for which a rank holds the others up.",
         [(f',rank="{rank}"', share) for rank, share in shares]),
        ("running", "0 once the command has ended.", [("", gauges.running)]),
        ("updated_timestamp_seconds", "When this was written.", [("", gauges.time)]),
    ]  # fmt: skip
    for name, meaning, samples in families:
        yield from (f"# HELP whyhang_{name} {meaning}", f"# TYPE whyhang_{name} gauge")
        yield from (f"whyhang_{name}{{{whose}{labels}}} {round(float(value), 2)}" for labels, value in samples)
