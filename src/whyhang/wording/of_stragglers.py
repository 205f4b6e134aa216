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
_LACKS = {
    "samples": (
        "cannot tell from so few steps",
        "That takes about 10 s and 20 steps; `attach` samples for --patience.",
    ),
    "readings": ("its hosts run ahead, and neither a recorder nor a GPU reading says which device idles", ""),
    "peers": ("only some of the ranks were sampled", "Give every node one shared `--dir`."),
}


def in_words(straggler: Straggler) -> Straggler:
    many, at = len(straggler.ranks) > 1, straggler.at
    share = f"{'up to ' * (straggler.reason == 'device')}{straggler.share_of_time:.0%}"
    who = f"{name_ranks(straggler.ranks).capitalize()} {'hold' if many else 'holds'} the others up"
    subject = "They are" if many else "It is"
    place = f"in {at.place} `{at.function}`" if at else None
    parts = [place, _WITHIN.get(straggler.within), _REASONS.get(straggler.reason)]
    where = f"{subject} {', '.join(filter(None, parts))}." if any(parts) else "No one line takes that time."
    if straggler.reason == "device":
        where = "It is the device, whose clock is that much lower: see `nvidia-smi -q -d PERFORMANCE`."
    return replace(straggler, summary=f"{who} for {share} of the time. {where}")


def gap_for(lacks: str, paces: Sequence[Pace]) -> Gap:
    why, remedy = _LACKS.get(lacks) or (next((pace.failure for pace in paces if pace.failure), ""), "")
    return Gap("whether one rank slows the others down", why, remedy, "pace")
