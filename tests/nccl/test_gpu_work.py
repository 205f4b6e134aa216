"""A rank that keeps its GPU at work is slow, however little power that takes. The readings are an H200's."""

import pytest
from msgspec.structs import replace

from whyhang.collect.gpu_work import GpuWork
from whyhang.diagnosing import diagnose
from whyhang.model.code import Frame, Snippet
from whyhang.model.evidence import Evidence, Gpu, Machine, Stall
from whyhang.model.process import Activity, Process, Thread

WAITING = Gpu(
    0,
    utilisation_percent=100,
    power_w=129.0,
    power_limit_w=700.0,
    memory_total_mb=81559,
    pids=(7,),
    memory_busy_percent=0,
)
SHARED = replace(WAITING, power_w=224.0, memory_busy_percent=2)
IDLE = replace(WAITING, utilisation_percent=0)


def on_one_line(gpu):
    spinning = Activity(2.0, cpu=1.0, still_for_s=200.0, computed_ago_s=0.0)
    thread = Thread((Frame("train.py", 9, "<module>"),), main=True, activity=spinning)
    return Evidence(
        "run",
        (Process(pid=7, state="alive", uses_gpu=True, step=3, threads=(thread,)),),
        (Machine(gpus=(gpu,)),),
        stall=Stall(200.0, 9, 120.0, watched_for_s=198.0),
        snippets=(Snippet("train.py", 9, "total += model(batch).item()"),),
    )


@pytest.mark.parametrize(
    ("samples", "verdict"),
    [
        ([(WAITING, 50), (WAITING, 50)], "hung"),
        ([(WAITING, 50), (WAITING, 51)], "slow"),
        ([(SHARED, 50), (SHARED, 50)], "slow"),
        ([(SHARED, 50), (WAITING, 50)], "slow"),
        ([(IDLE, 50), (IDLE, 50)], "slow"),
    ],
    ids=[
        "nothing changes",
        "the host gets past its waits",
        "memory traffic",
        "traffic a sample ago",
        "the host works alone",
    ],
)
def test_the_verdict(samples, verdict):
    work = GpuWork()
    seen = [work.add_to(on_one_line(gpu), {7: resumptions}) for gpu, resumptions in samples]
    assert diagnose(seen[-1]).verdict == verdict
