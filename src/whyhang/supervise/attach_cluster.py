"""`whyhang attach --slurm` and `--ray`: one agent on each node, and one verdict from all that they saw."""

import logging
from typing import NamedTuple

from msgspec.structs import replace

from whyhang.cluster.launching import module_command
from whyhang.cluster.membership import node_ranks_of, of_one_job
from whyhang.cluster.merge import merge, with_unseen_ranks
from whyhang.cluster.schedulers import Scheduler, on_every_node
from whyhang.cluster.summary import Summaries
from whyhang.diagnosing import diagnose
from whyhang.model import Diagnosis, Evidence, Gap, InputError

logger = logging.getLogger(__name__)

_SHORT_WATCH_S = 3.0
"""How long the first round watches. That is enough for a proof, or to see training."""
_MARGIN_S = 90.0
"""How much longer than its watch a round may take, the scheduler's start of the agents included."""
_WORST_FIRST = ("hung", "failed", "unknown", "slow", "healthy")

Captures = list[Evidence]
"""The last two captures of one launcher on one node, in order."""


class _JobAnswer(NamedTuple):
    evidence: Evidence
    diagnosis: Diagnosis
    is_confirmed: bool
    """The captures before the last gave the same answer."""


def examine_nodes(scheduler: Scheduler, patience_s: float) -> tuple[Evidence, Diagnosis]:
    """Diagnose the job that is worst off. If a short watch gives no sure answer, watch for the whole patience."""
    rounds_s = [patience_s]
    if patience_s > 2 * _SHORT_WATCH_S:
        rounds_s.insert(0, _SHORT_WATCH_S)
    for watch_s in rounds_s:
        parts, gaps = _gather(scheduler, watch_s, patience_s)
        answers = [_diagnose_job(job, gaps) for job in _group_by_job(parts)]
        worst = min(answers, key=lambda answer: _WORST_FIRST.index(answer.diagnosis.verdict))
        verdict = worst.diagnosis.verdict
        logger.debug("Watched %d jobs for %g s: %s; confirmed: %s", len(answers), watch_s, verdict, worst.is_confirmed)
        if verdict == "healthy" or (verdict == "hung" and worst.is_confirmed):
            break
    diagnosis = worst.diagnosis
    if len(answers) > 1:
        note = f"There are {len(answers)} separate jobs in {scheduler.label}; this is the one that is worst off."
        diagnosis = replace(diagnosis, notes=(note, *diagnosis.notes))
    return worst.evidence, diagnosis


def _gather(scheduler: Scheduler, watch_s: float, patience_s: float) -> tuple[list[Captures], list[Gap]]:
    """Run an agent on every node, and return what they captured and what could not be seen."""
    agent = [*module_command("whyhang.supervise.agent"), scheduler.target, str(watch_s), str(patience_s)]
    output = on_every_node(scheduler, agent, watch_s + _MARGIN_S)
    summaries = Summaries()
    list(summaries.tap([output.printed]))
    printed, gaps = summaries.read()
    if not printed:
        lacks_whyhang = "whyhang" in output.complaint or "execve" in output.complaint
        remedy = " whyhang must be installed on every node, as it is here." if lacks_whyhang else ""
        why = output.complaint.rstrip(".") or "no answer"
        raise InputError(f"Cannot look at {scheduler.label}: {why}.{remedy}")

    parts: dict[str | None, Captures] = {}
    for evidence in printed:
        if evidence.processes:
            parts.setdefault(evidence.node, []).append(evidence)
    if not parts:
        raise InputError(f"No PyTorch training process of yours is running in {scheduler.label}.")
    hosts = {machine.host for evidence in printed for machine in evidence.machines}
    if scheduler.nodes and len(hosts) < scheduler.nodes and output.complaint:
        gaps.append(Gap(f"{scheduler.nodes - len(hosts)} of the job's {scheduler.nodes} nodes", output.complaint))
    return list(parts.values()), gaps


def _group_by_job(parts: list[Captures]) -> list[list[Captures]]:
    """Group the launchers whose ranks share a process group."""
    ungrouped = {index: node_ranks_of(part[-1]) for index, part in enumerate(parts)}

    def precedence(index: int) -> tuple[bool, tuple[int, ...]]:
        ranks_are_guessed = not ungrouped[index].meets
        lowest_rank = ungrouped[index].members[:1]
        return ranks_are_guessed, lowest_rank

    jobs = []
    for first in sorted(ungrouped, key=precedence):
        if first not in ungrouped:
            continue
        first_ranks = ungrouped.pop(first)
        others = of_one_job(first_ranks, ungrouped)
        jobs.append([parts[index] for index in (first, *others)])
        for index in others:
            del ungrouped[index]
    return jobs


def _diagnose_job(job: list[Captures], gaps: list[Gap]) -> _JobAnswer:
    before = _merge_nodes([part[0] for part in job], gaps)
    evidence = _merge_nodes([part[-1] for part in job], gaps)
    diagnosis = diagnose(evidence)
    all_have_two = all(len(part) > 1 for part in job)
    is_confirmed = all_have_two and diagnose(before).gist == diagnosis.gist
    return _JobAnswer(evidence, diagnosis, is_confirmed)


def _merge_nodes(nodes: list[Evidence], gaps: list[Gap]) -> Evidence:
    """Merge one capture of each node. The job has stalled only if every node has."""
    evidence = merge(nodes)
    stall = evidence.stall if all(node.stall for node in nodes) else None
    evidence = replace(evidence, stall=stall, gaps=(*gaps, *evidence.gaps), peers=None)
    if node_ranks_of(evidence).meets:
        return with_unseen_ranks(evidence, "See whether their node is up.")
    return evidence
