"""A mismatch that ends a job on gloo is explained as it would be if the job hung."""

import pytest
from harness import PYTHON, lines_of, marked_lines, python_of

# The launcher sends TERM as soon as one rank has failed, so that the others have no time to leave anything.
JOB = """
    import multiprocessing, multiprocessing.connection, os, sys
    import torch, torch.distributed as dist

    class Hungry(torch.autograd.Function):
        @staticmethod
        def forward(context, value):
            return value.clone()

        @staticmethod
        def backward(context, gradient):
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")  # <- backward

    class Model(torch.nn.Linear):
        def forward(self, batch, fault):
            if fault == "forward":
                raise ValueError("a label is out of range")  # <- forward
            output = super().forward(batch)
            return Hungry.apply(output) if fault == "backward" else output

    def gather_state():
        dist.barrier()
        dist.all_gather([torch.zeros(1), torch.zeros(1)], torch.ones(1))

    def main(rank):
        dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=size)
        model = torch.nn.parallel.DistributedDataParallel(Model(64, 64))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(8 if (fault, rank) == ("short", 1) else 9):
            own = fault if (rank, step) == (1, 7) else None
            try:
                model(torch.ones(64), own).sum().backward()
                optimizer.step()
            except (ValueError, RuntimeError):
                if own not in ("forward", "backward"):
                    raise
            if own == "crash":
                os.abort()
            if own != "skip":
                dist.all_reduce(torch.ones(1))  # <- skip
            dist.all_reduce(torch.ones(6 if own == "size" else 256))  # <- size
            if own == "object":
                dist.broadcast(torch.tensor([-1]), 1)  # <- object
            if fault == "object":
                dist.broadcast_object_list([step], 1)
            if rank == 0:
                dist.recv(torch.zeros(4), 1)
            if rank == 1:
                dist.send(torch.ones(40 if own == "send" else 4), 0)  # <- send
        if fault == "short" and rank == 1:
            return
        if fault == "paired" and rank == 0:
            gather_state()  # <- paired
        if fault == "quits" and rank == 0:
            gather_state()  # <- quits
        if fault == "roles":
            if rank == 0:
                dist.broadcast(torch.ones(1), 0)
            else:
                dist.broadcast(torch.zeros(1), 0)
                return
        dist.barrier()
        if fault == "alone" and rank == 0:
            dist.all_reduce(torch.ones(1))  # <- alone
        if fault == "quits":
            os._exit(0)

    size, fault = int(sys.argv[1]), sys.argv[2]
    ranks = [multiprocessing.get_context("fork").Process(target=main, args=(rank,)) for rank in range(size)]
    for rank in ranks:
        rank.start()
    while any(rank.exitcode is None for rank in ranks) and not any(rank.exitcode for rank in ranks):
        multiprocessing.connection.wait([rank.sentinel for rank in ranks if rank.exitcode is None], 0.1)
    for rank in ranks:
        rank.terminate()
        rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))
"""
MISMATCH = "collective_mismatch"


def check(box, python, ranks, fault, cause, culprits):
    script = box.write("job.py", JOB)
    run = box.run(python, script, str(ranks), fault, options=("--on-hang", "stop", "--patience", "20"))
    assert (run.status, run.report["verdict"]) == (1, "failed"), run.stderr
    assert (run.finding["cause"], run.finding["culprit_ranks"]) == (cause, culprits), run.stderr
    assert set(marked_lines(script, f"# <- {fault}")) <= set(lines_of(run.finding)), run.stderr


@pytest.mark.parametrize(
    ("ranks", "fault", "cause", "culprit"),
    [
        (2, "skip", MISMATCH, 1),
        (3, "skip", MISMATCH, 1),
        (2, "size", MISMATCH, 1),
        (2, "send", MISMATCH, 1),
        (2, "forward", "swallowed_exception", 1),
        (2, "backward", "swallowed_exception", 1),
        (2, "object", MISMATCH, 1),
        (2, "paired", MISMATCH, 0),
        (2, "quits", MISMATCH, 0),
        (2, "alone", MISMATCH, 0),
    ],
)
def test_the_rank_that_noticed_is_not_blamed(box, ranks, fault, cause, culprit):
    check(box, PYTHON, ranks, fault, cause, [culprit])


@pytest.mark.parametrize("fault", ["short", "roles"])
def test_a_rank_that_left_in_step_is_blamed(box, fault):
    check(box, PYTHON, 2, fault, "uneven_work", [1])


def test_a_crash_is_no_mismatch(box):
    """It takes the peer's Flight Recorder to clear the peer, and whether that is written before TERM is a race."""
    run = box.run(PYTHON, box.write("job.py", JOB), "2", "crash", options=())
    assert run.status == 1, run.stderr
    assert run.finding["cause"] == "rank_died", run.stderr
    assert run.finding["culprit_ranks"] in ([], [1]), run.stderr


@pytest.mark.parametrize("environment", ["torch-1.7", "torch-2.7", "torch-2.14"])
def test_on_other_versions(box, environment):
    check(box, python_of(environment), 2, "forward", "swallowed_exception", [1])


def test_its_twin_is_healthy(box):
    run = box.run(PYTHON, box.write("job.py", JOB), "2", "none", options=())
    assert (run.status, run.report["verdict"]) == (0, "healthy"), run.stderr
