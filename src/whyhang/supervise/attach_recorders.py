"""When `attach` asks a job for its Flight Recorders, and what it makes of the answer."""

from msgspec.structs import replace

from whyhang.collect.discovery import RunningJob
from whyhang.collect.gaps import NOT_LAUNCHED
from whyhang.collect.recorders.reading import read_recorders
from whyhang.collect.sampler import Sampler
from whyhang.diagnosing import diagnose
from whyhang.model import Diagnosis, Evidence, Gap, Process, Stack

_ONLY_ERRORS = Gap("caught errors", NOT_LAUNCHED.why, "`whyhang run -- COMMAND` records them.")


class RecorderWatch:
    """Follows the captures of a job, to read its Flight Recorders once it has stalled, and never while it advances."""

    def __init__(self, job: RunningJob, remote_exec: bool) -> None:
        self._job = job
        self._remote_exec = remote_exec
        self._stacks: dict[int | None, Stack] = {}
        self._still_since_s = 0.0
        """How long the stall had been watched when a rank last changed its stack."""

    def note(self, evidence: Evidence) -> None:
        """Take note of a capture. Call this with every one."""
        stacks = {rank.pid: rank.trainer.stack for rank in _unprobed_ranks(evidence) if rank.trainer}
        watched_s = evidence.stall.watched_for_s if evidence.stall else 0.0
        if stacks != self._stacks or watched_s < self._still_since_s:
            self._still_since_s = watched_s
        self._stacks = stacks

    def add_histories(self, evidence: Evidence, diagnosis: Diagnosis) -> tuple[Evidence, Diagnosis]:
        """Add the Flight Recorders of a stalled job that has no probe, and diagnose it again.

        This is for the last capture only: a dump is work for the job, which a later capture would take for its own.
        """
        ranks = _unprobed_ranks(evidence)
        is_hung = diagnosis.verdict == "hung"
        if not ranks or self._job.probes():
            return evidence, diagnosis
        if not (is_hung or self._stands_still(evidence, diagnosis)):
            return evidence, diagnosis
        histories, gaps = read_recorders(ranks, is_hung, self._remote_exec)
        if not histories and not gaps:
            return evidence, diagnosis
        earlier_gaps = [_ONLY_ERRORS if gap == NOT_LAUNCHED else gap for gap in evidence.gaps]
        extended = replace(evidence, gaps=(*gaps, *earlier_gaps))
        if histories:
            sampler = Sampler(None, "attach")
            sampler.sample(self._job.processes())  # It learns the job's secrets and its folder.
            extended = sampler.with_histories(extended, histories)
        final = diagnose(extended)
        # Collectives that are queued behind a long kernel look like collectives that are stuck.
        if not is_hung and final.verdict == "hung" and final.findings[0].confidence != "proven":
            return evidence, diagnosis
        return extended, final

    def _stands_still(self, evidence: Evidence, diagnosis: Diagnosis) -> bool:
        """Whether a job that seems slow has had no rank leave its line for the whole patience.

        Hosts that spin in a wait for their GPUs can pass for working.
        """
        stall = evidence.stall
        if diagnosis.verdict != "slow" or stall is None or stall.watched_for_s < stall.patience_s:
            return False
        still_for_s = stall.watched_for_s - self._still_since_s
        return all(self._stacks.values()) and still_for_s >= stall.patience_s


def _unprobed_ranks(evidence: Evidence) -> list[Process]:
    ranks = (process for process in evidence.processes if process.rank is not None and process.pid is not None)
    return [rank for rank in ranks if rank.state == "alive" and not rank.probed and rank.world_size != 1]
