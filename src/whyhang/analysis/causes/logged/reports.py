"""Reports in which torch or Horovod has compared the ranks itself."""

import re
from collections import defaultdict
from collections.abc import Iterator

from whyhang.analysis.causes.logged.facts import (
    RERUN,
    TAKE_STACKS,
    Claim,
    Log,
    duration,
    listed_ranks,
    number,
    ranks_of,
    who,
)
from whyhang.analysis.causes.machine import cite
from whyhang.model.diagnosis import Cause, Finding
from whyhang.model.evidence import Event

_SAME_CALLS = "Every rank must make the same collectives, in the same order, with the same sizes: look for a branch."


def mismatch_reports(log: Log) -> Iterator[Claim]:
    if prints := log.of("fingerprint"):
        yield _fingerprints(prints)
    elif events := log.not_after(log.of("size_mismatch", "nccl_mismatch", "model_differs"), log.time_outs):
        summary = (
            "The ranks gave one collective different sizes, or called different ones: a mismatch."
            " The rank that aborts is only the one that noticed."
        )
        if events[0].kind == "model_differs":
            summary = "DDP found that the ranks built different models, or were in different collectives: a mismatch."
        step = "TORCH_DISTRIBUTED_DEBUG=DETAIL prints each rank's call, but crashes DDP on gloo in torch 2.13."
        finding = Finding("collective_mismatch", "likely", summary, evidence=cite(events), next_steps=(RERUN, step))
        yield Claim("failed", finding)


def _fingerprints(prints: list[Event]) -> Claim:
    """Each rank names itself first, so only numbers can single one out."""
    # A rank's view of a peer's call may lack its shape, or be garbage; its view of its own, printed first, is whole.
    own = {event.quote and (event.quote.file, event.quote.line): event for event in reversed(prints)}
    calls = {event.values.get("member"): event for event in [*prints, *own.values()]}
    camps: dict[str, list[Event]] = defaultdict(list)
    for event in calls.values():
        values = event.values
        shape = f" of shape [{values['shape']}] {values.get('dtype', '')}" if "shape" in values else ""
        camps[f"{values.get('op')}{shape}" + (f" (collective {values['seq']})" if "seq" in values else "")].append(
            event
        )
    ordered = sorted(camps.items(), key=lambda camp: len(camp[1]))
    lone = len(ordered) == 2 and len(ordered[0][1]) == 1 < len(ordered[1][1])
    culprits = ranks_of(ordered[0][1]) if lone else ()
    parts = [f"{who(ranks_of(events), 'a rank').lower()} in {call}" for call, events in ordered[:4]]
    summary = f"Torch detected a mismatch between collectives: {'; '.join(parts)}."
    if not lone:
        summary += " The log cannot say which side went wrong."
    finding = Finding(
        "collective_mismatch", "likely" if lone else "proven", summary, culprits,
        ranks_of(ordered[1][1]) if lone else (), evidence=cite(prints), next_steps=(_SAME_CALLS, RERUN),
    )  # fmt: skip
    return Claim("failed", finding)


def late_rank_reports(log: Log) -> Iterator[Claim]:
    if late := log.of("desync_late"):
        ranks = listed_ranks(late[0].values.get("ranks", ""))
        joined = log.of("desync_joined")
        what = f"collective #{late[0].values['seq']}" if "seq" in late[0].values else "any collective"
        summary = f"Torch's desync report says that {who(ranks).lower()} did not join {what}."
        # Where ranks are stuck in the collective before, those that finished it are not the laggards.
        if not any(event.values.get("seq") != late[0].values.get("seq") for event in joined):
            yield _late(log, "rank_stuck", summary, ranks, [*late[:1], *joined[:1], *log.of("timeout")[:1]])
    if late := log.of("barrier_late"):
        ranks = listed_ranks(late[-1].values.get("ranks", ""))
        waited = duration((number(late[-1], "timeout_ms") or 0) / 1000)
        summary = (
            f"{who(ranks)} did not reach a monitored barrier within {waited}."
            " The others name rank 0 only because it coordinates the barrier."
        )
        yield _late(log, "rank_stuck", summary, ranks, [late[-1], *log.of("barrier_reached")[:1]])
    if stalls := log.of("horovod_missing", "horovod_ready"):
        yield _horovod(log, stalls)


def _late(log: Log, cause: Cause, summary: str, ranks: tuple[int, ...], events: list[Event]) -> Claim:
    if any(e.rank is not None and number(e, "member") not in (None, e.rank) for e in log.time_outs):
        summary, ranks = f"{summary} These numbers count within a group, and are not global ranks.", ()
    steps = (TAKE_STACKS, "If it has fewer or more batches than the others, even them out or use DDP's join().", RERUN)
    waiting = tuple(sorted(log.waiting - set(ranks)))
    return Claim("hung", Finding(cause, "likely", summary, ranks, waiting, evidence=cite(events), next_steps=steps))


def _horovod(log: Log, stalls: list[Event]) -> Claim:
    missing: set[tuple[int, ...]] = set()
    ready: set[tuple[int, ...]] = set()
    for event in stalls:
        listed = ",".join(re.findall(r"(\d+)!?:\s?\[", event.values.get("block", ""))) or event.values.get("ranks", "")
        (ready if event.kind == "horovod_ready" else missing).add(listed_ranks(listed))
    known = {rank for ranks in missing | ready for rank in ranks}
    everyone = set(range(max(log.size or 0, max(known, default=0) + 1)))
    missing |= {tuple(sorted(everyone - set(ranks))) for ranks in ready}
    absent = {rank for ranks in missing for rank in ranks}
    if absent and absent != everyone and len(missing) == 1 and (not ready or len(absent) == 1):
        summary = f"Horovod's operations are stalled: {who(absent).lower()} never submitted them (missing ranks)."
        return _late(log, "rank_stuck", summary, tuple(sorted(absent)), stalls)
    differ = len(missing) > 1 or absent == everyone
    summary = "Horovod's operations are stalled: " + (
        "the ranks submitted different tensors." if differ else "only some ranks submitted them."
    )
    cause: Cause = "collective_mismatch" if differ else "unknown"
    return Claim(
        "hung", Finding(cause, "possible", summary, evidence=cite(stalls), next_steps=(_SAME_CALLS, TAKE_STACKS))
    )
