"""The stand-in runs each CUDA build of torch, and looks from outside as its README says."""

import subprocess
from pathlib import Path

import pytest
from harness import BIN, PYTHON, Box, free_port, python_of

pytestmark = pytest.mark.extended

HERE = Path(__file__).parent
STANDIN = HERE / "standin-gpus"
NAPS = {"STANDIN_WAIT": "sleep"}
IMPORTS = {"PYTHONPATH": f"{HERE}:{HERE.parent}"}


@pytest.mark.parametrize("environment", ["cuda-2.14", "cuda-2.15", "cuda-2.16"])
def test_the_selftest_passes(box: Box, environment: str) -> None:
    torchrun = [python_of(environment), "-m", "torch.distributed.run", "--nproc-per-node", "3"]
    meeting = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    job = box.start(STANDIN, "-n", "3", "--", *torchrun, *meeting, HERE / "selftest.py", env=NAPS)
    assert job.status == 0, job.stderr
    for rank in range(3):
        assert f"rank {rank}: ok" in job.stdout
    assert "is not supported" not in job.stderr


def test_a_waiting_host_shows_the_call_that_it_waits_in(box: Box) -> None:
    calls = ["cudaStreamSynchronize", "cudaLaunchKernel", "cudaMemcpyAsync", "ncclGroupEnd"]
    job = box.start(STANDIN, "--", PYTHON, HERE / "waiting_hosts.py", env=NAPS | {"STANDIN_STUCK_GPU": "0"})
    job.wait_for_text("started")

    def all_calls_show() -> bool:
        dump = subprocess.run(
            [BIN / "py-spy", "dump", "--native", "--pid", str(job.pid)], capture_output=True, text=True
        )
        return all(f"{call} (libcuda.so.1)" in dump.stdout for call in calls)

    job.wait_until(all_calls_show, f"native frames for {calls}")


def test_a_stuck_kernel_reads_as_busy_without_memory_traffic(box: Box) -> None:
    script = box.write(
        "read_nvml.py",
        """
        import pynvml
        import waiting_hosts
        from harness import wait_for

        waiting_hosts.stuck_stream()
        pynvml.nvmlInit()
        for index, busy_percent in enumerate([100, 0]):
            gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
            wait_for(lambda: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu == busy_percent)
            memory_percent = pynvml.nvmlDeviceGetUtilizationRates(gpu).memory
            watts = pynvml.nvmlDeviceGetPowerUsage(gpu) // 1000
            pids = [process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)]
            print(memory_percent, watts, pids)
        """,
    )
    job = box.start(STANDIN, "-n", "2", "--", PYTHON, script, env=IMPORTS | {"STANDIN_STUCK_GPU": "0"})
    assert job.status == 0, job.stderr
    assert job.stdout.splitlines() == [f"0 125 [{job.pid}]", "0 75 []"]
