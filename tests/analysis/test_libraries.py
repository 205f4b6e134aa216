"""What the table of libraries makes whyhang recognise: launchers, helpers, housekeeping, advice and devices."""

from types import SimpleNamespace

import psutil
import pytest

from whyhang.cluster.identity import identify
from whyhang.cluster.membership import NodeRanks, has_ranks_elsewhere
from whyhang.collect.observe import Observation
from whyhang.collect.ranks import label_ranks, rank_in
from whyhang.collect.rendezvous import is_local
from whyhang.doctor.host import Host
from whyhang.knowledge.devices import visible_gpus
from whyhang.knowledge.frameworks import framework_call
from whyhang.knowledge.launchers import is_launcher_command
from whyhang.knowledge.libraries import LOGGING_PACKAGES
from whyhang.knowledge.libraries.table import LIBRARIES
from whyhang.knowledge.operations import operation_named, operation_within
from whyhang.knowledge.packages import package_of
from whyhang.knowledge.programs import is_a_fork_server
from whyhang.knowledge.stacks import is_housekeeping, is_launcher
from whyhang.model import Frame, Gpu, Machine, Process, Thread

USERS = Frame("/proj/train.py", 3, "main")
TASK = {"SLURM_PROCID": "1", "SLURM_NTASKS": "2"}


def installed(file, function="run"):
    return Frame(f"/env/lib/python3.12/site-packages/{file}", 1, function)


def rank_of_a_task(command, stack=()):
    """Return the rank that is given to a lone Python process which srun has started as its task 1."""
    process = Process(pid=2, python=True, command=tuple(command.split()), threads=(Thread(stack, main=True),))
    stat = SimpleNamespace(pid=2, parent=1, forked=False, ended=False, started=0)
    seen = [Observation(process, stat, TASK)]
    label_ranks(seen)
    return seen[0].process.rank


def test_no_package_has_two_rows():
    packages = [package for library in LIBRARIES for package in library.packages]
    assert len(packages) == len(set(packages))


@pytest.mark.parametrize(
    ("command", "file"),
    [
        ("python /env/bin/torchrun train.py", "torch/distributed/run.py"),
        ("python3.13t -X gil=0 -u -m torch.distributed.launch train.py", "torch/distributed/launch.py"),
        ("python /env/bin/accelerate launch train.py", "accelerate/commands/launch.py"),
        ("python /env/bin/accelerate-launch train.py", "accelerate/commands/launch.py"),
        ("python /env/bin/deepspeed train.py", "deepspeed/launcher/runner.py"),
        ("/usr/libexec/platform-python -u -m deepspeed.launcher.launch train.py", "deepspeed/launcher/launch.py"),
    ],
)
def test_a_launcher_is_known_by_its_command_and_by_its_stack(command, file):
    stack = (installed(file),)
    assert is_launcher_command(command.split())
    assert is_launcher(stack)
    assert rank_of_a_task(command) is None
    assert rank_of_a_task("python wrapper.py", stack) is None


@pytest.mark.parametrize(
    "command",
    ["python train.py deepspeed", "python train.py --strategy deepspeed", "python -m sweep torchrun", "python"],
)
def test_a_launchers_name_among_the_arguments_makes_no_launcher(command):
    assert not is_launcher_command(command.split())
    assert rank_of_a_task(command) == 1


def test_a_script_that_calls_elastic_launch_is_a_launcher():
    assert rank_of_a_task("python train.py", (installed("torch/distributed/launcher/api.py"), USERS)) is None


@pytest.mark.parametrize("file", ["torch/distributed/launcher/api.py", "horovod/runner/run_task.py"])
def test_a_function_that_a_launcher_runs_is_a_rank(file):
    assert rank_of_a_task("python train.py", (USERS, installed(file))) == 1


def test_every_script_of_a_launcher_is_its_librarys_code_and_has_its_options():
    assert package_of("/env/bin/accelerate-launch") == "accelerate"
    assert package_of("/proj/accelerate-launch") is None
    command = ["accelerate-launch", "--num_machines", "2", "--main_process_ip", "m", "train.py"]
    assert identify(None, command, {}).run_id == "torchrun-m-29500"


