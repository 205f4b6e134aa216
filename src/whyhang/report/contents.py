"""What a report to share says, in whichever format. Every string in it has been cleaned."""

import importlib.metadata
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import networkx
from msgspec.structs import replace

from whyhang.model import Check, DescribedGroup, Diagnosis, Evidence, Finding, Gap, Gpu, Record
from whyhang.model.quantities import duration, some, span
from whyhang.model.ranks import name_ranks
from whyhang.model.secrets import allowed_environment
from whyhang.report.folding import Fold, Folder
from whyhang.report.privacy import clean_all, make_cleaner
from whyhang.report.timeline import Timeline, build_timeline
from whyhang.report.waiting import Waiting, build_waiting

_MAX_FINDINGS = 5
_MAX_GROUPS = 10
_MAX_ITEMS = 20
_MAX_ROWS = 80
_OF_THE_LAUNCH = re.compile(
    r"\w*RANK|\w*WORLD_SIZE|MASTER_\w+|(?:SLURM|TORCHELASTIC|PET|PMI)_\w+|\w+_(?:FILE|RAS_ADDR)"
)
_TITLES = {
    "gpu_fault": "GPU fault",
    "unknown": "Cause unknown",
    "dataloader": "DataLoader",
    "blocked_io": "Blocked I/O",
}
_SOURCES = {"run": "whyhang run", "attach": "whyhang attach", "dumps": "Flight Recorder dumps", "logs": "logs"}


class Place(Record, frozen=True):
    title: str
    where: str
    line: int
    source: tuple[tuple[int, str], ...]


class Account(Record, frozen=True):
    """A finding, in words."""

    title: str
    confidence: str
    summary: str
    ranks: str
    places: tuple[Place, ...]
    evidence: tuple[str, ...]
    next_steps: tuple[str, ...]


class Contents(Record, frozen=True):
    verdict: str
    headline: str
    findings: tuple[Account, ...]
    state_groups: tuple[DescribedGroup, ...]
    more_state_groups: int
    timeline: Timeline | None
    stacks: Sequence[Fold]
    more_stacks: int
    errors: Sequence[Fold]
    more_errors: int
    notes: Sequence[str]
    gaps: Sequence[Gap]
    checks: Sequence[Check]
    environment: Sequence[tuple[str, str]]
    stragglers: Sequence[str]
    waiting: Waiting | None


def gather(evidence: Evidence, diagnosis: Diagnosis) -> Contents:
    best = diagnosis.findings[0] if diagnosis.findings else None
    culprits = best.culprit_ranks if best else ()
    folder = Folder(evidence, culprits)
    state_groups = _chief_groups(diagnosis.state_groups)
    recoveries = [f"Recovered after {duration(r.quiet_for_s)}: {r.summary}" for r in diagnosis.recoveries[-5:]]
    contents = Contents(
        diagnosis.verdict,
        verdict_word(diagnosis) + ("" if diagnosis.verdict == "healthy" else headline_of(diagnosis)),
        tuple(map(account_of, diagnosis.findings[:_MAX_FINDINGS])),
        state_groups,
        len(diagnosis.state_groups) - len(state_groups),
        build_timeline(evidence, best.divergence if best else None, culprits),
        *folder.stacks(),
        *folder.errors(),
        _capped([*diagnosis.notes, *recoveries], 2 * _MAX_ITEMS),
        diagnosis.gaps[:_MAX_ITEMS],
        list(_checks(evidence))[:_MAX_ITEMS],
        list(_environment(evidence))[:_MAX_ROWS],
        [straggler.summary for straggler in diagnosis.stragglers],
        build_waiting(evidence.paces, diagnosis.stragglers),
    )
    return replace(clean_all(contents, make_cleaner(evidence)), verdict=diagnosis.verdict)


def verdict_word(diagnosis: Diagnosis) -> str:
    return "Cannot tell" if diagnosis.verdict == "unknown" else diagnosis.verdict.capitalize()


def headline_of(diagnosis: Diagnosis, watched: bool = False) -> str:
    """What follows the verdict. `watched` says that the stall began before we looked."""
    quiet = diagnosis.quiet_for_s if diagnosis.verdict != "healthy" else None
    step = f" at step {diagnosis.step:,}" if diagnosis.step else ""
    return step + (f", {'watched' if watched else 'quiet'} for {duration(quiet)}" if quiet else "")


def _capped(items: Sequence[str], most: int = _MAX_ITEMS) -> tuple[str, ...]:
    return tuple(items) if len(items) <= most else (*items[:most], f"And {len(items) - most:,} more.")


