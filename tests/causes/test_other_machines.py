"""Kernels and GPUs that show less: gVisor's procfs, and ROCm. Real processes, with what procfs says altered."""

import re
import subprocess

import pytest
from harness import PYTHON, wait_for

from whyhang.collect import procfs
from whyhang.collect.sampler import Sampler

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


def test_without_system_calls_a_new_place_is_still_work(job, monkeypatch):
    read = procfs.read
    monkeypatch.setattr(
        procfs, "read", lambda path: "" if re.search("/(syscall|wchan|schedstat)$", path) else read(path)
    )
    sampler = Sampler(None, "attach")
    sample_at(sampler, job, 3)
    assert sample_at(sampler, job, 3).processes[0].main_thread.activity.still_for_s > 0
    job.popen.stdin.write(b"\n")
    job.popen.stdin.flush()
    evidence = sample_at(sampler, job, 5)
    assert evidence.processes[0].main_thread.activity.still_for_s == 0
    assert any("gVisor" in gap.why for gap in evidence.gaps)


def test_a_process_on_rocm_uses_a_gpu_whose_load_is_not_seen(job, monkeypatch):
    descriptors = procfs.descriptors
    monkeypatch.setattr(procfs, "descriptors", lambda pid: descriptors(pid) | {99: "/dev/kfd"})
    evidence = sample_at(Sampler(None, "attach"), job, 3)
    assert evidence.processes[0].uses_gpu
    assert [gap.why for gap in evidence.gaps if gap.what.startswith("GPU")] == ["AMD's GPUs are not read"]
