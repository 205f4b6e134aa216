"""The search for a cure, against an interpreter that only pretends to have GPUs."""

import json
import shlex
import sys
from pathlib import Path

import psutil
import pytest
from doctor.doctoring import DOCTOR, doctor, finish, started

from whyhang.doctor.examination import fold_checks, introduce
from whyhang.doctor.host import Host
from whyhang.doctor.interpreter import Installation, wait_until
from whyhang.doctor.launcher import find_launch
from whyhang.doctor.team import Member, Team
from whyhang.doctor.trial import Outcome
from whyhang.doctor.workarounds import workarounds
from whyhang.model.errors import InputError
from whyhang.model.evidence import Check, Gpu


def program(path, *command):
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    path.chmod(0o755)
    return path


@pytest.fixture
def pretender(tmp_path, monkeypatch):
    monkeypatch.setenv("LOG", str(tmp_path / "log"))
    (tmp_path / "log").touch()
    return program(tmp_path / "python", sys.executable, "-I", Path(__file__).with_name("pretend_torch.py"))


def trials(folder):
    return [json.loads(line) for line in (folder / "log").read_text().splitlines()]


def test_every_gpu_is_tried_on_loopback_and_away_from_a_job_s_files(tmp_path, pretender):
    visit = doctor(tmp_path, python=pretender, NCCL_DEBUG_FILE="job.log", NCCL_SOCKET_IFNAME="^nosuch")
    assert visit.status == 0, visit.output
    ran = trials(tmp_path)
    assert sorted((t["trial"], t["devices"]) for t in ran) == [("nccl", [0]), ("nccl", [1]), ("replicate", [0, 1])]
    for trial in ran:
        assert trial["environment"]["NCCL_SOCKET_IFNAME"] == "lo" and "NCCL_DEBUG_FILE" not in trial["environment"]


def test_a_hang_is_cured_and_then_shown_to_come_back(tmp_path, pretender):
    visit = doctor(tmp_path, "--timeout", "2", python=pretender, PRETEND="hang", CURE="NCCL_P2P_DISABLE")
    assert visit.status == 1
    assert "hung in all_reduce for 2 s" in visit.output
    assert "\n    export NCCL_P2P_DISABLE=1\n    Cost: " in visit.output
    ran = [trial for trial in trials(tmp_path) if trial["trial"] == "nccl" and trial["rank"] == 0]
    assert ["NCCL_P2P_DISABLE" in trial["environment"] for trial in ran] == [False, True, False]
    assert not any(psutil.pid_exists(trial["pid"]) for trial in trials(tmp_path))


def test_workarounds_are_tried_one_at_a_time(tmp_path, pretender):
    finding = doctor(tmp_path, python=pretender, PRETEND="error", CURE="NCCL_SHM_DISABLE").checks["trial_nccl"][
        "finding"
    ]
    assert "failed to extend /dev/shm" in finding and "It works with NCCL_SHM_DISABLE=1" in finding
    assert "No help: NCCL_CUMEM_HOST_ENABLE=0, NCCL_CUMEM_ENABLE=0, NCCL_NVLS_ENABLE=0, NCCL_P2P_DISABLE=1." in finding
    assert not any({"NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"} <= set(t["environment"]) for t in trials(tmp_path))


def test_a_fault_that_goes_away_by_itself_credits_no_setting(tmp_path, pretender):
    visit = doctor(tmp_path, python=pretender, PRETEND="once")
    assert visit.checks["trial_nccl"]["status"] == "warning"
    assert "export" not in visit.output and "collectives work" not in visit.output


def test_a_crash_that_nothing_cures_is_reported_as_such(tmp_path, pretender):
    visit = doctor(tmp_path, python=pretender, PRETEND="crash")
    assert visit.status == 1 and "died of signal 9" in visit.output and "export" not in visit.output


def test_a_doctor_that_is_told_to_end_takes_its_trial_along(tmp_path, pretender):
    with started([*DOCTOR, "--python", pretender], PRETEND="hang") as process:
        assert wait_until(lambda: (tmp_path / "log").read_text().count("\n") == 2, 60)
        process.terminate()
        assert finish(process).status == 143
    assert not any(psutil.pid_exists(trial["pid"]) or Path(trial["file"]).parent.exists() for trial in trials(tmp_path))


