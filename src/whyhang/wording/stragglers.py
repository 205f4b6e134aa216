"""The words for a rank that slows a job down, and for not being able to tell."""

from collections.abc import Sequence

from msgspec.structs import replace

from whyhang.model import Gap, Pace, Straggler
from whyhang.model.ranks import name_ranks

_WITHIN = {"worker": "in a loader worker", "thread": "in a thread that it waits for", "child": "in a child process"}
_REASONS = {
    "loader": "waiting for its loader",
    "thread": "waiting for another thread",
    "child": "waiting for a child process",
    "io": "waiting for I/O",
    "gc": "collecting garbage",
    "core": "waiting for a CPU core",
}


def describe_straggler(straggler: Straggler) -> Straggler:
    """Return the straggler with its summary."""
    who = name_ranks(straggler.ranks).capitalize()
    verb = "hold" if len(straggler.ranks) > 1 else "holds"
    share = f"{straggler.share_of_time:.0%}"
    if straggler.reason == "device":
        share = f"up to {share}"
    return replace(straggler, summary=f"{who} {verb} the others up for {share} of the time. {_where(straggler)}")


def _where(straggler: Straggler) -> str:
    if straggler.reason == "device":
        return "It is the device, whose clock is that much lower: see `nvidia-smi -q -d PERFORMANCE`."
    parts = []
    if straggler.at:
        parts.append(f"in {straggler.at.place} `{straggler.at.function}`")
    if straggler.within in _WITHIN:
        parts.append(_WITHIN[straggler.within])
    if straggler.reason in _REASONS:
        parts.append(_REASONS[straggler.reason])
    if not parts:
        return "No one line takes that time."
    subject = "They are" if len(straggler.ranks) > 1 else "It is"
    return f"{subject} {', '.join(parts)}."


def gap_for(lacks: str, paces: Sequence[Pace]) -> Gap:
    """Return the gap that says why the ranks could not be compared. `lacks` is that of the `Comparison`."""
    remedy = ""
    if lacks == "samples":
        why = "cannot tell from so few steps"
        remedy = "That takes about 10 s and 20 steps; `attach` samples for --patience."
    elif lacks == "readings":
        why = "its hosts run ahead, and neither a recorder nor a GPU reading says which device idles"
    elif lacks == "peers":
        why = "only some of the ranks were sampled"
        remedy = "Give every node one shared `--dir`."
    else:
        why = next((pace.failure for pace in paces if pace.failure), "")
    return Gap(what="whether one rank slows the others down", why=why, remedy=remedy, kind="pace")
