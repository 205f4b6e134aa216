"""Where the culprits run, and which hosts the next run should avoid."""

import json

import click
import pytest
from logs.writers import each, explain, init, nccl, rank_traceback, timeout, warn

from whyhang.model import Culprit
from whyhang.report.json_report import render_json
from whyhang.report.terminal import render_terminal

XID = "Jul 12 09:30:01 {} kernel: NVRM: Xid (PCI:0000:03:00): {}, pid=811, name=python, Ch 00000008\n"
PORT_ERROR = "NET/IB : mlx5_0:1 Got async event : port error"
MAIN = [("/proj/fit.py", 20, "<module>")]
ON_GPU_B = nccl(9, "NCCL INFO comm 0x559 rank 9 nranks 16 cudaDev 0 nvmlDev 5 busId 3000 - Init COMPLETE", "gpu-b")
TWO_NODES = init(0, 16) + ON_GPU_B


def no_answer(host, peer):
    return warn(1, f"NET/IB: Got completion from peer {peer}<4100> with status=12 opcode=0 len=0 vendor err 129", host)


def cuda_error(message):
    return TWO_NODES + rank_traceback(9, MAIN, f"RuntimeError: CUDA error: {message}")


LOGS = {
    "a GPU that is lost": (TWO_NODES + XID.format("gpu-b", 79), ["gpu-b"]),
    "two, by their short names": (XID.format("b.lab.example", 79) + XID.format("b", 48), ["b"]),
    "a fault that a program can cause": (TWO_NODES + XID.format("gpu-b", 31), []),
    "an ECC error": (cuda_error("uncorrectable ECC error encountered"), ["gpu-b"]),
    "a failed launch": (cuda_error("unspecified launch failure"), []),
    "a bad index": (cuda_error("device-side assert triggered"), []),
    "adapters": (TWO_NODES + warn(9, PORT_ERROR, "gpu-b") + warn(17, PORT_ERROR, "gpu-c"), ["gpu-b", "gpu-c"]),
    "one link": (no_answer("gpu-a", "gpu-b"), ["gpu-a", "gpu-b"]),
    "one link, to an address": (no_answer("gpu-a", "192.0.2.8"), ["gpu-a"]),
    "links to one peer": (no_answer("gpu-a", "gpu-c") + no_answer("gpu-b", "gpu-c"), ["gpu-c"]),
    "links to one address": (no_answer("gpu-a", "192.0.2.8") + no_answer("gpu-b", "192.0.2.8"), []),
    "links from one host": (no_answer("gpu-a", "192.0.2.8") + no_answer("gpu-a", "192.0.2.9"), ["gpu-a"]),
    "links all over": ("".join(no_answer(f"gpu-{n}", f"192.0.2.{n}") for n in range(4)), []),
    "a failed node": ("srun: error: Node failure on gpu-b\n", ["gpu-b"]),
    "a name that reads as an option": ("srun: error: Node failure on -rf\n", []),
    "a collective that never ends": (TWO_NODES + each(timeout, range(16)), []),
}


@pytest.mark.parametrize(("log", "hosts"), LOGS.values(), ids=LOGS)
def test_only_hosts_with_a_fault_are_excluded(tmp_path, log, hosts):
    diagnosis = explain(tmp_path, log)
    assert json.loads(render_json(diagnosis))["findings"][0]["exclude_hosts"] == hosts
    assert (f"`--exclude={','.join(hosts)}" in render_terminal(diagnosis)) == bool(hosts)


def test_a_peer_that_has_no_name_is_given_by_its_address(tmp_path):
    diagnosis = explain(tmp_path, LOGS["links to one address"][0])
    assert diagnosis.findings[0].next_steps[-1].endswith("links share: exclude the node at 192.0.2.8.")


def test_a_culprit_comes_with_its_host_pid_and_gpu(tmp_path):
    diagnosis = explain(tmp_path, LOGS["an ECC error"][0])
    (finding,) = json.loads(render_json(diagnosis))["findings"]
    assert finding["culprits"] == [{"rank": 9, "host": "gpu-b", "pid": 809, "gpu": 5}]
    assert "Rank 9 is on gpu-b (pid 809, GPU 5)." in click.unstyle(render_terminal(diagnosis))


def test_a_gpu_that_no_rank_is_known_to_use_has_its_host(tmp_path):
    assert explain(tmp_path, XID.format("gpu-b", 79)).findings[0].culprits == (Culprit(host="gpu-b"),)
