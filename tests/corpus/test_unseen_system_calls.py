"""A thread that a capture finds waiting for a core shows no system call. Its line still says what it polls."""

from corpus.saved import evidence_of
from msgspec.structs import replace

from whyhang.diagnosing import diagnose


def test_a_rank_that_polls_a_file_is_blocked_on_it():
    evidence = evidence_of("cases/generated/each_trouble_alone-missing_file")

    def runnable(process):
        return replace(process, threads=tuple(replace(thread, syscall=None) for thread in process.threads))

    processes = tuple(runnable(process) if process.rank == 2 else process for process in evidence.processes)
    finding = diagnose(replace(evidence, processes=processes)).findings[0]
    assert (finding.cause, finding.culprit_ranks) == ("blocked_io", (2,))
