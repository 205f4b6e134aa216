"""Reading GPUs, through the real nvidia-ml-py and a stand-in for the driver's library."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import psutil
import pytest

from whyhang.collect import gpu
from whyhang.model.evidence import Event, Gap, Gpu

Reading = tuple[tuple[Gpu, ...], tuple[Event, ...], dict[str, str], tuple[Gap, ...]]
READ = """
import sys, msgspec, psutil
from whyhang.collect import gpu
gpu._kernel_log = list  # This machine's own log is no part of the test.
sys.stdout.buffer.write(msgspec.json.encode(gpu.read_gpus(float(sys.argv[1]))))
assert not psutil.Process().children()
"""


@pytest.fixture(scope="module")
def read_with_driver(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("the stand-in for NVML needs a C compiler")
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).with_name("fake_nvml.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)

    def read(mode, deadline_s=30):
        environment = os.environ | {"LD_LIBRARY_PATH": str(folder), "FAKE_NVML": mode}
        output = subprocess.check_output([sys.executable, "-c", READ, str(deadline_s)], env=environment, timeout=60)
        return msgspec.json.decode(output, type=Reading)

    return read


def test_without_a_driver_there_is_one_quiet_gap_and_no_process(monkeypatch):
    def missing(name):
        raise OSError(name)

    monkeypatch.setattr(ctypes, "CDLL", missing)
    before = psutil.Process().children()
    assert gpu.read_gpus(1) == ((), (), {}, (Gap("GPU state", "no NVIDIA driver"),))
    assert psutil.Process().children() == before


@pytest.mark.parametrize("mode", ["sound", "chatters"])
def test_every_reading_arrives_in_our_units(read_with_driver, mode):
    gpus, events, facts, gaps = read_with_driver(mode)
    assert gpus[0] == Gpu(0, "Tesla V100", "GPU-1", "0000:1b:00.0", 100, 75, 300, 4096, 16384, (101,), 0)
    assert (len(gpus), events, facts, gaps) == (2, (), {"driver": "550.54.14", "cuda_driver": "12.4"}, ())


def test_an_unsupported_reading_is_unknown_and_the_rest_are_kept(read_with_driver):
    gpus, _, _, gaps = read_with_driver("mig")
    assert (gpus[0].utilisation_percent, gpus[0].power_w, gaps) == (None, 75, ())


def test_a_lost_gpu_is_an_event(read_with_driver):
    (event,) = read_with_driver("lost")[1]
    assert (event.kind, event.values["bus_id"]) == ("gpu_lost", "0000:2b:00.0")


@pytest.mark.parametrize(
    ("mode", "deadline_s", "read", "why"),
    [
        ("blocks", 4, 1, "did not answer about GPU 1 within 4 s"),
        ("blocks_at_start", 0.5, 0, "did not answer within 0.5 s"),
        ("crashes", 30, 1, "about GPU 1 crashed"),
        ("mismatch", 30, 0, "version mismatch"),
        ("unloaded", 30, 0, "no NVIDIA driver"),
    ],
)
def test_a_failing_driver_is_a_gap_and_what_came_before_is_kept(read_with_driver, mode, deadline_s, read, why):
    gpus, _, _, (gap,) = read_with_driver(mode, deadline_s)
    assert len(gpus) == read
    assert why in gap.why
    assert (gap.kind == "driver_stuck", gap.kind == "driver_mismatch") == (
        mode.startswith("blocks"),
        mode == "mismatch",
    )


def test_recent_faults_are_read_from_the_kernel_log_once_each():
    records = [
        "4,1,1000000,-;NVRM: Xid (PCI:0000:1b:00): 48, pid=7, name=python, from long ago\n",
        "6,2,9000000000,-;eth0: link up\n",
        "4,3,9000000000,-;NVRM: Xid (PCI:0000:3B:00): 13, pid='<unknown>', name=<unknown>, an exception\n",
        "4,4,9940000000,-,caller=T9;NVRM: Xid (PCI:0000:3B:00): 13, pid=55, name=python, an exception\n",
        "4,5,9990000000,-;NVRM: GPU 0000:5e:00.0: GPU has fallen off the bus.\n",
    ]
    assert [(event.kind, event.values) for event in gpu.read_faults(records, now_s=10_000)] == [
        ("xid", {"bus_id": "0000:3b:00.0", "code": "13", "pid": "55", "age_s": "60"}),
        ("gpu_lost", {"bus_id": "0000:5e:00.0", "age_s": "10"}),
    ]


def test_a_gpus_clock_is_read_where_the_driver_gives_it(read_with_driver):
    assert [one.clock_mhz for one in read_with_driver("clocks")[0]] == [1530, 1530]
