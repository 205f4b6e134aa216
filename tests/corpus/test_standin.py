"""What was saved of NCCL jobs on the stand-in gets the answers that are known for them, with no CUDA build at hand."""

import pytest
from corpus.saved import CASES, evidence_of
from corpus.watchdogs import FOLDER
from nccl.standin import HANGS, HEALTHY

from whyhang.cluster.loading import load_evidence
from whyhang.diagnosing import diagnose

LEFT_BEHIND = sorted(str(path.relative_to(FOLDER)) for path in [*FOLDER.glob("*/*/job.log"), *FOLDER.glob("*/*/dumps")])


@pytest.mark.parametrize("version", ["2_14", "2_16"])
@pytest.mark.parametrize("name", HANGS)
def test_the_evidence_of_a_hang_gives_the_known_answer(name, version):
    diagnosis = diagnose(evidence_of(f"cases/standin_jobs/a_hang_is_explained-{name}_{version}"))
    finding = diagnosis.findings[0]
    assert (diagnosis.verdict, finding.cause, finding.culprit_ranks) == (
        "hung",
        HANGS[name].cause,
        HANGS[name].culprits,
    )


@pytest.mark.parametrize("case", [case for case in CASES if "standin_jobs/a_healthy_job" in case])
def test_the_stall_of_a_healthy_job_is_no_hang(case):
    assert any(name in case for name in HEALTHY)
    assert diagnose(evidence_of(case)).verdict != "hung"


@pytest.mark.parametrize("path", LEFT_BEHIND)
def test_a_log_or_a_dump_names_the_culprit_or_nobody_and_the_links_only_if_they_may_be_at_fault(path):
    job = HANGS[path.split("/")[1]]
    diagnosis = diagnose(load_evidence([FOLDER / path], lambda *_: None))
    finding = diagnosis.findings[0]
    assert diagnosis.verdict == "hung"
    assert finding.culprit_ranks in ((), job.culprits)
    is_open = "kernel" in finding.summary and finding.confidence == "possible"
    assert finding.cause != "transport" or job.cause == "transport" or is_open
