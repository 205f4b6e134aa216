import pytest

from whyhang.cluster.identity import identify, lasting_part
from whyhang.cluster.membership import NodeRanks, of_one_job

STEP = {"SLURM_JOB_ID": "12", "SLURM_STEP_ID": "3", "SLURM_STEP_NUM_TASKS": "2"}


@pytest.mark.parametrize(
    ("command", "environment", "run_id"),
    [
        ("python a.py", {}, None),
        ("python a.py", STEP, "slurm-12.3"),
        ("python a.py", STEP | {"SLURM_RESTART_COUNT": "2"}, "slurm-12.3-restart2"),
        ("python a.py", {"SLURM_JOB_ID": "12", "SLURM_NTASKS": "2"}, None),
        ("python a.py", {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "m", "MASTER_PORT": "5"}, "torch-m-5"),
        ("torchrun --nproc-per-node 8 --rdzv-id 1 a.py --nnodes 2", {}, None),
        ("torchrun --nnodes=1 --master-addr m a.py", {}, None),
        ("/env/bin/torchrun --nnodes 2 --master_addr=m a.py", {}, "torchrun-m-29500"),
        ("torchrun --nnodes 1:4 --rdzv-id ../x --rdzv-endpoint m:7 a.py", {}, "torchrun-m-7-..-x"),
        ("python -m torch.distributed.run --nnodes 2 --master-addr m --master-port 7 a.py", {}, "torchrun-m-7"),
        ("torchrun a.py", {"PET_NNODES": "2", "PET_MASTER_ADDR": "m", "PET_MASTER_PORT": "7"}, "torchrun-m-7"),
        ("accelerate launch --num_machines 2 --main_process_ip m --main_process_port 7 a.py", {}, "torchrun-m-7"),
    ],
)
def test_the_run_id(command, environment, run_id):
    assert identify(None, command.split(), environment).run_id == run_id
    assert identify("given", command.split(), environment).run_id == "given"


def test_a_command_is_the_same_on_another_node_and_in_another_launch():
    command = "torchrun --node-rank 1 --nnodes 2 --rdzv_id=77 --master-port 5 a.py --master-port 6"
    assert " ".join(lasting_part(command.split())) == "torchrun --nnodes 2 a.py --master-port 6"


def joined(ranks, size=4, address="tcp://a:1"):
    return NodeRanks(ranks, size, True, True, address)


@pytest.mark.parametrize(
    ("own", "others", "ours"),
    [
        (joined("0,1"), [joined("2,3", address="tcp://a.example:1")], [0]),
        (joined("0,1"), [NodeRanks("2,3", 4)], [0]),
        (NodeRanks("0", 2), [NodeRanks("1", 2)], []),
        (joined("0-3"), [NodeRanks(meets=True)], []),
        (NodeRanks(meets=True), [joined("0-3")], []),
        (joined("0,1"), [joined("2,3", address="tcp://a:2"), joined("2,3", 8), joined("0,1")], []),
        (joined("0,1"), [joined("2,3", address="tcp://b:1"), joined("2,3")], [1]),
        (NodeRanks("0,1", 4, True), [NodeRanks("2,3", 5, True)], [0]),
    ],
)
def test_which_supervisors_are_of_one_job(own, others, ours):
    assert of_one_job(own, dict(enumerate(others))) == ours
