"""The diagnosis of logs. The wait graph reads their stacks and counters; the rules here read what only logs have."""

from collections.abc import Iterator

from msgspec.structs import replace

from whyhang.analysis.causes.logged import calls, endings, failures, graph, network, reports, silence
from whyhang.analysis.causes.logged.facts import Claim, Log, number
from whyhang.analysis.causes.machine import cite, machine_findings
from whyhang.model.diagnosis import Diagnosis, Finding
from whyhang.model.evidence import Evidence

_MAX_FINDINGS = 3


def diagnose_logs(evidence: Evidence) -> Diagnosis:
    log = Log(evidence)
    machine = machine_findings(evidence)
    claims = list(_explanations(log, machine))
    best = claims[0] if claims else next(_symptoms(log), None)
    if best and not claims:
        signs = [sign.finding for sign in endings.host_signs(log) if sign != best]
        more = [line for sign in signs[:2] for line in (sign.summary, *sign.evidence[:1])]
        best = best._replace(finding=replace(best.finding, evidence=(*best.finding.evidence, *more)))
    notes = tuple(f"The job went on after {line}" for line in cite(log.of("recovered")))
    step = next((n for event in reversed(log.of("progress")) if (n := number(event, "step")) is not None), None)
    ending = endings.ended_well(log)
    if ending and not log.time_outs and (not best or best.finding in machine or best.verdict == "unknown"):
        notes += (f"It ends well at {cite([ending])[0]}", *(finding.summary for finding in machine))
        return Diagnosis("healthy", gaps=evidence.gaps, step=step, notes=notes)
    if not best and notes and log.of("progress"):
        notes += ("It advances until the log ends; a log cannot show a silent hang after that.",)
        return Diagnosis("healthy", gaps=evidence.gaps, step=step, notes=notes)
    best = best or endings.nothing_wrong(log)
    leads = [*(claim.finding for claim in claims), *machine]
    verdict = "hung" if log.time_outs else best.verdict
    return Diagnosis(verdict, _with_leads(best.finding, leads), evidence.gaps, step, notes=notes)


def _explanations(log: Log, machine: tuple[Finding, ...]) -> Iterator[Claim]:
    """In the order in which one causes another."""
    yield from (Claim("failed", f) for f in machine if f.cause == "gpu_fault" and f.confidence == "likely")
    yield from (Claim("hung", f) for f in machine if f.cause == "transport" and f.confidence == "likely")
    yield from reports.mismatch_reports(log)
    yield from failures.own_failures(log)
    yield from network.nccl_warnings(log)
    yield from network.failed_rendezvous(log)
    yield from graph.odd_stack(log)
    yield from reports.late_rank_reports(log)
    yield from graph.from_counters(log)
    yield from calls.unranked(log)
    yield from (_of_ras(f) for f in machine if f.cause not in ("gpu_fault", "transport") and f.confidence == "likely")


def _of_ras(finding: Finding) -> Claim:
    """A running job has some ranks one call behind at any moment, so a single report of that is no hang."""
    if finding.cause == "rank_stuck" and len(finding.culprit_ranks) != 1:
        return Claim("unknown", replace(finding, confidence="possible"))
    return Claim("hung", finding)


def _symptoms(log: Log) -> Iterator[Claim]:
    """What is said only where nothing explains it."""
    yield from silence.timed_out(log)
    yield from silence.stuck_watchdog(log)
    yield from network.unfinished_rendezvous(log)
    yield from graph.waiting_stacks(log)
    yield from silence.remote_error(log)
    yield from silence.lost_peer(log)
    yield from endings.never_ended(log)
    yield from endings.host_signs(log)
    yield from endings.ended_from_outside(log)
    yield from failures.unexplained_exits(log)
    yield from (Claim("unknown", finding) for finding in machine_findings(log.evidence))


def _with_leads(best: Finding, others: list[Finding]) -> tuple[Finding, ...]:
    """Lesser findings may be effects of the best, so they accuse no other rank."""
    leads = {
        other.cause: replace(other, confidence="possible")
        for other in reversed(others)
        if other.cause != best.cause and set(other.culprit_ranks) <= set(best.culprit_ranks)
    }
    return (best, *reversed(leads.values()))[:_MAX_FINDINGS]
