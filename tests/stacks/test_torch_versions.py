"""The same hangs on each torch that people run, with no variable set: with a Flight Recorder, or one that is off."""

import pytest
from harness import PYTHON, python_of
from never.comparing import check_compilation_is_unchanged, check_training_is_unchanged
from stacks.checking import JOBS, check_hang, check_healthy, lines_marked_for

OWN = "the torch of `make test`"
STACKS = ["torch-2.5", "torch-2.7", "torch-2.9", "torch-2.10", "torch-2.14", "cuda-2.15", "cuda-2.16"]
"""The CUDA builds run on gloo here."""
# The script, the cause, the culprit, and the stacks that it runs on.
HANGS = {
    "late_rank": ("histories.py", "lock_deadlock", 1, STACKS),
    "skipped_scalar": ("classic.py", "collective_mismatch", 1, STACKS),
    "short_shard": ("classic.py", "uneven_work", 2, STACKS),
    "second_life": ("histories.py", "collective_mismatch", 1, [OWN, "torch-2.7", "torch-2.9", "cuda-2.16"]),
    "two_backends": ("histories.py", "collective_mismatch", 1, ["torch-2.7", "torch-2.14", "cuda-2.16"]),
    "unknown_backend": ("histories.py", "lock_deadlock", 1, [OWN, "torch-2.9"]),
    "skipped_on_unknown_backend": ("histories.py", "collective_mismatch", 1, ["torch-2.14"]),
    "from_native_code": ("histories.py", "lock_deadlock", 1, ["torch-2.5", "torch-2.10", "cuda-2.16"]),
    "in_a_future": ("histories.py", "lock_deadlock", 1, ["torch-2.7"]),
}
each_hang = pytest.mark.parametrize(
    ("name", "stack"), [(name, stack) for name, (*_, stacks) in HANGS.items() for stack in stacks]
)


def start(box, name, stack, *arguments):
    return box.run(PYTHON if stack == OWN else python_of(stack), JOBS / HANGS[name][0], name, *arguments)


@each_hang
def test_the_hang_is_named(box, name, stack):
    script, cause, culprit, _ = HANGS[name]
    run = start(box, name, stack)
    check_hang(box, run, cause, [culprit], lines_marked_for(JOBS / script, name))
    assert run.finding["waiting_ranks"] == sorted({0, 1, 2} - {culprit}), run.stderr
    assert {rank for finding in run.report["findings"] for rank in finding["culprit_ranks"]} == {culprit}, run.stderr
    unseen = [gap["why"] for gap in run.report["gaps"] if "collectives" in gap["what"]]
    assert unseen == ["no Flight Recorder was seen to record `relay`"] * ("unknown_backend" in name)


@each_hang
def test_its_twin_is_left_alone(box, name, stack):
    check_healthy(start(box, name, stack, "healthy"))


@pytest.mark.parametrize("stack", STACKS)
def test_training_is_unchanged(box, stack):
    check_training_is_unchanged(box, python_of(stack))


@pytest.mark.parametrize("stack", ["torch-2.5", "torch-2.7", "torch-2.14", "cuda-2.16"])
def test_compilation_is_unchanged(box, stack):
    check_compilation_is_unchanged(box, python_of(stack))


SETTINGS = """
    import os, torch, torch.distributed as dist

    def show():
        print(sorted(f"{name}={value}" for name, value in os.environ.items() if name.startswith("TORCH_")))

    show()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    show()
"""


@pytest.mark.parametrize(
    ("stack", "own", "added"),
    [
        ("torch-2.7", {}, []),
        ("torch-2.9", {}, ["TORCH_FR_BUFFER_SIZE=2000"]),
        ("torch-2.9", {"TORCH_NCCL_TRACE_BUFFER_SIZE": "0"}, []),
        ("torch-2.14", {}, []),
    ],
)
def test_the_recorder_is_switched_on_late_and_only_where_it_is_off(box, stack, own, added):
    run = box.run(python_of(stack), box.write("job.py", SETTINGS), env=own).wait()
    given = [f"{name}={value}" for name, value in own.items()]
    assert [line for line in run.stdout.splitlines() if line.startswith("['") or line == "[]"] == [
        str(given),
        str(sorted(given + added)),
    ], run.stderr
