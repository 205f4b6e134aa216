"""The doctor across two nodes, which are network namespaces joined by a cable, each with a decoy interface too."""

import contextlib
import os
import subprocess
import sys

import pytest
from doctor.doctoring import DOCTOR, finish, started
from harness import python_of

pytestmark = pytest.mark.extended

MASTER = "10.77.0.1"


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


@pytest.fixture
def nodes(tmp_path):
    """For each node, the start of a command that runs there. Its host name resolves to its decoy, as gloo's does."""
    names = [f"doctor-{os.getpid()}-{n}" for n in range(2)]
    (tmp_path / "hosts").write_text("127.0.0.1 localhost\n10.88.0.1 node0\n10.88.0.2 node1\n")
    with contextlib.ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add real0 type veth peer name real0 netns {names[1]}")
        for n, name in enumerate(names):
            ip(f"-n {name} link add decoy0 type veth peer name nowhere0")
            ip(f"-n {name} address add 10.77.0.{n + 1}/24 dev real0")
            ip(f"-n {name} address add 10.88.0.{n + 1}/24 dev decoy0")
            for link in ("lo", "real0", "decoy0", "nowhere0"):
                ip(f"-n {name} link set {link} up")
        prepare = f'hostname "$0" && mount --bind {tmp_path}/hosts /etc/hosts && exec "$@"'
        yield [
            ["ip", "netns", "exec", name, "unshare", "--uts", "--mount", "sh", "-c", prepare, f"node{n}"]
            for n, name in enumerate(names)
        ]


def on_both(nodes, folder, launcher, settings, python=sys.executable):
    report = folder / "doctor.json"
    command = [*DOCTOR, "--python", python, "--json", report, "--timeout", "10"]
    with (
        started([*nodes[0], *launcher(0), *command], **settings(0)) as first,
        started([*nodes[1], *launcher(1), *command], **settings(1)) as second,
    ):
        return finish(first, report), finish(second)


def by_hand(**more):
    return lambda n: {"RANK": n, "WORLD_SIZE": 2, "MASTER_ADDR": MASTER, "MASTER_PORT": 29500, **more}


@pytest.mark.parametrize("torch", ["new", "old"])
def test_the_interface_that_works_is_found(nodes, tmp_path, torch):
    python = python_of("torch-1.3") if torch == "old" else sys.executable
    first, second = on_both(nodes, tmp_path, lambda n: [], by_hand(), python)
    assert (first.status, second.status, second.output) == (1, 1, ""), first.output
    assert first.checks["trial_gloo"]["remedy"].startswith("export GLOO_SOCKET_IFNAME=real0\n"), first.output


def test_with_srun_s_variables_a_wrong_setting_is_replaced(nodes, tmp_path):
    def srun(n):
        step = {
            "SLURM_JOB_ID": 7,
            "SLURM_STEP_ID": 0,
            "SLURM_STEP_NUM_TASKS": 2,
            "SLURM_STEP_NODELIST": "10.77.0.[1-2]",
        }
        return {**step, "SLURM_PROCID": n, "GLOO_SOCKET_IFNAME": "decoy0"}

    first, _ = on_both(nodes, tmp_path, lambda n: [], srun)
    assert "export GLOO_SOCKET_IFNAME=real0\n" in first.output


def test_under_torchrun_the_cure_passes(nodes, tmp_path):
    def torchrun(n):
        options = f"--nnodes 2 --node-rank {n} --master-addr {MASTER} --no-python"
        return [sys.executable, "-m", "torch.distributed.run", *options.split()]

    first, second = on_both(nodes, tmp_path, torchrun, lambda n: {"GLOO_SOCKET_IFNAME": "real0"})
    assert (first.status, second.status) == (0, 0), first.output
    assert "across 2 processes on 2 nodes works" in first.checks["trial_gloo"]["finding"]


def test_a_node_that_never_comes_is_named(nodes, tmp_path):
    with started([*nodes[0], *DOCTOR, "--python", sys.executable, "--timeout", "1"], **by_hand()(0)) as process:
        visit = finish(process)
    assert visit.status == 1 and "rank 1 of 2 did not arrive" in visit.output