def account_of(finding: Finding) -> Account:
    frames = {"Went wrong at": finding.went_wrong_at}
    if finding.stuck_at != finding.went_wrong_at:
        frames["Stuck at"] = finding.stuck_at
    places: list[Place] = []
    for title, frame in frames.items():
        if frame:
            source = () if places else finding.source[:_MAX_ITEMS]
            places.append(Place(title, f"{frame.place}, in {frame.function}", frame.line, source))
    ranks = {"Held up by": finding.culprit_ranks, "Waiting:": finding.waiting_ranks}
    return Account(
        _TITLES.get(finding.cause, finding.cause.replace("_", " ").capitalize()),
        finding.confidence,
        finding.summary,
        " ".join(f"{label} {name_ranks(who)}." for label, who in ranks.items() if who),
        tuple(places),
        _capped(finding.evidence),
        _capped(finding.next_steps),
    )


def _chief_groups(state_groups: Sequence[DescribedGroup]) -> tuple[DescribedGroup, ...]:
    """The bottom of the graph and the largest of the rest, with every waiter before what it waits for."""
    by_weight = sorted(
        range(len(state_groups)), key=lambda n: (not state_groups[n].is_root_cause, -len(state_groups[n].ranks))
    )
    kept = sorted(by_weight[:_MAX_GROUPS], key=lambda n: (not state_groups[n].is_root_cause, n))
    edges: dict[int, Iterable[int]] = {n: [m for m in state_groups[n].waits_for if m in kept] for n in kept}
    order: list[int] = list(networkx.dfs_postorder_nodes(networkx.from_dict_of_lists(edges, networkx.DiGraph)))[::-1]
    return tuple(replace(state_groups[n], ranks=(), waits_for=tuple(map(order.index, edges[n]))) for n in order)


def _checks(evidence: Evidence) -> Iterator[Check]:
    hosts = defaultdict(list)
    for machine in evidence.machines:
        for check in machine.checks:
            hosts[check].append(machine.host or "a node")
    for check in sorted(hosts, key=lambda check: (check.status != "problem", check.status == "ok", -len(hosts[check]))):
        everywhere = len(hosts[check]) == len(evidence.machines)
        yield check if everywhere else replace(check, finding=f"On {some(hosts[check])}: {check.finding}")


def _merged(tables: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Each name with its values. Who has which is in the diagnosis's notes, where it matters."""
    values = defaultdict(list)
    for name, value in sorted({item for table in tables for item in table.items()}):
        values[name].append(value)
    return {name: some(found, separator=" / ") for name, found in values.items()}


def _gpu_load(gpus: Sequence[Gpu]) -> str:
    spans = {"% utilised": span(gpu.utilisation_percent for gpu in gpus), " W": span(gpu.power_w for gpu in gpus)}
    return "".join(f", {text}{unit}" for unit, text in spans.items() if text)


def _environment(evidence: Evidence) -> Iterator[tuple[str, str]]:
    processes, machines = evidence.processes, evidence.machines
    if evidence.command:
        yield "Command", " ".join(word if word == "<hidden>" else shlex.quote(word) for word in evidence.command)
    if ranks := {process.rank for process in processes if process.rank is not None}:
        size = max(process.world_size or 0 for process in processes)
        nodes = len({process.host for process in processes if process.host})
        seen = f"{len(ranks):,}" + (f" seen of {size:,}" if size > len(ranks) else "")
        yield "Ranks", seen + (f" on {nodes:,} nodes" if nodes > 1 else "")
    backends = {log.backend for p in processes if p.history for log in p.history.groups if log.backend}
    if backends:
        yield "Backend", some(sorted(backends))
    if gpus := [gpu for machine in machines for gpu in machine.gpus]:
        yield "GPUs", f"{len(gpus):,} x {some(gpu.name or 'unnamed' for gpu in gpus)}{_gpu_load(gpus)}"
    versions = _merged(process.versions for process in processes)
    yield from ((name, versions.pop(name)) for name in ("python", "torch", "cuda", "nccl") if name in versions)
    if versions:
        yield "Other packages", ", ".join(f"{name} {version}" for name, version in versions.items())
    yield from _merged(machine.facts for machine in machines).items()
    yield "Report", f"whyhang {importlib.metadata.version('whyhang')}, from {_SOURCES[evidence.source]}"
    settings = allowed_environment(_merged(process.environment for process in processes))
    yield from (item for item in settings.items() if not _OF_THE_LAUNCH.fullmatch(item[0]))
