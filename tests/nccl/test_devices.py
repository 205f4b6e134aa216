"""What GPU readings are taken to mean."""

import pytest
from msgspec.structs import replace

from whyhang.knowledge.devices import is_computing
from whyhang.model.evidence import Evidence, Gpu, Machine
from whyhang.model.job import Job
from whyhang.model.process import Process
from whyhang.wording.gpus import describe_gpus

WAITING = Gpu(0, "V100", utilisation_percent=100, power_w=75, power_limit_w=300, memory_total_mb=32768)


def node(process, *gpus):
    return Job(Evidence("run", (process,), (Machine("a", gpus=gpus),)))


def rank(**fields):
    return Process(**{"rank": 0, "host": "a", "pid": 7, "uses_gpu": True, **fields})


@pytest.mark.parametrize(
    ("reading", "computing"),
    [
        ({}, False),
        ({"utilisation_percent": 0}, False),
        ({"power_w": 280}, True),
        ({"memory_busy_percent": 40}, True),
        ({"power_w": 160}, None),
        ({"power_w": 152, "power_limit_w": 250, "memory_busy_percent": 0}, False),
        ({"power_w": 160, "memory_busy_percent": 0}, False),
        ({"utilisation_percent": 40}, None),
        ({"power_w": None}, None),
        ({"utilisation_percent": None}, None),
        ({"power_w": 280, "pids": (7, 99)}, None),
    ],
)
def test_utilisation_alone_is_never_computing(reading, computing):
    assert is_computing(node(rank(), replace(WAITING, **{"pids": (7,), **reading})), rank()) is computing


def test_a_gpu_that_shares_the_hosts_memory_is_not_judged_by_its_traffic():
    gb10 = Gpu(0, "GB10", utilisation_percent=96, power_w=60, pids=(7,), memory_busy_percent=0)
    assert is_computing(node(rank(), gb10), rank()) is None


def test_a_process_without_a_gpu_says_nothing():
    process = rank(uses_gpu=False)
    assert is_computing(node(process, WAITING), process) is None
    assert describe_gpus(node(process, WAITING), [process]) == ()


@pytest.mark.parametrize(
    ("visible", "other_name", "label"),
    [
        ("3,4", "V100", "GPU 3 (cuda:0)"),
        ("GPU-4,GPU-3", "T4", "GPU 3 (cuda:1)"),
        ("3,4", "T4", "GPU 3"),
        ("0,1,2,3", "V100", "GPU 3"),
    ],
)
def test_the_visible_number_is_given_where_it_differs_and_is_certain(visible, other_name, label):
    gpus = [replace(WAITING, index=i, uuid=f"GPU-{i}", name="V100" if i else other_name) for i in range(5)]
    process = rank(devices=(3,), environment={"CUDA_VISIBLE_DEVICES": visible})
    expected = f"{label}: 100% at 75 W of 300 W: waiting, not computing."
    assert describe_gpus(node(process, *gpus), [process]) == (expected,)


def test_in_a_container_the_visible_gpus_in_use_are_taken():
    process = rank(environment={"CUDA_VISIBLE_DEVICES": "1"})
    evidence = node(process, replace(WAITING, power_w=290, pids=(900,)), replace(WAITING, index=1, pids=(901,)))
    assert is_computing(evidence, process) is False


BUSY = replace(WAITING, index=1, memory_busy_percent=50, pids=(901,))


@pytest.mark.parametrize(
    ("devices", "pids", "computing"),
    [((0,), (901,), False), ((1,), (901,), True), ((1,), (901, 902), None), ((), (901,), None)],
    ids=["a neighbour's GPU", "its own", "its own, shared with a neighbour", "either may be its own"],
)
def test_in_a_container_a_gpu_counts_only_for_the_process_that_uses_it(devices, pids, computing):
    process = rank(devices=devices)
    assert is_computing(node(process, replace(WAITING, pids=(900,)), replace(BUSY, pids=pids)), process) is computing


def test_many_gpus_fold_into_a_sentence_a_state():
    full = replace(WAITING, utilisation_percent=0, power_w=50, memory_used_mb=16000, memory_total_mb=16384)
    machines = [Machine(f"n{n}", gpus=(replace(WAITING, power_w=70 + n % 9) if n else full,)) for n in range(2000)]
    processes = tuple(rank(host=machine.host, devices=(0,)) for machine in machines)
    assert describe_gpus(Job(Evidence("run", processes, tuple(machines))), processes) == (
        "1,999 GPUs on 1,999 nodes: 100% at 70-78 W of 300 W: waiting, not computing.",
        "GPU 0 of n0: 0% at 50 W of 300 W: idle; memory is nearly full (16,000 of 16,384 MiB).",
    )


def test_a_rank_is_not_given_the_gpu_of_another_that_also_calls_it_number_0():
    first = rank(environment={"CUDA_VISIBLE_DEVICES": "0"})
    second = replace(first, rank=1, pid=8)
    job = Job(Evidence("attach", (first, second), (Machine("a", gpus=(replace(WAITING, pids=(7,)),)),)))
    assert is_computing(job, first) is False
    assert is_computing(job, second) is None
