"""The doctor with real torch."""

import json
import os

import pytest
from doctor.doctoring import doctor
from harness import python_of

pytestmark = pytest.mark.extended


def test_a_healthy_machine_passes_a_live_trial_and_keeps_no_trace_of_it(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    visit = doctor(tmp_path, TMPDIR=scratch)
    assert visit.status == 0, visit.output
    assert "gloo all_reduce across 2 processes works" in visit.checks["trial_gloo"]["finding"]
    assert json.loads((tmp_path / "doctor.json").read_text())["verdict"] == "healthy"
    assert os.listdir(scratch) == []


def test_an_interface_that_does_not_exist_is_named_and_cured(tmp_path):
    visit = doctor(tmp_path, GLOO_SOCKET_IFNAME="nosuch0")
    assert visit.status == 1
    assert "GLOO_SOCKET_IFNAME=nosuch0" in visit.output
    assert visit.checks["trial_gloo"]["remedy"].startswith("unset GLOO_SOCKET_IFNAME\n")


@pytest.mark.parametrize("name", ["torch-1.3", "torch-1.7"])
def test_the_job_s_torch_may_be_old(tmp_path, name):
    visit = doctor(tmp_path, python=python_of(name))
    assert visit.status == 0, visit.output
    assert name.replace("-", " ") in visit.checks["versions"]["finding"]
