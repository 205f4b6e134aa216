"""From suspects to culprits: who is named, how sure that is, and which finding comes first."""

from collections.abc import Sequence

from msgspec.structs import replace

from whyhang.analysis.causes.clues import Clue
from whyhang.knowledge.signs import DEPTH, OF_THE_MACHINE, SYMPTOMS
from whyhang.model import Confidence, Explanation, Finding
from whyhang.model.diagnosis import CONFIDENCES

MAX_FINDINGS = 4
_OPEN_ENDED = {"rank_died": DEPTH["died"], **dict.fromkeys(("transport", "gpu_fault", "unknown"), len(DEPTH))}
"""A wait of one of these causes may follow from a sign that stands above that depth."""


def blame(waits: Sequence[Clue], signs: Sequence[Clue]) -> list[Explanation]:
    """`waits` name the waits that are going on, the weightiest first. `signs` name what is over, the deepest first."""
    ranked = sorted(waits, key=lambda clue: (clue.is_aside, _level(clue)))
    best = ranked[0] if ranked else signs[0]
    if ranked and best.cause in _OPEN_ENDED:
        deeper = [clue for clue in signs if DEPTH[clue.sign] < _OPEN_ENDED[best.cause]]
        best = min([*(c for c in deeper if c.sign not in SYMPTOMS or c.sign in OF_THE_MACHINE), best], key=_level)
    best = next((clue._replace(is_lead=True) for clue in signs if _singles_out(clue, best)), best)
    # The other signs may be effects of the best, so they accuse no other rank, unless they are of its machine.
    leads = {
        (clue.cause, clue.sign in OF_THE_MACHINE and tuple(clue.suspects)): clue
        for clue in reversed(signs)
        if (clue.cause != best.cause and set(clue.suspects) <= set(best.suspects))
        or (ranked and clue.facts is not best.facts and clue.sign in OF_THE_MACHINE and _is_news(clue, best))
    }
    floor = _level(best) if best.sign else 0
    others = [_explanation(clue, max(_level(clue), floor)) for clue in ranked if clue is not best]
    others += (_explanation(clue, CONFIDENCES.index("possible")) for clue in reversed(leads.values()))
    return [_explanation(best, _level(best)), *others][:MAX_FINDINGS]


def _singles_out(sign: Clue, wait: Clue) -> bool:
    """NCCL's launch counts tell one rank from the rest, where all hosts wait alike.

    Of two ranks, the other may as well have made a call too many.
    """
    if sign.sign != "ras_behind" or len(sign.suspects) != 1 or wait.sign or CONFIDENCES[_level(wait)] != "possible":
        return False
    alike = set(wait.suspects or wait.involved)
    return len(alike) > 2 and sign.suspects[0] in alike


def _is_news(clue: Clue, best: Clue) -> bool:
    return clue.cause in ("transport", "gpu_fault") or tuple(clue.suspects) != tuple(best.suspects)


def _level(clue: Clue) -> int:
    confidence: Confidence = "likely"
    if clue.basis == "inferred" or clue.is_lead:
        confidence = "possible"
    elif clue.basis == "observed" and clue.proven:
        confidence = "proven"
    return CONFIDENCES.index(confidence)


def _explanation(clue: Clue, level: int) -> Explanation:
    culprits = tuple(sorted(set(clue.suspects)))
    waiting = tuple(sorted(set(clue.involved) - set(culprits)))
    finding = Finding(clue.cause, CONFIDENCES[level], "", culprits, waiting, clue.went_wrong_at, clue.stuck_at)
    return Explanation(replace(finding, divergence=clue.divergence), clue.facts, clue.branch)
