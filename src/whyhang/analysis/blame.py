"""From suspects to culprits: who is named, how sure that is, and which finding comes first."""

from collections.abc import Sequence

from msgspec.structs import replace

from whyhang.analysis.live.causes.candidates import Candidate
from whyhang.knowledge.signs import DEPTH, OF_THE_MACHINE, SYMPTOMS
from whyhang.model import Confidence, Explanation, Finding
from whyhang.model.diagnosis import CONFIDENCES

MAX_FINDINGS = 4
_OPEN_ENDED = {"rank_died": DEPTH["died"], **dict.fromkeys(("transport", "gpu_fault", "unknown"), len(DEPTH))}
"""A wait of one of these causes may follow from a sign that stands above that depth."""


def blame(waits: Sequence[Candidate], failure_signals: Sequence[Candidate]) -> list[Explanation]:
    """`waits` name the waits that are going on, the weightiest first. `signs` name what is over, the deepest first."""
    ranked = sorted(waits, key=lambda candidate: (candidate.is_aside, _level(candidate)))
    best = ranked[0] if ranked else failure_signals[0]
    if ranked and best.cause in _OPEN_ENDED:
        deeper = [
            candidate for candidate in failure_signals if DEPTH[candidate.failure_signal] < _OPEN_ENDED[best.cause]
        ]
        best = min(
            [*(c for c in deeper if c.failure_signal not in SYMPTOMS or c.failure_signal in OF_THE_MACHINE), best],
            key=_level,
        )
    best = next(
        (candidate._replace(is_lead=True) for candidate in failure_signals if _singles_out(candidate, best)), best
    )
    # The other signs may be effects of the best, so they accuse no other rank, unless they are of its machine.
    leads = {
        (candidate.cause, candidate.failure_signal in OF_THE_MACHINE and tuple(candidate.suspects)): candidate
        for candidate in reversed(failure_signals)
        if (candidate.cause != best.cause and set(candidate.suspects) <= set(best.suspects))
        or (
            ranked
            and candidate.facts is not best.facts
            and candidate.failure_signal in OF_THE_MACHINE
            and _is_news(candidate, best)
        )
    }
    floor = _level(best) if best.failure_signal else 0
    others = [_explanation(candidate, max(_level(candidate), floor)) for candidate in ranked if candidate is not best]
    others += (_explanation(candidate, CONFIDENCES.index("possible")) for candidate in reversed(leads.values()))
    return [_explanation(best, _level(best)), *others][:MAX_FINDINGS]


def _singles_out(failure_signal: Candidate, wait: Candidate) -> bool:
    """NCCL's launch counts tell one rank from the rest, where all hosts wait alike.

    Of two ranks, the other may as well have made a call too many.
    """
    if (
        failure_signal.failure_signal != "ras_behind"
        or len(failure_signal.suspects) != 1
        or wait.failure_signal
        or CONFIDENCES[_level(wait)] != "possible"
    ):
        return False
    alike = set(wait.suspects or wait.involved)
    return len(alike) > 2 and failure_signal.suspects[0] in alike


def _is_news(candidate: Candidate, best: Candidate) -> bool:
    return candidate.cause in ("transport", "gpu_fault") or tuple(candidate.suspects) != tuple(best.suspects)


def _level(candidate: Candidate) -> int:
    confidence: Confidence = "likely"
    if candidate.basis == "inferred" or candidate.is_lead:
        confidence = "possible"
    elif candidate.basis == "observed" and candidate.proven:
        confidence = "proven"
    return CONFIDENCES.index(confidence)


def _explanation(candidate: Candidate, level: int) -> Explanation:
    culprits = tuple(sorted(set(candidate.suspects)))
    waiting = tuple(sorted(set(candidate.involved) - set(culprits)))
    finding = Finding(
        candidate.cause, CONFIDENCES[level], "", culprits, waiting, candidate.went_wrong_at, candidate.stuck_at
    )
    return Explanation(replace(finding, divergence=candidate.divergence), candidate.facts, candidate.branch)
