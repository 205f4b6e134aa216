"""Kernels and GPUs that show less: gVisor's procfs, and ROCm. Real processes, with what procfs says altered."""

import re
import subprocess

import pytest
from harness import PYTHON, wait_for
from msgspec.structs import replace

from whyhang.collect import procfs
from whyhang.collect.sampler import Sampler
from whyhang.diagnosing import diagnose
from whyhang.model import Stall
from whyhang.model.storage import save

TWO_PLACES = """
    import sys
    print("first", flush=True)
    sys.stdin.readline()
    print("second", flush=True)
    sys.stdin.readline()
"""


@pytest.fixture
def job(box):
    started = box.start(PYTHON, box.write("job.py", TWO_PLACES), stdin=subprocess.PIPE)
    started.wait_for_text("first")
    yield started
    started.popen.stdin.close()


def sample_at(sampler, job, line):
    def taken():
        evidence = sampler.sample([procfs.stat(job.pid)])
        return evidence if evidence.processes[0].main_thread.stack[0].line == line else None

    return wait_for(taken)


@pytest.fixture
def no_system_calls(monkeypatch):
    read = procfs.read
    monkeypatch.setattr(
        procfs, "read", lambda path: "" if re.search("/(syscall|wchan|schedstat)$", path) else read(path)
    )


def test_without_system_calls_a_new_place_is_still_work(job, no_system_calls):
    sampler = Sampler(None, "attach")
    sample_at(sampler, job, 3)
    assert sample_at(sampler, job, 3).processes[0].main_thread.activity.still_for_s > 0
    job.popen.stdin.write(b"\n")
    job.popen.stdin.flush()
    evidence = sample_at(sampler, job, 5)
    assert evidence.processes[0].main_thread.activity.still_for_s == 0
    assert any("gVisor" in gap.why for gap in evidence.gaps)


def test_without_system_calls_the_line_is_named_and_nothing_is_proven(box, job, no_system_calls):
    sampler = Sampler(None, "attach")

    def hung():
        evidence = replace(sample_at(sampler, job, 3), stall=Stall(quiet_for_s=2, samples=2, patience_s=2))
        return evidence if diagnose(evidence).verdict == "hung" else None

    evidence = wait_for(hung)
    finding = diagnose(evidence).findings[0]
    assert (finding.cause, finding.confidence, finding.stuck_at.line) == ("rank_stuck", "likely", 3)
    (box.runs / "sampled").mkdir(parents=True)
    save(evidence, box.runs / "sampled" / "a.evidence.json")
    assert box.whyhang("explain", box.runs / "sampled").wait().finding["stuck_at"]["line"] == 3


def test_a_process_on_rocm_uses_a_gpu_whose_load_is_not_seen(job, monkeypatch):
    descriptors = procfs.descriptors
    monkeypatch.setattr(procfs, "descriptors", lambda pid: descriptors(pid) | {99: "/dev/kfd"})
    evidence = sample_at(Sampler(None, "attach"), job, 3)
    assert evidence.processes[0].uses_gpu
    assert [gap.why for gap in evidence.gaps if gap.what.startswith("GPU")] == ["AMD's GPUs are not read"]
