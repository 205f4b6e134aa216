"""From the bottoms of the wait graph to findings, the best first."""

from collections.abc import Hashable

from msgspec.structs import replace

from whyhang.analysis.causes import words
from whyhang.analysis.causes.absence import are_dying_victims, are_victims, explain_absence, fatal_error, is_victim
from whyhang.analysis.causes.apart import lately_moving
from whyhang.analysis.causes.errors import blame_errors
from whyhang.analysis.causes.groups import explain_operations
from whyhang.analysis.causes.machine import machine_findings
from whyhang.analysis.causes.streams import explain_idle, still_running
from whyhang.analysis.causes.threads import explain_threads
from whyhang.analysis.failure import explain_failure, timed_out
from whyhang.analysis.graph import Bottom, Graph
from whyhang.analysis.stacks import own_code
from whyhang.model.diagnosis import CONFIDENCES, Finding
from whyhang.model.ranks import name_ranks

MAX_FINDINGS = 4
_ABSENT = frozenset({"exited", "stopped", "silent", "unseen"})


def find(graph: Graph, idle_enough_s: float | None = None) -> tuple[Finding, ...]:
    """With `idle_enough_s`, a bottom that has worked more recently than that is described as working."""
    if idle_enough_s is None and _is_being_torn_down(graph):
        return _with_machine_findings(graph, [explain_failure(graph.job)])
    alike: dict[Hashable, list[Bottom]] = {}
    for bottom in [bottom for bottom in graph.bottoms if not are_dying_victims(bottom)] or graph.bottoms:
        alike.setdefault(_likeness(bottom), []).append(bottom)
    causes = [bottoms for bottoms in alike.values() if not are_victims(graph.job, bottoms[0])]
    ranked = sorted(causes or alike.values(), key=_weakness)[: 4 * MAX_FINDINGS]
    findings = []
    for bottoms in ranked:
        idle = graph.idle_for(node for bottom in bottoms[:8] for node in bottom.path)
        working = idle_enough_s is not None and idle is not None and idle < idle_enough_s
        finding = _explain(graph, bottoms, working)
        # What nobody is seen to wait for, or what may itself be waiting for the others, is only a lead.
        is_lead = _weakness(bottoms)[1:3] > _weakness(ranked[0])[1:3] and not bottoms[0].proven
        findings.append(
            (working != (idle_enough_s is not None), replace(finding, confidence="possible") if is_lead else finding)
        )
    findings.sort(key=lambda pair: (pair[0], CONFIDENCES.index(pair[1].confidence)))
    return _with_machine_findings(graph, [finding for _, finding in findings])[:MAX_FINDINGS]


def _is_being_torn_down(graph: Graph) -> bool:
    """The capture came after a time-out: every rank has failed or ended, and what is left is not stuck for good."""
    job, ranks, stall = graph.job, graph.job.ranks.values(), graph.job.evidence.stall
    if stall is None or not any(map(fatal_error, ranks)) or any(bottom.proven for bottom in graph.bottoms):
        return False
    is_over = all(rank.state == "exited" or fatal_error(rank) for rank in ranks)
    return is_over and timed_out(job.evidence) and (graph.idle_for() or 0) < stall.patience_s


def _likeness(bottom: Bottom) -> Hashable:
    node = bottom.nodes[0]
    if node.kind == "unseen":
        return node.kind
    if node.kind in _ABSENT:
        gone = node.process
        return node.kind, gone and (gone.exit and gone.exit.status, gone.finished, is_victim(gone))
    if node.operation and not node.targets:
        return node.operation.op in ("send", "recv"), bool(node.operation.finished_by)
    if bottom.operations:
        return id(bottom)
    return tuple((node.kind, own_code(node.stack)[:1]) for node in (bottom.path[0], *bottom.nodes))


def _weakness(bottoms: list[Bottom]) -> tuple[bool, bool, bool, int]:
    waiters = max(len(bottom.waiters) for bottom in bottoms)
    is_vague = all(node.kind in ("poll", "store", "unseen") for node in bottoms[0].nodes)
    return not bottoms[0].proven, waiters == 0, is_vague, -waiters


def _explain(graph: Graph, bottoms: list[Bottom], working: bool) -> Finding:
    job, first = graph.job, bottoms[0]
    waiters = list(dict.fromkeys(waiter for bottom in bottoms for waiter in bottom.waiters))
    bottom = Bottom(first.nodes, first.path, waiters, all(other.proven for other in bottoms))
    if first.nodes[0].kind in _ABSENT:
        bottom.nodes = [other.nodes[0] for other in bottoms]
        return blame_errors(job, bottom, explain_absence(job, bottom))
    if first.operations and not first.nodes[0].targets:
        bottom.nodes = [other.nodes[0] for other in bottoms]
        finding = explain_operations(job, bottom)
        return still_running(finding) if working and finding.cause == "transport" else finding
    if job.evidence.source == "dumps" and not first.operations and not first.nodes[0].stack:
        bottom.nodes = [other.nodes[0] for other in bottoms]
        return explain_idle(job, bottom)
    if first.threads or not first.operations:
        finding = explain_threads(graph, bottom, working)
        ranks = words.ranks_of(node for other in bottoms for node in (*other.nodes, *other.path[:1]))
    elif working:
        return lately_moving(job, bottom)
    else:
        finding = explain_operations(job, bottom)
        ranks = words.ranks_of(w for b in bottoms for n in b.operations if n.operation for w in n.operation.waiters)
    others = sorted(set(ranks) - set(finding.culprit_ranks)) if bottoms[1:] and finding.culprit_ranks else []
    if others:
        one, everyone = f"{words.sentence(name_ranks(finding.culprit_ranks))} is ", [*finding.culprit_ranks, *others]
        finding = replace(
            finding,
            summary=finding.summary.replace(one, f"{words.sentence(words.verb(everyone, 'is', 'are'))} ", 1)
            if working and finding.summary.startswith(one)
            else f"{finding.summary} The same holds for {name_ranks(others)}.",
            culprit_ranks=tuple(sorted({*finding.culprit_ranks, *others})),
            waiting_ranks=tuple(sorted(set(finding.waiting_ranks) - set(others))),
        )
    if working and len(finding.culprit_ranks) == job.world_size > 1:
        return replace(finding, culprit_ranks=())  # Nobody waits for anybody.
    return finding if working else blame_errors(job, bottom, finding)


def _with_machine_findings(graph: Graph, findings: list[Finding]) -> tuple[Finding, ...]:
    """A fault of the machine comes first where the graph has no better answer than "nothing moves"."""
    evidence = graph.job.evidence
    if not evidence.live or not findings:
        return tuple(findings)
    faults, first = machine_findings(evidence), findings[0]
    if first.cause in ("transport", "gpu_fault"):
        checks = [c for machine in evidence.machines for c in machine.checks if c.status in ("problem", "warning")]
        checks = list({check.id: check for check in checks}.values())[:3]
        findings[0] = replace(
            first,
            evidence=(*first.evidence, *(check.finding for check in checks)),
            next_steps=(*(check.remedy for check in checks if check.remedy), *first.next_steps),
        )
    if first.cause in ("transport", "gpu_fault", "unknown"):
        return tuple(sorted((*faults, *findings), key=lambda finding: CONFIDENCES.index(finding.confidence)))
    news = (f for f in faults if f.cause in ("transport", "gpu_fault") or f.culprit_ranks != first.culprit_ranks)
    return (*findings, *(replace(fault, confidence="possible") for fault in news))
