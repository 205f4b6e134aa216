"""Adding to a finding, whatever its cause, the errors and bad endings that came since the job's last progress."""

from collections.abc import Hashable, Iterable, Iterator, Sequence

from whyhang.analysis.live.states.endings import is_victim
from whyhang.analysis.live.states.incidents import Incident, describe, incidents_of, key_of
from whyhang.knowledge.errors import may_follow_a_death
from whyhang.knowledge.reasons import is_out_of_memory
from whyhang.model import Error, Explanation, Fact, Job

_MAX_SHOWN = 3
"""How many different incidents are described, so that a finding stays on one screen. The rest are counted."""


def with_other_incidents(job: Job, explanations: Sequence[Explanation]) -> list[Explanation]:
    """Add to the first finding each incident that it does not tell of. They accuse nobody."""
    if not explanations or job.evidence.source not in ("run", "attach"):
        return list(explanations)
    first, *others = explanations
    told = _told_by(first)
    alike: dict[Hashable, list[Incident]] = {}
    for incident in sorted(incidents_of(job), key=_gravest_first):
        is_told = incident.key in told or (incident.error is not None and _text_of(incident.error) in told)
        if not is_told and incident.came_since_progress and not _is_fallout(job, first, incident):
            alike.setdefault(incident.key, []).append(incident)

    facts = [describe(job, incidents) for incidents in list(alike.values())[:_MAX_SHOWN]]
    if len(alike) > _MAX_SHOWN:
        facts.append(Fact("more_incidents", number=len(alike) - _MAX_SHOWN))
    return [first._replace(facts=[*first.facts, *facts]), *others]


def _told_by(explanation: Explanation) -> set[Hashable]:
    """Return the keys and the texts of the incidents that a finding already names."""
    told: set[Hashable] = set()
    for fact in _with_parts(explanation.facts):
        if fact.error:
            told.update([key_of(fact.error), _text_of(fact.error)])
        for state in fact.states:
            if state.process and state.process.state == "exited":
                told.add(Incident(state.process, state.process.fatal_error).key)
    return told


def _text_of(error: Error) -> Hashable:
    """Return what stays the same of an error that is seen at two places, as when it is raised again."""
    return error.type, error.message


def _with_parts(facts: Iterable[Fact]) -> Iterator[Fact]:
    for fact in facts:
        yield fact
        yield from _with_parts(fact.parts)


def _is_fallout(job: Job, explanation: Explanation, incident: Incident) -> bool:
    """Whether an incident is only part of the ending that the finding is about."""
    process = incident.process
    is_over = job.evidence.ending is not None and not job.evidence.ending.stopped_by_whyhang
    if is_over and incident.error and may_follow_a_death(incident.error):
        return True
    is_fatal = incident.error is not None and incident.error.fate == "fatal"
    if not is_fatal and not incident.has_ended_its_process:
        return False
    if process.rank is not None:
        return is_over or is_victim(process) or process.rank in explanation.finding.culprit_ranks
    # A parent knows only the status of a rank that left no word, so such a child may be a rank that has died.
    if incident.error or job.rank_of(process) is not None:
        return False
    return is_over or explanation.finding.cause == "rank_died"


def _gravest_first(incident: Incident) -> tuple[bool, bool, float]:
    error = incident.error
    lacked_memory = error is not None and is_out_of_memory(error)
    was_handled = error is not None and error.fate == "caught"
    return not lacked_memory, was_handled, incident.before_stall_s or 0
