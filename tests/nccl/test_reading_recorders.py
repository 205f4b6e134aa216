"""When the probe reads a Flight Recorder, and when the recorder is believed. Real jobs on gloo."""

import pytest
from harness import PYTHON

from whyhang.collect.probe_files import FOLDER_VARIABLE, ProbeFolder

NEWER_TORCH = """
    import os, pickle, sys, threading, torch, torch.distributed as dist

    torch.__version__ = "3.0.0"
    bindings = torch._C._distributed_c10d
    dump = bindings._dump_fr_trace

    def misreport(*options):
        trace = pickle.loads(dump(*options))
        for entry in trace.get("entries", ()):
            entry["input_sizes"] = [[100 + dist.get_rank()]]
        return pickle.dumps(trace)

    def main(rank):
        dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=3)
        dist.all_reduce(torch.ones(4))
        if rank == 1:
            threading.Event().wait()
        dist.all_reduce(torch.ones(4))

    if sys.argv[1] == "misreports":
        bindings._dump_fr_trace = misreport
    torch.multiprocessing.start_processes(main, nprocs=3, start_method="fork")
"""


@pytest.mark.parametrize("recorder", ["agrees", "misreports"])
def test_the_recorder_of_a_newer_torch_is_believed_only_if_it_agrees_with_the_probe(box, recorder):
    run = box.run(PYTHON, box.write("job.py", NEWER_TORCH), recorder)
    assert (run.status, run.finding["cause"], run.finding["culprit_ranks"]) == (124, "lock_deadlock", [1]), run.stderr
    doubts = [gap["what"] for gap in run.report["gaps"] if "newer than whyhang knows" in gap["why"]]
    assert doubts == ([] if recorder == "agrees" else ["the Flight Recorder of ranks 0-2"])


MAKING_A_GROUP = """
    import threading, traceback, torch, torch.distributed as dist

    bindings = torch._C._distributed_c10d
    dump = bindings._dump_fr_trace
    polled = threading.Event()

    def watched(*options):
        # A capture still reads the recorder, once the thread seems to wait for other ranks.
        if "write_snapshot" not in [frame.name for frame in traceback.extract_stack()]:
            polled.set()
        return dump(*options)

    def slow_backend(store, rank, size, timeout):
        polled.clear()
        print("polled meanwhile:", polled.wait(2))
        return dist.ProcessGroupGloo(store, rank, size, timeout)

    bindings._dump_fr_trace = watched
    dist.Backend.register_backend("slow", slow_backend, devices=["cpu"])
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    polled.clear()
    polled.wait()  # So the next poll is a whole tick away.
    dist.new_group([0], backend="slow")
    print("polled afterwards:", polled.wait(30))
"""


def test_the_status_is_not_polled_while_a_group_is_made(box):
    run = box.run(PYTHON, box.write("job.py", MAKING_A_GROUP), options=()).wait()
    said = [line for line in run.stdout.splitlines() if line.startswith("polled")]
    assert said == ["polled meanwhile: False", "polled afterwards: True"], run.stderr


BLOCKED_DUMP = f"""
    import os, pickle, threading, torch, torch.distributed as dist

    def dump(entries, *options):
        if entries:
            threading.Event().wait()
        counts = dict(last_enqueued_collective=1, last_completed_collective=0)
        return pickle.dumps(dict(pg_status=dict(only=counts)))

    def train():
        print(os.getpid(), os.environ["{FOLDER_VARIABLE}"], "ready")
        threading.Event().wait()

    torch._C._distributed_c10d._dump_nccl_trace = dump
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    train()
"""


def test_the_stacks_survive_a_dump_that_never_returns(box):
    run = box.run(PYTHON, box.write("job.py", BLOCKED_DUMP), options=(), env={"LD_PRELOAD": "libm.so.6"})
    run.wait_for_text("ready")
    pid, path, _ = run.stdout.splitlines()[-1].split()
    folder = ProbeFolder(box.folder / path)
    folder.ask([int(pid)], deadline_s=0)
    run.wait_until(lambda: folder.read(f"{pid}.stacks"), "the stacks")
    assert b'"train"' in folder.read(f"{pid}.stacks")
    assert folder.snapshot(int(pid)) is None
    assert folder.facts(int(pid)).environment["LD_PRELOAD"] == "libm.so.6"