def test_without_torch_the_machine_is_checked_but_not_called_healthy(tmp_path):
    visit = doctor(tmp_path, python=program(tmp_path / "bare", sys.executable, "-I", "-S"))
    assert visit.status == 3
    assert "--python" in visit.checks["torch"]["remedy"] and "shm" in visit.checks


@pytest.mark.parametrize(("python", "words"), [("/no/such/python", "not a program"), ("false", "not Python 3.6")])
def test_a_bad_interpreter_gets_one_sentence(tmp_path, python, words):
    visit = doctor(tmp_path, python=python)
    assert visit.status == 2 and words in visit.output and visit.output.count("\n") == 1


def test_gpus_that_a_job_is_using_are_left_alone():
    installation = Installation("python", {}, ("gloo", "nccl"), devices=2)
    member = introduce(installation, Host(gpus=[Gpu(0, memory_used_mb=30_000), Gpu(1)]), None)
    assert Team([member], None).trials() == ["gloo"]
    assert (member.checks[-1].id, member.checks[-1].status) == ("trial_nccl", "unknown")


@pytest.mark.parametrize(
    ("views", "devices", "shares"),
    [
        ("a", 4, [((0,), (1,), (2,), (3,))]),
        ("aa", 2, [((0,),), ((1,),)]),
        ("ab", 1, [((0,),), ((0,),)]),
        ("aa", 1, [((0,),), ()]),
    ],
)
def test_each_gpu_gets_one_process_however_the_tasks_were_laid_out(views, devices, shares):
    class Everyone:
        def put(self, orders):
            self.orders = list(orders.values())

        def get(self, names, kind, wait_s):
            return [Outcome("passed")] * len(names)

    members, mailbox = [Member(host, devices=devices, view=(view,)) for host in "xy" for view in views], Everyone()
    Team(members, lambda order: Outcome("passed"), mailbox).attempt("nccl", 1)
    assert [order.devices for order in mailbox.orders] == shares * 2
    ranks = [order.first_rank + n for order in mailbox.orders for n in range(len(order.devices))]
    assert ranks == list(range(mailbox.orders[0].size))


def test_nodes_may_name_the_same_network_differently():
    first = Member("a", interfaces={"docker0": "172.17.0.1/16", "eth0": "10.0.0.1/24"}, source="127.0.0.1")
    second = Member("b", interfaces={"docker0": "172.17.0.1/16", "ens3": "10.0.0.2/24"}, source="10.0.0.2")
    assert [tried.commands for tried in workarounds(Team([first, second], None), "gloo", Outcome("hung"))] == [
        ["export GLOO_SOCKET_IFNAME=eth0  # rank 0", "export GLOO_SOCKET_IFNAME=ens3  # rank 1"],
        ["export GLOO_SOCKET_IFNAME=docker0"],
    ]


def test_the_odd_node_of_many_is_named():
    def member(n):
        shm = Check("shm", "warning", "Small.", "Enlarge it.") if n == 70 else Check("shm", "ok", f"{n} GiB free.")
        return Member(f"n{n}", (shm, Check("versions", "ok", f"torch 2.{int(n == 3)}."), Check("acs", "ok", "Off.")))

    shm, versions, acs = fold_checks([member(n) for n in range(100)])
    assert shm == Check("shm", "warning", "rank 70 on n70: Small.", "Enlarge it.")
    assert versions.status == "warning" and "rank 3 on n3: torch 2.1." in versions.finding
    assert acs == Check("acs", "ok", "Off.")


def test_a_step_of_srun_is_a_launch_and_a_batch_script_is_not():
    batch = {"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_JOB_ID": "12"}
    step = {**batch, "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "gpu[03-04,07],login"}
    assert find_launch(batch) is None
    assert find_launch(step)[:4] == (0, 4, ("gpu03", 20084), True)
    with pytest.raises(InputError, match="RANK=5 is not a number from 0 to 1"):
        find_launch({"RANK": "5", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": "1"})
