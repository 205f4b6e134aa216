"""`whyhang attach --slurm` and `--ray`: one agent on each node, and one verdict from all that they saw."""

from msgspec.structs import replace

from whyhang.cluster.launching import module_command
from whyhang.cluster.membership import node_ranks_of, of_one_job
from whyhang.cluster.merge import merge, with_unseen_ranks
from whyhang.cluster.schedulers import Scheduler, on_every_node
from whyhang.cluster.summary import Summaries
from whyhang.diagnosing import diagnose
from whyhang.model import Diagnosis, Evidence, Gap, InputError

_GLANCE_S = 3.0
_MARGIN_S = 90.0
_WORST_FIRST = ("hung", "failed", "unknown", "slow", "healthy")

Captures = list[Evidence]
"""Of one launcher on one node: the last but one, and the last."""


def examine_nodes(scheduler: Scheduler, patience_s: float) -> tuple[Evidence, Diagnosis]:
    """A glance is enough for a proof, or to see training. Anything else is watched for the whole patience."""
    for watch_s in (_GLANCE_S, patience_s) if patience_s > 2 * _GLANCE_S else (patience_s,):
        parts, gaps = _gather(scheduler, watch_s, patience_s)
        looks = [_judge(job, gaps) for job in _jobs_among(parts)]
        looks.sort(key=lambda assessment: _WORST_FIRST.index(assessment[1].verdict))
        evidence, diagnosis, repeated = looks[0]
        if diagnosis.verdict == "healthy" or (diagnosis.verdict == "hung" and repeated):
            break
    if looks[1:]:
        note = f"There are {len(looks)} separate jobs in {scheduler.label}; this is the one that is worst off."
        diagnosis = replace(diagnosis, notes=(note, *diagnosis.notes))
    return evidence, diagnosis


def _gather(scheduler: Scheduler, watch_s: float, patience_s: float) -> tuple[list[Captures], list[Gap]]:
    agent = [*module_command("whyhang.supervise.agent"), scheduler.target, str(watch_s), str(patience_s)]
    output, summaries = on_every_node(scheduler, agent, watch_s + _MARGIN_S), Summaries()
    list(summaries.tap([output.printed]))
    printed, gaps = summaries.read()
    if not printed:
        lacks_us = "whyhang" in output.complaint or "execve" in output.complaint
        remedy = " whyhang must be installed on every node, as it is here." if lacks_us else ""
        raise InputError(f"Cannot look at {scheduler.label}: {output.complaint.rstrip('.') or 'no answer'}.{remedy}")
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


def _jobs_among(parts: list[Captures]) -> list[list[Captures]]:
    all_node_ranks = {place: node_ranks_of(part[-1]) for place, part in enumerate(parts)}
    jobs = []
    for first in sorted(
        all_node_ranks, key=lambda place: (not all_node_ranks[place].meets, all_node_ranks[place].members[:1])
    ):
        if first in all_node_ranks:
            others = of_one_job(all_node_ranks.pop(first), all_node_ranks)
            jobs.append([parts[place] for place in (first, *others)])
            all_node_ranks = {place: node_ranks for place, node_ranks in all_node_ranks.items() if place not in others}
    return jobs


def _judge(job: list[Captures], gaps: list[Gap]) -> tuple[Evidence, Diagnosis, bool]:
    """With whether the captures before gave the same answer."""
    before, evidence = (_whole([part[which] for part in job], gaps) for which in (0, -1))
    diagnosis = diagnose(evidence)
    return evidence, diagnosis, all(part[1:] for part in job) and diagnose(before).gist == diagnosis.gist


def _whole(nodes: list[Evidence], gaps: list[Gap]) -> Evidence:
    evidence = merge(nodes)
    stall = evidence.stall if all(node.stall for node in nodes) else None
    evidence = replace(evidence, stall=stall, gaps=(*gaps, *evidence.gaps), peers=None)
    return with_unseen_ranks(evidence, "See whether their node is up.") if node_ranks_of(evidence).meets else evidence
