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
    """Told of every sample, it knows whether the job has stalled. A job that advances is never asked."""

    def __init__(self, job: RunningJob, remote_exec: bool) -> None:
        self._job = job
        self._remote_exec = remote_exec
        self._stacks: dict[int | None, Stack] = {}
        self._still_since_s = 0.0

    def note(self, evidence: Evidence) -> None:
        stacks = {rank.pid: rank.trainer.stack for rank in _unprobed_ranks(evidence) if rank.trainer}
        watched_s = evidence.stall.watched_for_s if evidence.stall else 0.0
        if stacks != self._stacks or watched_s < self._still_since_s:
            self._still_since_s = watched_s
        self._stacks = stacks

    def add_histories(self, evidence: Evidence, diagnosis: Diagnosis) -> tuple[Evidence, Diagnosis]:
        """For the last sample only: a dump is work for the job, and a later sample would take it for a sign of life."""
        ranks = _unprobed_ranks(evidence)
        is_hung = diagnosis.verdict == "hung"
        if not ranks or self._job.probes() or not (is_hung or self._stands_still(evidence, diagnosis)):
            return evidence, diagnosis
        histories, gaps = read_recorders(ranks, is_hung, self._remote_exec)
        if not histories and not gaps:
            return evidence, diagnosis
        others = [_ONLY_ERRORS if gap == NOT_LAUNCHED else gap for gap in evidence.gaps]
        read = replace(evidence, gaps=(*gaps, *others))
        if histories:
            sampler = Sampler(None, "attach")
            sampler.sample(self._job.processes())  # It learns the job's secrets and its folder.
            read = sampler.with_histories(read, histories)
        final = diagnose(read)
        # Collectives that are queued behind a long kernel look like collectives that are stuck.
        if not is_hung and final.verdict == "hung" and final.findings[0].confidence != "proven":
            return evidence, diagnosis
        return read, final

    def _stands_still(self, evidence: Evidence, diagnosis: Diagnosis) -> bool:
        """Hosts that spin in a wait for their GPUs can pass for working. They have not left their lines, though."""
        stall = evidence.stall
        if diagnosis.verdict != "slow" or stall is None or stall.watched_for_s < stall.patience_s:
            return False
        return all(self._stacks.values()) and stall.watched_for_s - self._still_since_s >= stall.patience_s


def _unprobed_ranks(evidence: Evidence) -> list[Process]:
    ranks = (process for process in evidence.processes if process.rank is not None and process.pid is not None)
    return [rank for rank in ranks if rank.state == "alive" and not rank.probed and rank.world_size != 1]