def test_mpirun_inside_an_allocation_numbers_the_ranks():
    assert rank_in(TASK | {"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "8"}) == (5, 8)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (("python", "-B", "-c", "from multiprocessing.forkserver import main; main(3, 4, [])"), True),
        (("python3.6m", "-c", "import sys; from multiprocessing.forkserver import main; main(3, 4, [])"), True),
        (("python", "train.py", "--note", "from multiprocessing.forkserver import main"), False),
        (("python", "-c", "import train", "from multiprocessing.forkserver import main"), False),
    ],
)
def test_a_fork_server_is_known_by_its_program(command, expected):
    assert is_a_fork_server(Process(command=command)) is expected


@pytest.mark.parametrize("package", sorted({"comet_ml", *LOGGING_PACKAGES}))
def test_a_thread_of_any_logging_library_is_housekeeping(package):
    assert is_housekeeping((installed(f"{package}/upload.py"),))
    assert not is_housekeeping((installed(f"{package}/upload.py"), USERS))


@pytest.mark.parametrize(
    ("inner", "outer", "advice"),
    [
        (("transformers/generation/utils.py", "generate"), ("lightning/pytorch/trainer.py", "predict"), "`generate`"),
        (("torchmetrics/metric.py", "sync"), ("lightning/pytorch/result.py", "compute"), "TorchMetrics"),
        (("accelerate/accelerator.py", "gather"), ("transformers/trainer.py", "evaluate"), "Trainer"),
        (("torch/nn/module.py", "state_dict"), ("deepspeed/runtime/engine.py", "save_checkpoint"), "DeepSpeed"),
    ],
)
def test_whose_advice_is_given_where_one_library_calls_another(inner, outer, advice):
    assert advice in framework_call((installed(*inner), installed(*outer), USERS)).advice


@pytest.mark.parametrize(
    ("address", "local"),
    [
        ("tcp://localhost:1", True),
        ("tcp://localhost.localdomain:1", True),
        ("tcp://127.0.1.1:1", True),
        ("tcp://[::1]:1", True),
        ("tcp://::1:29500", True),
        ("tcp://localhost-2:1", False),
        ("tcp://127.nodes.example:1", False),
        ("file:///whyhang-disk/meet", True),
        ("file:///whyhang-nfs/meet", False),
    ],
)
def test_supervisors_and_collectors_agree_on_what_is_local(monkeypatch, address, local):
    mounts = [SimpleNamespace(mountpoint="/", fstype="ext4"), SimpleNamespace(mountpoint="/whyhang-nfs", fstype="nfs4")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    assert is_local(address) is local
    assert has_ranks_elsewhere(NodeRanks("0", 2, meets=True, joined=True, address=address), {}) is not local


@pytest.mark.parametrize(
    ("setting", "indexes"),
    [("2,0", [2, 0]), ("0,-1,1", [0]), ("9,1", []), ("GPU-b,0", [1, 0]), ("GPU-", []), ("1,1", [1]), ("", [])],
)
def test_the_doctor_and_the_analysis_see_the_same_gpus(setting, indexes):
    gpus = tuple(Gpu(index, uuid=f"GPU-{letter}0") for index, letter in enumerate("abc"))
    environment = {"CUDA_VISIBLE_DEVICES": setting}
    of_the_process = visible_gpus(Machine(host="node", gpus=gpus), Process(environment=environment))
    assert [gpu.index for gpu in of_the_process] == indexes
    assert [gpu.index for gpu in Host(environment, gpus=gpus, addresses={}).visible_gpus] == sorted(indexes)


def test_the_spellings_of_an_operation():
    assert operation_named("ReduceScatter") == "reduce_scatter"
    assert operation_named("_allgather_base") is None
    assert operation_within("_allgather_base") == "all_gather"
    assert operation_within("all_reduce_barrier") == "barrier"
