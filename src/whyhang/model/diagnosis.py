"""A conclusion in words, as the reports show it."""

from typing import Literal

from whyhang.model.code import Frame, LibraryPlace
from whyhang.model.evidence import Gap, Recovery
from whyhang.model.pace import Straggler
from whyhang.model.record import Record

Verdict = Literal["healthy", "slow", "hung", "failed", "unknown"]
Confidence = Literal["proven", "likely", "possible"]
CONFIDENCES: tuple[Confidence, ...] = ("proven", "likely", "possible")
Cause = Literal[
    "collective_mismatch",
    "uneven_work",
    "swallowed_exception",
    "rank_died",
    "rank_stopped",
    "rendezvous",
    "group_cycle",
    "lock_deadlock",
    "dataloader",
    "blocked_io",
    "busy_loop",
    "exit_hang",
    "transport",
    "gpu_fault",
    "rank_stuck",
    "unknown",
]


class CollectiveId(Record, frozen=True):
    """The first collective at which the members of a group differ."""

    group: str
    seq: int


class Culprit(Record, frozen=True, omit_defaults=False):
    """A rank or a process that a finding blames, or a host where only that is known."""

    rank: int | None = None
    host: str | None = None
    pid: int | None = None
    gpu: int | None = None
    """The physical index, as nvidia-smi counts. None also for a process that uses several."""


class Finding(Record, frozen=True):
    cause: Cause
    confidence: Confidence
    summary: str
    culprit_ranks: tuple[int, ...] = ()
    waiting_ranks: tuple[int, ...] = ()
    went_wrong_at: Frame | None = None
    stuck_at: Frame | None = None
    evidence: tuple[str, ...] = ()
    next_steps: tuple[str, ...] = ()
    source: tuple[tuple[int, str], ...] = ()
    """Numbered lines around `went_wrong_at`, or else `stuck_at`."""
    divergence: CollectiveId | None = None
    in_library: LibraryPlace | None = None
    """Where the cause lies in a third-party package, if it does."""
    culprits: tuple[Culprit, ...] = ()
    exclude_hosts: tuple[str, ...] = ()
    """The hosts whose GPU or link has a fault, which the next run should avoid."""


class DescribedGroup(Record, frozen=True):
    """Ranks, or threads and processes without one, that are in the same state: one box in a picture."""

    label: str
    doing: str
    ranks: tuple[int, ...] = ()
    at: Frame | None = None
    is_root_cause: bool = False
    waits_for: tuple[int, ...] = ()
    """The indexes in `Diagnosis.state_groups` of the groups that this one waits for."""


class Diagnosis(Record, frozen=True):
    verdict: Verdict
    findings: tuple[Finding, ...] = ()
    """The findings, the best first."""
    gaps: tuple[Gap, ...] = ()
    step: int | None = None
    quiet_for_s: float | None = None
    idle_for_s: float | None = None
    """The time since anything that the job waits for has worked."""
    recoveries: tuple[Recovery, ...] = ()
    state_groups: tuple[DescribedGroup, ...] = ()
    notes: tuple[str, ...] = ()
    """What is worth knowing, though no cause: how the ranks' settings differ, what earlier runs did."""
    stragglers: tuple[Straggler, ...] = ()
    has_ranks: bool = True
    """Whether anything shows that the job has ranks. If nothing does, reports speak of processes."""
    spans_hosts: bool = False
    """Whether the job is known to run on several hosts, so that a reader must be told which is a culprit's."""
    warnings: tuple[Finding, ...] = ()
    """Findings about a job that need not hang, such as collectives that pair wrongly. They change no verdict."""

    @property
    def calls_not_compared(self) -> list[str]:
        """A sentence for each gap in the search for wrong pairs, which even a one-line answer has to give."""
        return [f"Not seen: {gap.what} ({gap.why})." for gap in self.gaps if gap.kind == "pairing"]

    @property
    def gist(self) -> object:
        """A value that is equal for two diagnoses that give the same answer."""
        if not self.findings:
            return (self.verdict,)
        best = self.findings[0]
        return self.verdict, (best.cause, best.culprit_ranks, best.went_wrong_at, best.stuck_at)
