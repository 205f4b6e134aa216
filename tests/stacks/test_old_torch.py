"""Torch without a Flight Recorder, on Pythons without sys.monitoring."""

import pytest
from harness import python_of
from never.comparing import check_training_is_unchanged
from stacks.checking import JOBS, check_hang, check_healthy, lines_marked_for

CLASSIC = JOBS / "classic.py"
OLDEST, OLD = "torch-1.3", "torch-1.7"
HANGS = [
    (OLDEST, "skipped_scalar", "collective_mismatch", [1]),
    (OLDEST, "lone_evaluation", "collective_mismatch", [0]),
    (OLDEST, "caught_in_forward", "swallowed_exception", [1]),
    (OLDEST, "parked_in_replica", "swallowed_exception", [1]),
    (OLDEST, "stuck_in_backward", "lock_deadlock", [1]),
    (OLDEST, "stuck_worker", "dataloader", [2]),
    (OLDEST, "receive_ring", "group_cycle", [0, 1, 2]),
    (OLD, "short_shard", "uneven_work", [2]),
    (OLD, "caught_in_loss", "swallowed_exception", [2]),
    (OLD, "stuck_after_one_step", "lock_deadlock", [1]),
    (OLD, "stuck_in_backward", "lock_deadlock", [1]),
]


@pytest.mark.parametrize(("stack", "name", "cause", "culprits"), HANGS)
def test_the_hang_is_named(box, stack, name, cause, culprits):
    run = box.run(python_of(stack), CLASSIC, name)
    check_hang(box, run, cause, culprits, lines_marked_for(CLASSIC, name))


@pytest.mark.parametrize(("stack", "name"), [*(hang[:2] for hang in HANGS), (OLD, "joined")])
def test_its_twin_is_left_alone(box, stack, name):
    check_healthy(box.run(python_of(stack), CLASSIC, name, "healthy"))


@pytest.mark.parametrize("stack", [OLDEST, OLD])
def test_training_is_unchanged(box, stack):
    check_training_is_unchanged(box, python_of(stack))
